"""Event sinks. Each has its own thread and bounded queue, so that none can block recognition."""

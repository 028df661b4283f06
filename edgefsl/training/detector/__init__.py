"""Training the proposal network: on synthetic scenes, then through the refit of its last layer."""

"""The export steps that require torch."""

"""Evaluation protocols and metrics: episodic, open-set, and on a user's gallery."""

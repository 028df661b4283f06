"""Synthetic scenes with boxes, on which the proposal network is trained."""

"""Guided capture, frame selection and gallery checks."""

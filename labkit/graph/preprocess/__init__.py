"""Putting an image model's preprocessing into its graph. Start at fold.py."""

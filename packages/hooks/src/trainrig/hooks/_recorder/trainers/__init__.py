"""Connections to training loops that the user does not write. No trainer is ever imported."""

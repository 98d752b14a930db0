"""Checks of the handler's Python, read without running it."""

"""Checks of what gets installed: requirements.txt and the lock."""

"""Checks of the model stack, from configs and headers alone."""

"""The private steps behind `stack`."""

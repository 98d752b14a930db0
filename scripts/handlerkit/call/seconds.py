"""A length of time on the command line."""

from .numbers import positive_seconds as positive_seconds

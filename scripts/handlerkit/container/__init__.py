"""The platform's facts: its packages, its rules for a request, and resolving packages for it."""

from .facts import CONTAINER

__all__ = ["CONTAINER"]

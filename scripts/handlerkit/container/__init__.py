"""The platform's facts: its packages and instances, resolving packages for it, and its replica."""

from .facts import CONTAINER

__all__ = ["CONTAINER"]

"""The clients of the Hub and of the Endpoints API."""

from .client import SIGN_IN, Hub, Unreadable, repo_name, token

__all__ = ["SIGN_IN", "Hub", "Unreadable", "repo_name", "token"]

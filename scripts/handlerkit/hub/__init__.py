"""The clients of the Hub and of the Endpoints API."""

from .client import PREUPLOAD_BATCH, PREUPLOAD_SAMPLE_BYTES, SIGN_IN, Hub, Unreadable, repo_name, token

__all__ = ["PREUPLOAD_BATCH", "PREUPLOAD_SAMPLE_BYTES", "SIGN_IN", "Hub", "Unreadable", "repo_name", "token"]

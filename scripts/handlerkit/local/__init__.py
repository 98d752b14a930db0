"""A bundle on this machine: `run`, `serve`, reloading and the playground."""

from ..errors import RequestFailed
from .endpoint import LocalEndpoint, StartFailed

__all__ = ["LocalEndpoint", "RequestFailed", "StartFailed"]

"""A bundle on this machine: `run`, `serve` with its playground, and `rehearse`."""

from ..errors import RequestFailed
from .endpoint import LocalEndpoint
from .staging import StartFailed

__all__ = ["LocalEndpoint", "RequestFailed", "StartFailed"]

"""What the handler reads at start-up, and what a request may hold. ENDPOINT.md lists all that these inherit."""

from dataclasses import dataclass

from common.rerank_request import RerankRequest, RerankSettings


@dataclass(kw_only=True)
class Settings(RerankSettings):
    """Read once, at start-up. Each field that you add here is an environment variable."""


@dataclass(kw_only=True)
class Request(RerankRequest):
    """One item. Each field that you add here is validated, documented and shown in the playground."""

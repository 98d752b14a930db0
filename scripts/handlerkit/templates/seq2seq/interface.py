"""What the handler reads at start-up, and what a request may hold. ENDPOINT.md lists all that these inherit."""

from dataclasses import dataclass

from common.seq2seq_request import Seq2SeqRequest, Seq2SeqSettings


@dataclass(kw_only=True)
class Settings(Seq2SeqSettings):
    """Read once, at start-up. Each field that you add here is an environment variable."""


@dataclass(kw_only=True)
class Request(Seq2SeqRequest):
    """One item. Each field that you add here is validated, documented and shown in the playground."""

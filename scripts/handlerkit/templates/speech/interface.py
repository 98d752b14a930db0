"""What the handler reads at start-up, and what a request may hold. ENDPOINT.md lists all that these inherit."""

from dataclasses import dataclass

from common.speech_request import SpeechRequest, SpeechSession, SpeechSettings


@dataclass(kw_only=True)
class Settings(SpeechSettings):
    """Read once, at start-up. Each field that you add here is an environment variable."""


@dataclass(kw_only=True)
class Request(SpeechRequest):
    """One item. Each field that you add here is validated, documented and shown in the playground."""


@dataclass(kw_only=True)
class Session(SpeechSession):
    """The settings of a live call."""

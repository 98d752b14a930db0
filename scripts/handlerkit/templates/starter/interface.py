"""What the handler reads at start-up, and what a request may hold."""

from dataclasses import dataclass

from common.env import ModelSettings
from common.errors import Refusal
from common.fields import field
from common.request import GenerationRequest


@dataclass(kw_only=True)
class Settings(ModelSettings):
    """Read once, at start-up. Each field that you add here is an environment variable."""


@dataclass(kw_only=True)
class Request(GenerationRequest):
    """One item. Each field that you add here is validated, documented and shown in the playground."""

    prompt: str = field(help="What to ask the model.", bare=True)
    system_prompt: str | None = field(None, "Instructions that come before the prompt.", env="SYSTEM_PROMPT")
    max_new_tokens: int = 128

    def __post_init__(self) -> None:
        if not self.prompt.strip():
            raise Refusal("prompt is blank.", "Send some text in inputs.")

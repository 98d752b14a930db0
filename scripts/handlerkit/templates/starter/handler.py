"""Writes a reply to a prompt, with a causal language model.

- `inputs` is the prompt, or `{prompt, system_prompt}`. A list of either is a batch.
- A chat model gets the prompt as the user's turn. A model with no chat template continues it.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

sys.path.insert(0, str(Path(__file__).parent))  # hf-serve does not do this for us.

from common.endpoint import GENERATION_REPLY, Endpoint, Reply
from common.env import ModelSettings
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
            raise ValueError("prompt is blank. Send some text in inputs.")


class EndpointHandler(Endpoint):
    settings_type = Settings
    request_type = Request
    reply_keys: ClassVar = {"generated_text": "The model's reply, without the prompt.", **GENERATION_REPLY}

    def load(self, settings: Settings) -> None:
        from model import Writer  # Here, since torch and transformers may be only in the private runtime.

        self.model = Writer(self.manifest, self.path)

    def prepare(self, request: Request) -> Any:
        return self.model.prepare(request)

    def predict_batch(self, jobs: list[Any]) -> list[Reply]:
        return self.model.write(jobs)

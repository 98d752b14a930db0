"""Writes a reply to a prompt, with a causal language model.

- `inputs` is the prompt, or `{prompt, system_prompt}`. A list of either is a batch.
- A chat model gets the prompt as the user's turn. A model with no chat template continues it.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

sys.path.insert(0, str(Path(__file__).parent))  # hf-serve does not do this for us.

from common.endpoint import GENERATION_REPLY, Endpoint, Reply
from interface import Request, Settings

if TYPE_CHECKING:
    from common.generate import Job


class EndpointHandler(Endpoint[Settings, Request, "Job"]):
    reply_keys: ClassVar = {"generated_text": "The model's reply, without the prompt.", **GENERATION_REPLY}

    def load(self, settings: Settings) -> None:
        from model import Writer  # Here, since torch and transformers may be only in the private runtime.

        self.model = Writer(self.manifest, self.path, settings)

    def prepare(self, request: Request) -> "Job":
        return self.model.prepare(request)

    def predict_batch(self, jobs: list["Job"]) -> list[Reply]:
        return self.model.write(jobs)

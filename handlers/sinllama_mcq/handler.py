"""Writes a Sinhala multiple-choice question about a passage, with Llama, SinLlama and an MCQ adapter.

- `inputs` is the passage, or a list of passages, which are written as one batch. The reply is always a flat list.
- A question is valid when it has four distinct, non-empty options and an answer among them. Only its layout is
  normalised: the question, then `A)` to `D)` and `නිවැරදි පිළිතුර:`, each on its own line. Nothing is repaired.
- The grammar guarantees that form within `max_new_tokens`, but not that the question is a good one. If it has to end a
  question or an option early, `warnings` says so.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

sys.path.insert(0, str(Path(__file__).parent))  # hf-serve does not do this for us.

from common.endpoint import GENERATION_REPLY, Endpoint, Reply
from interface import Request, Settings

if TYPE_CHECKING:
    from model import Task


class EndpointHandler(Endpoint[Settings, Request, "Task"]):
    always_list = True
    concurrent = True
    reply_keys: ClassVar = {
        "generated_text": "`mcq` when valid, else the model's trimmed output.",
        "mcq": "The normalised text, or null.",
        "valid": "Whether the model wrote a whole question.",
        "question": "The question alone, or null.",
        "options": "The texts of options A to D as a list, or null.",
        "answer": "The letter of the right option, or null.",
        "reason": "Only when invalid: what is wrong with the output.",
        "constrained": "Whether this output was written under the grammar.",
        **GENERATION_REPLY,
    }

    def load(self, settings: Settings) -> None:
        from model import QuestionWriter

        self.model = QuestionWriter(self.manifest, self.path, settings)

    def prepare(self, request: Request) -> "Task":
        return self.model.prepare(request)

    def predict_batch(self, tasks: list["Task"]) -> list[Reply]:
        return self.model.write(tasks)

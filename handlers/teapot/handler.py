"""Answers a question from a context, with a T5-family model.

- `inputs` is a prompt, used as it is, or `{context, question}`. The model reads 512 tokens. A longer prompt keeps its
  end; a longer context is cut into chunks, and those that best match the question are kept.
- `{context, fields}` extracts typed values, one generation a field. Of the default system prompt it uses only the
  last sentence, since the first makes a model answer "Teapot" for a field such as `name`.
- An answer that loops until `max_new_tokens` is decoded once more with `no_repeat_ngram_size` 3, with a warning.
- The vocabulary has no braces, `<` or CJK, and reads a line break as a space.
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
    concurrent = True
    reply_keys: ClassVar = {
        "generated_text": "The answer. With `fields`, `values` as JSON text.",
        "refused": "True when the model said that it has no information; with `fields`, for every field.",
        "sources": "When the context was cut, the parts that were kept: `document` index, `start`, `end` and `text`.",
        "values": "With `fields`: each field's value, or null for a refusal, another type or a cut answer.",
        **GENERATION_REPLY,
    }

    def load(self, settings: Settings) -> None:
        from model import Teapot

        self.model = Teapot(self.manifest, self.path, settings)

    def prepare(self, request: Request) -> "Task":
        return self.model.prepare(request)

    def predict_batch(self, tasks: list["Task"]) -> list[Reply]:
        return self.model.answer(tasks)

"""Answers a question from a context, with a T5-family model.

- `inputs` is a prompt, used as it is, or `{context, question}`. The model reads 512 tokens. A longer prompt keeps its
  end; a longer context is cut into chunks, and those that best match the question are kept.
- `{context, fields}` extracts typed values, one generation a field. Of the default system prompt it uses only the
  last sentence, since the first makes a model answer "Teapot" for a field such as `name`.
- An answer that loops until `max_new_tokens` is decoded once more with `no_repeat_ngram_size` 3, with a warning.
- The vocabulary has no braces, `<` or CJK, and reads a line break as a space.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

sys.path.insert(0, str(Path(__file__).parent))  # hf-serve does not do this for us.

from common.endpoint import GENERATION_REPLY, Endpoint, Reply
from common.env import ModelSettings
from common.fields import field
from common.request import GenerationRequest
from prompting import SYSTEM_PROMPT


@dataclass(kw_only=True)
class Settings(ModelSettings):
    max_input_tokens: int = field(512, "Most tokens that the model reads.", ge=16)
    precision: Literal["int8", "exact"] = field(
        "int8", "`exact` gives float32's answers, at about two thirds of the speed."
    )
    engine: Literal["auto", "torch"] = field("auto", "`auto` is ONNX Runtime for a T5 on a CPU, else torch in float32.")


@dataclass(kw_only=True)
class Request(GenerationRequest):
    context: str | list[str] = field("", "The text to answer from, or a list of documents.")
    question: str | None = field(None, "The question. It is never cut.", aliases=("query",))
    system_prompt: str = field(SYSTEM_PROMPT, "Stands between the context and the question. It is never cut.")
    fields: dict[str, Any] | list[Any] | None = field(
        None,
        'Values to extract, in place of a question: `{"age": "integer"}`, or `{"age": {"type": "integer", '
        '"description": "in years"}}`. The types are `string`, `integer`, `number` and `boolean`.',
    )
    prompt: str | None = field(None, "A whole prompt, in place of the fields above.", bare=True)
    max_new_tokens: int = 128
    repetition_penalty: float = 1.05
    no_repeat_ngram_size: int = field(0, "Never repeat a run of this many tokens; 0 is off. It can alter codes.", ge=0)


class EndpointHandler(Endpoint):
    settings_type = Settings
    request_type = Request
    reply_keys: ClassVar = {
        "generated_text": "The answer. With `fields`, `values` as JSON text.",
        "refused": "True when the model said that it has no information; with `fields`, for every field.",
        "sources": "When the context was cut, the parts that were kept: `document` index, `start`, `end` and `text`.",
        "values": "With `fields`: each field's value, or null where the answer did not fit its type.",
        **GENERATION_REPLY,
    }

    def load(self, settings: Settings) -> None:
        from model import Teapot

        self.model = Teapot(self.manifest, self.path, settings)

    def prepare(self, request: Request) -> Any:
        return self.model.prepare(request)

    def predict_batch(self, tasks: list[Any]) -> list[Reply]:
        return self.model.answer(tasks)

"""What the handler reads at start-up, and what a request may hold."""

from dataclasses import dataclass
from typing import Any, Literal

from common.env import DecoderSettings
from common.fields import field
from common.request import GenerationRequest

# The default system prompt is a model input, so the wording is exact.
HOW_TO_REFUSE = (
    "If the context does not answer the question, reply exactly: 'I am sorry but I don't have any information on that'."
)
SYSTEM_PROMPT = (
    "You are Teapot, an open-source AI assistant optimized for low-end devices, providing short, accurate responses "
    f"without hallucinating while excelling at information extraction and text summarization. {HOW_TO_REFUSE}"
)


@dataclass(kw_only=True)
class Settings(DecoderSettings):
    max_input_tokens: int = field(512, "Most tokens that the model reads.", ge=16)
    precision: Literal["exact", "int8"] = field(
        "int8", "`exact` gives float32's answers, at about two thirds of the speed."
    )
    max_batch_tokens: int = 8192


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

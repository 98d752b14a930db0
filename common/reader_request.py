"""The request fields of the reader. `handler.py` imports this, so it needs no package."""

from dataclasses import dataclass
from typing import ClassVar

from .errors import Refusal
from .fields import field
from .request import Request

__all__ = ["QuestionRequest"]


@dataclass(kw_only=True)
class QuestionRequest(Request):
    """What `Reader` honours, with the names that `InferenceClient.question_answering` sends."""

    refuses_stream: ClassVar[bool] = True
    ignored: ClassVar[tuple[str, ...]] = (*Request.ignored, "truncate")  # It allows a cut, and none is ever needed.

    question: str = field(help="The question.", bare=True)
    context: str = field(help="The text that holds the answer, of any length.")
    top_k: int = field(1, "How many answers to give. More than 1 gives a list.", ge=1, le=100)
    handle_impossible_answer: bool = field(False, "Let the answer be empty, for a model that was trained to give none.")
    max_answer_len: int = field(15, "Most tokens in an answer.", ge=1)
    align_to_words: bool = field(True, "Widen an answer to whole words. Turn it off for Chinese, Japanese or Thai.")
    max_question_len: int | None = field(None, "Cut the question to this many tokens. Unset: it is never cut.", ge=1)
    max_seq_len: int | None = field(
        None, "Tokens in a window, with the question. Unset: 384, or fewer if the model reads fewer.", ge=16
    )
    doc_stride: int | None = field(
        None, "Tokens of the context that two windows share. Unset: 128, or half of a smaller window.", ge=0
    )

    def __post_init__(self) -> None:
        for name in ("question", "context"):
            if not getattr(self, name).strip():
                raise Refusal(f"{name} is blank.", 'Send {"question": ..., "context": ...} in inputs.')

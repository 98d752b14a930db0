"""What the handler reads at start-up, and what a request may hold."""

from dataclasses import dataclass
from typing import Literal

from common import request
from common.env import ModelSettings
from common.errors import Refusal
from common.fields import field


@dataclass(kw_only=True)
class Settings(ModelSettings):
    """Read once, at start-up. Each field that you add here is an environment variable."""

    batch_size: int = field(32, "Most texts that go through the model together.", ge=1)
    max_sentences: int = field(10_000, "Most `sentences` in one item.", ge=1)


@dataclass(kw_only=True)
class Request(request.Request):
    """One item. Each field that you add here is validated, documented and shown in the playground."""

    refuses_stream = True

    text: str = field(
        help="The text to embed, or to compare `sentences` with.", bare=True, aliases=("source_sentence",)
    )
    sentences: list[str] | None = field(None, "If given, the reply is how like `text` each of these is.")
    prompt_name: str | None = field(
        None, "Which of the model's prompts goes before `text`, such as `query`. `sentences` get its default prompt."
    )
    dimensions: int | None = field(None, "Keep only the first so many numbers of each vector.", ge=1)
    normalize: bool = field(
        False, "Scale each vector to length 1, after `dimensions`. Many models do so by themselves."
    )
    truncate: bool = field(True, "Cut a text that the model cannot read whole. False refuses it.")
    truncation_direction: Literal["left", "right"] = field("right", "The end that is cut off.")
    details: bool = field(False, "Reply with `{embedding, tokens, warnings}`, in place of the bare vector.")
    encoding_format: Literal["float"] = field("float", "Vectors are always sent as numbers.")

    def __post_init__(self) -> None:
        if self.sentences == []:
            raise Refusal("sentences is empty.", "Send at least one to compare with.")
        if self.sentences and self.details:
            raise Refusal("details is for a vector, but sentences asks for scores.", "Leave one of them out.")

"""The settings and request fields of the embedder and the tagger. `handler.py` imports this, so it needs no package."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from .env import EncoderSettings
from .errors import Refusal
from .fields import field
from .request import Request

__all__ = ["EmbeddingRequest", "EmbeddingSettings", "TaggingRequest"]


@dataclass(kw_only=True)
class EmbeddingSettings(EncoderSettings):
    """Settings of a handler that answers with `Embedder`."""

    max_sentences: int = field(10_000, "Most `sentences` in one item.", ge=1)
    prompts: dict[str, str] = field(
        {}, 'Prefixes by name, beside or in place of the saved ones: `{"query": "query: ", "passage": "passage: "}`.'
    )
    default_prompt_name: str | None = field(None, "For a text with no `prompt_name`. Unset: the saved default, if any.")


@dataclass(kw_only=True)
class VectorRequest(Request):
    """One text of /v1/embeddings or /embed."""

    refuses_stream: ClassVar[bool] = True

    text: str = field(help="The text to embed.", bare=True)
    prompt_name: str | None = field(None, "The prompt and the route that `text` takes, such as `query`.")
    dimensions: int | None = field(None, "Keep only the first so many numbers of each vector.", ge=1)
    normalize: bool = field(True, "Scale each vector to length 1, after `dimensions`. Many models do so by themselves.")
    truncate: bool = field(False, "Cut a text that the model cannot read whole. False refuses it.", env="TRUNCATE")
    truncation_direction: Literal["left", "right"] = field("right", "The end of the text that `truncate` cuts off.")


@dataclass(kw_only=True)
class EmbeddingRequest(VectorRequest):
    """What `Embedder` honours, with the names that `InferenceClient.feature_extraction` sends."""

    text: str = field(
        help="The text to embed, or to compare `sentences` with.", bare=True, aliases=("source_sentence",)
    )
    normalize: bool = False
    sentences: list[str] | None = field(None, "If given, the reply is how like `text` each of these is.")
    sentences_prompt_name: str | None = field(
        None, "`prompt_name` for `sentences`; empty for the default. Unset: `document` beside a `query`, else the same."
    )
    details: bool = field(False, "Reply with `{embedding, tokens, warnings}`, in place of the bare vector.")
    encoding_format: Literal["float"] = field("float", "Vectors are always sent as numbers.")

    def __post_init__(self) -> None:
        if self.sentences == []:
            raise Refusal("sentences is empty.", "Send at least one to compare with.")
        if self.sentences and self.details:
            raise Refusal("details is for a vector, but sentences asks for scores.", "Leave one of them out.")
        if self.sentences_prompt_name and not self.sentences:
            raise Refusal("sentences_prompt_name is set, but there are no sentences.", "Use prompt_name for the text.")


@dataclass(kw_only=True)
class TaggingRequest(Request):
    """What `Tagger` honours, with the names that `InferenceClient.token_classification` sends."""

    refuses_stream: ClassVar[bool] = True
    ignored: ClassVar[tuple[str, ...]] = (*Request.ignored, "truncate")  # It allows a cut, and none is ever needed.

    text: str = field(help="The text, of any length.", bare=True)
    aggregation_strategy: Literal["none", "simple", "first", "average", "max"] = field(
        "first",
        "Which of a word's tokens label it: the `first`, their `average`, the surest (`max`), or the first that is in "
        "an entity (`simple`). `none` gives each token, with `entity` and `index`.",
    )
    ignore_labels: list[str] = field(["O"], "Labels to leave out.")
    stride: int | None = field(
        None, "A long text is read in windows that share this many tokens. Unset: a quarter of a window.", ge=0
    )

    def __post_init__(self) -> None:
        if not self.text.strip():
            raise Refusal("text is blank.", "Send some text in inputs.")

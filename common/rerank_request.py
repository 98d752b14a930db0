"""The settings and request fields of the reranker. `handler.py` imports this, so it needs no package."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from .env import EncoderSettings
from .errors import Refusal
from .fields import field
from .request import Request

__all__ = ["RerankRequest", "RerankSettings"]


@dataclass(kw_only=True)
class RerankSettings(EncoderSettings):
    """Settings of a handler that answers with `Reranker`."""

    max_documents: int = field(10_000, "Most `texts` to rank for one query.", ge=1)


@dataclass(kw_only=True)
class RerankRequest(Request):
    """What `Reranker` honours, with TEI's names, and Cohere's for what TEI lacks."""

    refuses_stream: ClassVar[bool] = True

    query: str = field(help="What to rank the texts for.", bare=True)
    texts: list[str] = field(help="The documents, each of any length.", aliases=("documents",))
    top_n: int | None = field(None, "How many of the best to give. Unset: all.", ge=1, aliases=("top_k",))
    return_text: bool = field(False, "Give each document's `text` too.")
    function_to_apply: Literal["sigmoid", "none"] | None = field(
        None, "`sigmoid` scores from 0 to 1, and `none` gives logits. Unset: as saved.", env="RERANK_ACTIVATION"
    )
    raw_scores: bool = field(False, "Give logits, whatever `function_to_apply` is.")
    max_tokens_per_doc: int | None = field(None, "Read only this many tokens of each document. Unset: all.", ge=1)
    max_chunks_per_doc: int | None = field(None, "Read only this many windows of each document. Unset: all.", ge=1)
    truncate: bool = field(False, "Cut a query that leaves too little room. False refuses it.", env="TRUNCATE")
    truncation_direction: Literal["left", "right"] = field("right", "The end of the query that `truncate` cuts off.")

    def __post_init__(self) -> None:
        if not self.query.strip():
            raise Refusal("query is blank.", "Send what to rank the texts for.")

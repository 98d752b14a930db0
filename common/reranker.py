"""Ranks documents for a query with a cross encoder. A long document has the score of its best window."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import env
from .classifier import ACTIVATIONS, saved_activation
from .endpoint import Operation
from .engines.windows import Reading, Window, WindowRunner, cut, slide
from .errors import Fault, Refusal
from .one_pass import TRUNCATE, require_fit
from .request import Request
from .rerank_request import RerankRequest, RerankSettings
from .stack import Stack

__all__ = ["Query", "Reranker"]

PATHS = ("/rerank", "/v1/rerank", "/v2/rerank")

Ranking = list[dict[str, Any]]


@dataclass
class Query:
    request: RerankRequest
    ids: np.ndarray
    caller: Request  # Whose deadline holds.


class Reranker:
    """Several threads may use it at once. Its scores are those of sentence-transformers' `CrossEncoder`."""

    def __init__(self, stack: Stack, settings: RerankSettings) -> None:
        labels = stack.model.config.num_labels
        if labels != 1:
            problem = f"The model has {labels} labels, but a reranker gives one score."
            raise Fault(problem, "Serve it for text-classification, which takes `text_pair`.", kind="not-a-reranker")
        self._settings = settings
        self._activation = saved_activation(stack) or "sigmoid"
        self._runner = WindowRunner(stack, settings)
        self._room = self._runner.limit - self._runner.pair.size
        self.rank("Who?", ["Me."])  # So that a model that cannot do it stops the start.

    def rank(self, query: str, texts: Sequence[str], *, request: Request | None = None, **fields: Any) -> Ranking:
        """`{index, score, text}` for each text, best first. It stops at the deadline of `request`.

        `fields` are those of `RerankRequest`, such as `top_n`.
        """
        defaults = {"return_text": True, "truncate": env.read_setting(TRUNCATE)}
        asked = RerankRequest(query=query, texts=list(texts), **defaults | fields)
        return self.answer([self._query(asked, request or asked)])[0]

    def prepare(self, request: RerankRequest) -> Query:
        """Check an item, or refuse it."""
        most = self._settings.max_documents
        if len(request.texts) > most:
            problem = f"There are {len(request.texts):,} documents; the limit is {most:,} (MAX_DOCUMENTS)."
            raise Refusal(problem, "Split them over several requests.", kind="too-large")
        return self._query(request, request)

    def answer(self, queries: list[Query]) -> list[Ranking]:
        """For each item `{index, score}` of its texts, best first."""
        return [reply["results"] for reply in self._answer_with_usage(queries)]

    def operations(
        self, request_type: type[RerankRequest] = RerankRequest, prepare: Callable[[Any], Query] | None = None
    ) -> dict[str, Operation]:
        """For a handler's `api_operations`: TEI's, Jina's and Cohere's routes. It may give its own first step."""
        return dict.fromkeys(PATHS, Operation(request_type, prepare or self.prepare, self._answer_with_usage))

    def _query(self, request: RerankRequest, caller: Request) -> Query:
        """Every window repeats the query, so it must leave a quarter of one for the document."""
        most, from_end = self._room * 3 // 4, request.truncation_direction == "left"
        ids, is_whole = self._runner.encode_part(caller, request.query, from_end=from_end)
        label = "the query" if is_whole else "a part of the query"
        require_fit(request, label, len(ids), most, truncate=request.truncate)
        return Query(request, cut(ids, most, from_end=from_end), caller)

    def _answer_with_usage(self, queries: list[Query]) -> list[dict[str, Any]]:
        return self._runner.answer(map(self._read, queries))

    def _read(self, query: Query) -> Reading:
        request, room = query.request, self._room - len(query.ids)
        windows, documents = [], []
        for index, text in enumerate(request.texts):
            ids = self._runner.encode(query.caller, text)[: request.max_tokens_per_doc]
            for part in slide(len(ids), room, room // 4)[: request.max_chunks_per_doc]:
                windows.append(Window(query.caller, self._runner.pair, [query.ids, ids[part]]))
                documents.append(index)
        tokens = sum(window.length for window in windows)
        return Reading(windows, functools.partial(self._reply, request, documents, tokens))

    def _reply(
        self, request: RerankRequest, documents: list[int], tokens: int, logits: list[np.ndarray]
    ) -> dict[str, Any]:
        """`documents` has the index of each window's."""
        best = np.full(len(request.texts), -np.inf)
        np.maximum.at(best, documents, np.ravel(logits))
        activation = "none" if request.raw_scores else request.function_to_apply or self._activation
        scores = ACTIVATIONS[activation](best[:, None])
        results = []
        # By logit, since a sigmoid rounds the best ones to the same score.
        for index in np.argsort(-best, kind="stable")[: request.top_n].tolist():
            result = {"index": index, "score": scores[index].item()}
            if request.return_text:
                result["text"] = request.texts[index]
            results.append(result)
        return {"results": results, "tokens": tokens}

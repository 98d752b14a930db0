"""/rerank, /v1/rerank and /v2/rerank. On any of them, `texts` gets TEI's reply, and `documents` Jina's and Cohere's."""

import uuid
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator
from starlette.requests import Request
from starlette.responses import Response

from ...fields import show
from ..replies import HttpError, json_response
from ..service import Service
from .forms import Api, BadParameter, Form, tei_error_body

Document = str | dict[str, Any]


class RerankForm(Form):
    ignored: ClassVar = ("priority",)
    neutral: ClassVar = {"return_embeddings": [False]}

    query: str = Field(description="the text to rank the documents for")
    texts: Annotated[list[str], Field(fail_fast=True)] | None = Field(None, description="a list of texts")
    documents: Annotated[list[Document], Field(fail_fast=True)] | None = Field(
        None, description="a list of texts, or of objects with `text`"
    )
    rank_fields: list[str] = Field(
        ["text"], min_length=1, max_length=64, description="from 1 to 64 names of the fields to read of each object"
    )
    return_documents: bool = Field(True, description="true or false")  # Jina's default. Cohere's v1 has room for it.
    model: Any = None  # It cannot change the reply.

    @model_validator(mode="after")
    def _read_documents(self) -> Self:
        if self.documents is None and self.texts is None:
            fix = "Send a list of texts as documents, or as texts for TEI's reply."
            raise BadParameter("documents", "documents is missing.", fix, kind="missing_required_parameter")
        if self.documents is not None and self.texts is not None:
            raise BadParameter("documents", "The request has both documents and texts.", "Send one of them.")
        if self.documents is not None:
            self.texts = [self._text(index, document) for index, document in enumerate(self.documents)]
        return self

    def _text(self, index: int, document: Document) -> str:
        if isinstance(document, str):
            return document
        values = [document[name] for name in dict.fromkeys(self.rank_fields) if document.get(name) is not None]
        if not values or not all(isinstance(value, str) for value in values):
            problem = f"documents[{index}] is {show(document)}, but must have text in {show(self.rank_fields)}."
            raise BadParameter("documents", problem, "Mend it, or name the fields to read in rank_fields.")
        return "\n".join(values)


class SecondRerankForm(RerankForm):
    return_documents: bool = Field(False, description="true or false")


async def rerank(service: Service, request: Request, form: RerankForm) -> Response:
    fields = form.handler_fields(service.field_names(request.scope["path"]))
    reply = await service.answer(request, {"inputs": {"query": form.query, "texts": form.texts, **fields}})
    if form.documents is None:
        return json_response(reply["results"])
    results = []
    for each in reply["results"]:
        result = {"index": each["index"], "relevance_score": each["score"]}
        if form.return_documents:
            document = form.documents[each["index"]]
            result["document"] = {"text": document} if isinstance(document, str) else document
        results.append(result)
    tokens = reply["tokens"]
    jina = {"model": service.name, "object": "list", "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    cohere = {"id": str(uuid.uuid4()), "meta": {"tokens": {"input_tokens": tokens}, "warnings": reply["warnings"]}}
    return json_response({"results": results, **jina, **cohere})


def _error_body(error: HttpError) -> dict[str, Any]:
    """Cohere's clients read `message`, and Jina's `detail`."""
    return {**tei_error_body(error), "message": str(error), "detail": str(error)}


def _api(path: str, form: type[RerankForm], *reply_keys: str) -> Api[RerankForm]:
    summary = "Rank documents for a query"
    return Api(path=path, form=form, answer=rerank, error_body=_error_body, summary=summary, reply_keys=reply_keys)


APIS = (
    _api("/rerank", RerankForm),
    _api("/v1/rerank", RerankForm, "results", "usage"),
    _api("/v2/rerank", SecondRerankForm, "results", "meta"),
)

"""OpenAI's /v1/embeddings, and the /embed of Text Embeddings Inference (TEI)."""

import base64
import struct
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator
from starlette.requests import Request
from starlette.responses import Response

from ...fields import specs
from ..replies import json_response
from ..service import Service
from .forms import ANY_CASE, Api, BadParameter, Form, bad_reply, tei_error_body

METHOD = "embedding_inputs"

Texts = str | Annotated[list[str], Field(min_length=1, fail_fast=True)]


class EmbeddingForm(Form):
    input: Texts = Field(
        description="a text, or a list of texts. Token ids would be another tokenizer's: "
        "give LangChain check_embedding_ctx_length=False"
    )
    encoding_format: Annotated[Literal["float", "base64"], ANY_CASE] = Field("float", description="float or base64")
    model: Any = None  # These two cannot change the reply.
    user: Any = None


class TeiForm(Form):
    ignored: ClassVar = ("model", "options")  # The serverless API's, which LangChain sends to any address.
    neutral: ClassVar = {"encoding_format": ["float"]}

    inputs: Texts = Field(description="a text, or a list of texts. Token ids might be another tokenizer's")

    @model_validator(mode="before")
    @classmethod
    def _lift_parameters(cls, sent: Any) -> Any:
        """Some clients nest the fields, as they do for other tasks."""
        match sent:
            case {"parameters": dict(parameters), **others}:
                return parameters | others
        return sent


async def embed_for_openai(service: Service, request: Request, form: EmbeddingForm) -> Response:
    replies = await _embed(service, request, form, "input")
    data, warnings = [], []
    for index, reply in enumerate(replies):
        vector = reply["embedding"]
        if form.encoding_format == "base64":
            vector = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        data.append({"object": "embedding", "index": index, "embedding": vector})
        warnings += [f"input[{index}]: {warning}" for warning in reply.get("warnings", [])]
    tokens = sum(reply.get("tokens", 0) for reply in replies)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"object": "list", "model": service.name, "data": data, "usage": usage, "warnings": warnings})


async def embed_for_tei(service: Service, request: Request, form: TeiForm) -> Response:
    replies = await _embed(service, request, form, "inputs")
    return json_response([reply["embedding"] for reply in replies])


API = Api(
    path="/v1/embeddings",
    method=METHOD,
    form=EmbeddingForm,
    answer=embed_for_openai,
    summary="Embed texts",
    reply_keys=("data", "usage"),
)
TEI = Api(
    path="/embed",
    method=METHOD,
    form=TeiForm,
    answer=embed_for_tei,
    error_body=tei_error_body,
    summary="Embed texts, as TEI does",
    reply_keys=(),
)


async def _embed(service: Service, request: Request, form: Form, name: str) -> list[dict[str, Any]]:
    """A reply for each text in the form's parameter `name`."""
    path, sent = request.scope["path"], getattr(form, name)
    inputs = [sent] if isinstance(sent, str) else sent
    most = service.queue.max_batch_items
    if len(inputs) > most:
        problem = f"{name} has {len(inputs):,} texts; the limit is {most:,} (MAX_BATCH_ITEMS)."
        raise BadParameter(name, problem, "Split it.", kind="too-large")
    bare = {each for spec in specs(service.parser(path).cls) if spec.bare for each in spec.names}
    fields = form.handler_fields(service.field_names(path) - bare)  # One of those would replace every text.
    if path not in service.queue.operations:
        inputs = [service.handler.embedding_inputs(text) for text in inputs]
    return _replies(path, await service.answer(request, {"inputs": inputs, "parameters": fields}))


def _replies(path: str, body: Any) -> list[dict[str, Any]]:
    if not isinstance(body, list):
        raise bad_reply(path, "an item for each text")
    replies = []
    for reply in body:
        match reply:
            case [float() | int(), *_]:
                replies.append({"embedding": reply})
            case {"embedding": [float() | int(), *_]}:
                replies.append(reply)
            case _:
                raise bad_reply(path, "a vector, bare or as `embedding`")
    return replies

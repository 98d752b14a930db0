"""/v1/embeddings."""

import base64
import struct
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from ..replies import json_response
from ..service import Service
from .forms import ANY_CASE, Api, BadParameter, Form, bad_reply


class EmbeddingForm(Form):
    input: str | Annotated[list[str], Field(min_length=1, fail_fast=True)] = Field(
        description="a text, or a list of texts. Token ids would be another tokenizer's: "
        "give LangChain check_embedding_ctx_length=False"
    )
    encoding_format: Annotated[Literal["float", "base64"], ANY_CASE] = Field("float", description="float or base64")
    model: Any = None  # These two cannot change the reply.
    user: Any = None


async def embed(service: Service, request: Request, form: EmbeddingForm) -> Response:
    texts = [form.input] if isinstance(form.input, str) else form.input
    most = service.queue.max_batch_items
    if len(texts) > most:
        problem = f"input has {len(texts):,} texts; the limit is {most:,} (MAX_BATCH_ITEMS)."
        raise BadParameter("input", problem, "Split it.", kind="too-large")
    fields = form.handler_fields(service.field_names())
    inputs = [service.handler.embedding_inputs(text) for text in texts]
    replies = _replies(await service.answer(request, {"inputs": inputs, "parameters": fields}))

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


API = Api(
    path="/v1/embeddings",
    method="embedding_inputs",
    form=EmbeddingForm,
    answer=embed,
    summary="Embed texts",
    reply_keys=("data", "usage"),
)


def _replies(body: Any) -> list[dict[str, Any]]:
    if not isinstance(body, list):
        raise bad_reply(API.path, "an item for each text")
    replies = []
    for reply in body:
        match reply:
            case [float() | int(), *_]:
                replies.append({"embedding": reply})
            case {"embedding": [float() | int(), *_]}:
                replies.append(reply)
            case _:
                raise bad_reply(API.path, "a vector, bare or as `embedding`")
    return replies

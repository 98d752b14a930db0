"""/v1/embeddings."""

import base64
import struct
from typing import Any, Literal

from starlette.requests import Request
from starlette.responses import Response

from ...fields import show
from ..replies import json_response
from .errors import BadParameter, bad_reply
from .offer import service_offering
from .parameters import declared_fields, read_json

PATH = "/v1/embeddings"
METHOD = "embedding_inputs"


async def embed(request: Request) -> Response:
    service = service_offering(request, METHOD)
    parameters = await read_json(request)
    texts = _texts(parameters.require("input"), service.queue.max_batch_items)
    encoding = parameters.take("encoding_format", Literal["float", "base64"])
    parameters.ignore(["model", "user"])
    fields = parameters.fields(declared_fields(service.handler))

    inputs = [service.handler.embedding_inputs(text) for text in texts]
    replies = _replies(await service.answer(request, {"inputs": inputs, "parameters": fields}))

    data, warnings = [], []
    for index, reply in enumerate(replies):
        data.append({"object": "embedding", "index": index, "embedding": _encoded(reply["embedding"], encoding)})
        warnings += [f"input[{index}]: {warning}" for warning in reply.get("warnings", [])]
    tokens = sum(reply.get("tokens", 0) for reply in replies)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"object": "list", "model": service.name, "data": data, "usage": usage, "warnings": warnings})


def _texts(sent: Any, most: int) -> list[str]:
    if isinstance(sent, str):
        return [sent]
    if not isinstance(sent, list) or not sent:
        raise BadParameter("input", f"input is {show(sent)}.", "Send a text, or a list of texts.")
    if not all(isinstance(each, str) for each in sent[:most]):
        fix = "Send texts. Token ids would be another tokenizer's: give LangChain check_embedding_ctx_length=False."
        raise BadParameter("input", f"input is {show(sent)}.", fix)
    if len(sent) > most:
        problem = f"input has {len(sent):,} texts; the limit is {most:,} (MAX_BATCH_ITEMS)."
        raise BadParameter("input", problem, "Split it.", kind="too-large")
    return sent


def _replies(body: Any) -> list[dict[str, Any]]:
    if not isinstance(body, list):
        raise bad_reply(PATH, "an item for each text")
    replies = []
    for reply in body:
        match reply:
            case [float() | int(), *_]:
                replies.append({"embedding": reply})
            case {"embedding": [float() | int(), *_]}:
                replies.append(reply)
            case _:
                raise bad_reply(PATH, "a vector, bare or as `embedding`")
    return replies


def _encoded(vector: list[float], encoding: str | None) -> list[float] | str:
    if encoding != "base64":
        return vector
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()

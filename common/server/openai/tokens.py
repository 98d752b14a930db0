"""vLLM's /tokenize, /detokenize and /tokenizer_info. An operation's request class is the whole form of each."""

from typing import Any, Self

from starlette.requests import Request
from starlette.responses import Response

from ..replies import json_response
from ..service import Service
from .forms import Api, Form


class TokenForm(Form):
    model: Any = None  # Adapters share the tokenizer.


class NoForm(Form):
    @classmethod
    async def read(cls, request: Request, raw: bytes) -> Self:
        return cls()


async def forward(service: Service, request: Request, form: Form) -> Response:
    fields = form.handler_fields(service.field_names(request.scope["path"]))
    return json_response(await service.answer(request, {"inputs": fields}))


TOKENIZE = Api(
    path="/tokenize",
    form=TokenForm,
    answer=forward,
    summary="The token ids of a prompt or a conversation",
    reply_keys=("count", "max_model_len", "tokens"),
)
DETOKENIZE = Api(path="/detokenize", form=TokenForm, answer=forward, summary="The text of ids", reply_keys=("prompt",))
INFO = Api(
    path="/tokenizer_info",
    verb="GET",
    form=NoForm,
    answer=forward,
    summary="The tokenizer's special tokens and chat template",
    reply_keys=("tokenizer_class",),
)

"""What answers /tokenize, /detokenize and /tokenizer_info for a `TextChat`, with vLLM's fields and replies."""

import functools
from dataclasses import dataclass
from typing import Any

from ..chat_request import ChatRequest, CompletionRequest
from ..endpoint import Operation, Reply
from ..errors import Refusal
from ..fields import field
from ..request import Request


@dataclass(kw_only=True)
class TokenizeRequest(ChatRequest):
    prompt: str | None = field(None, "A raw text, whose control tokens count.")
    add_special_tokens: bool = field(True, "Open `prompt` with the tokenizer's BOS token, if it uses one.")
    add_generation_prompt: bool | None = field(None, "Open the assistant's turn after `messages`.")
    return_token_strs: bool = field(False, "Add each token's name in the vocabulary, as `token_strs`.")


@dataclass(kw_only=True)
class DetokenizeRequest(Request):
    tokens: list[int] = field(help="Token ids.")


def token_operations(chat: Any) -> dict[str, Operation]:
    return {
        "/tokenize": Operation(TokenizeRequest, functools.partial(_tokenize, chat)),
        "/detokenize": Operation(DetokenizeRequest, lambda request: {"prompt": chat.detokenize(request.tokens)}),
        "/tokenizer_info": Operation(Request, lambda _: _describe(chat.tokenizer)),
    }


def _tokenize(chat: Any, request: TokenizeRequest) -> Reply:
    if (request.prompt is None) == (request.messages is None):
        raise Refusal("There must be either prompt or messages.", "Send one of them.", kind="missing")
    if request.prompt is None:
        ids = _conversation_ids(chat, request)
    else:
        ids = chat.tokenize(CompletionRequest(prompt=request.prompt, add_special_tokens=request.add_special_tokens))
    names = chat.tokenizer.convert_ids_to_tokens(ids) if request.return_token_strs else None
    return {"count": len(ids), "max_model_len": chat.context, "tokens": ids, "token_strs": names}


def _conversation_ids(chat: Any, request: TokenizeRequest) -> list[int]:
    if "system_prompt" not in request.sent_fields:  # The ids would give SYSTEM_PROMPT away.
        request.system_prompt = None
    if request.add_generation_prompt is not None and request.continue_final_message is None:
        request.continue_final_message = False
    return list(chat.tokenize(request, add_generation_prompt=request.add_generation_prompt is not False))


def _describe(tokenizer: Any) -> Reply:
    special = {name: getattr(tokenizer, name) for name in ("bos_token", "eos_token", "pad_token", "unk_token")}
    return {"tokenizer_class": type(tokenizer).__name__, **special, "chat_template": tokenizer.chat_template}

"""An exchange that waits for tool results, as text that the client keeps: `format.payload.checksum`."""

import base64
import hmac
import json
from dataclasses import asdict, dataclass
from typing import Any

from common.errors import Refusal, require_format
from common.fields import parse_table, show

FORMAT = 1
RESEND = "Send it exactly as the reply had it."


@dataclass(frozen=True, kw_only=True)
class Continuation:
    """All that decides the exchange, and the ids so far. Another replica rebuilds the model's state from them."""

    model: str  # A fingerprint of the weights.
    audio: str  # A digest of the sound file.
    instructions: str
    tools: list[dict[str, Any]]
    seed: int
    text_ids: list[int]
    function_ids: list[int]
    call_ids: list[str]  # The calls that await a result.

    def encode(self, key: str | None) -> str:
        payload = base64.urlsafe_b64encode(json.dumps(asdict(self), separators=(",", ":")).encode())
        body = f"{FORMAT}.{payload.decode().rstrip('=')}"
        return f"{body}.{_checksum(body, key)}"

    @classmethod
    def decode(cls, text: str, key: str | None) -> "Continuation":
        body, _, checksum = text.strip().rpartition(".")
        version, _, payload = body.partition(".")
        if not (text.isascii() and payload and version.isdigit() and len(version) < 5):
            raise Refusal(f"continuation is {show(text)}, which this handler did not write.", RESEND)
        upgrade = "Upgrade the handler, or start the exchange again."
        require_format("continuation", int(version), FORMAT, upgrade, error=Refusal)
        if not hmac.compare_digest(checksum, _checksum(body, key)):
            raise Refusal("continuation was altered or cut, or made under another CONTINUATION_KEY.", RESEND)
        # Without a key anyone can compute the checksum, so nothing inside is trusted.
        try:
            state: Continuation = parse_table(cls, json.loads(base64.urlsafe_b64decode(payload + "==")))
        except (ValueError, TypeError, RecursionError):
            raise Refusal("continuation was altered: it does not hold an exchange.", RESEND) from None
        if not (state.call_ids and state.text_ids and len(state.text_ids) == len(state.function_ids)):
            raise Refusal("continuation was altered: its channels do not end in a call together.", RESEND)
        return state

    def require_match(self, *, model: str, vocab_size: int, **sent: Any) -> None:
        """`sent` is what the request repeats. A value of None was left out, and the continuation's stands."""
        if model != self.model:
            raise Refusal("continuation was made with other weights than this replica's.", "Start the exchange again.")
        if not all(0 <= token < vocab_size for token in (*self.text_ids, *self.function_ids)):
            raise Refusal("continuation was altered: it holds ids that the model lacks.", RESEND)
        for name, value in sent.items():
            if value is not None and value != getattr(self, name):
                raise Refusal(
                    f"continuation does not match this request's {name}.",
                    f"Send the same {name} as in the request that made the call.",
                )


def _checksum(body: str, key: str | None) -> str:
    return hmac.new((key or "").encode(), body.encode(), "sha256").hexdigest()[:32]

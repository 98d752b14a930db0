"""One piece of a streamed reply."""

from dataclasses import dataclass
from typing import Any

__all__ = ["Piece"]


@dataclass(frozen=True)
class Piece:
    """The texts of a reply's pieces join to exactly its `generated_text`. A text is empty while it is held back."""

    text: str
    token: int | None = None  # The token that was chosen at this step, if any was.
    logprob: float | None = None  # Where the request asks for details.
    special: bool = False
    reasoning: str = ""  # These join to `reasoning_content`.
    # Where the request asks for details: the token's own UTF-8, which may be part of a character, and the likeliest
    # tokens at this step, as in the reply's `details`.
    token_bytes: bytes = b""
    top_tokens: tuple[dict[str, Any], ...] = ()
    prompt_tokens: int | None = None  # How many the prompt had, for a stream that reports its usage as it goes.

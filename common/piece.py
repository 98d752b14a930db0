"""One piece of a streamed reply."""

from dataclasses import dataclass

__all__ = ["Piece"]


@dataclass(frozen=True)
class Piece:
    """The texts of a reply's pieces join to exactly its `generated_text`. A text is empty while it is held back."""

    text: str
    token: int | None = None  # The token that was chosen at this step, if any was.
    logprob: float | None = None  # Where the request asks for details.
    special: bool = False

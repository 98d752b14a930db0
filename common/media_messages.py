"""A request's `messages`, and the media and question beside them, as one conversation. Nothing is decoded here."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .errors import Refusal
from .generation.messages import Message, Messages, Part, Picture, Sound, require_question

__all__ = ["decoded", "join_last_user_message", "media_in", "require_short_text"]

Kind = TypeVar("Kind", Picture, Sound)


def join_last_user_message(messages: list[Message], media: Sequence[Part], question: str | None, default: str) -> None:
    """The media open that message and the question ends it. With no `messages` and no question, ask the `default`."""
    asked = []
    if question and question.strip():
        asked = [question]
    elif not messages:
        asked = [default]
    ends_with_user = bool(messages) and messages[-1].role == "user"
    if (media or asked) and not ends_with_user:
        messages.append(Message("user", []))
    messages[-1].parts = [*media, *messages[-1].parts, *asked]
    require_question(messages)


def media_in(messages: list[Message], kind: type[Kind]) -> list[Kind]:
    """The parts of the `kind` that the model takes. One of the other kind is refused."""
    found = []
    for message in messages:
        for part in message.parts:
            if isinstance(part, kind):
                found.append(part)
            elif not isinstance(part, str):
                problem = f"{part.label} is {part.noun}, which this model does not take."
                raise Refusal(problem, "Leave it out.", kind="wrong-medium")
    return found


def require_short_text(messages: list[Message], most: int) -> None:
    """The parser does not count a field that may hold media."""
    size = 0
    for message in messages:
        size += sum(len(part) for part in message.parts if isinstance(part, str))
        if message.extras:
            size += len(str(message.extras))
    if size > most:
        problem = f"messages has {size:,} characters of text; the limit is {most:,} (MAX_TEXT_CHARS)."
        raise Refusal(problem, "Send less.", kind="too-large")


def decoded(messages: list[Message], decode: Callable[[Any], dict[str, Any]]) -> Messages:
    """As transformers takes them. `decode` makes its part from a picture or a sound."""
    result = []
    for message in messages:
        content = []
        for part in message.parts:
            if isinstance(part, str):
                content.append({"type": "text", "text": part})
            else:
                content.append(decode(part))
        result.append({"role": message.role, "content": content, **message.extras})
    return result

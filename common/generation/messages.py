"""A conversation in the OpenAI chat form, read and checked. No image or sound is decoded here."""

from dataclasses import dataclass
from typing import Any, ClassVar

from ..errors import Refusal
from ..fields import Spec, show

__all__ = ["Message", "Picture", "Sound", "read_messages"]

Messages = list[dict[str, Any]]  # As transformers takes them. Each `content` is text or a list of parts.

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
TEXT_TYPES = ("text", "input_text", "output_text")
IMAGE_TYPES = ("image_url", "image", "input_image")
IMAGE_KEYS = ("image_url", "image", "url", "base64")
SOUND_TYPES = ("input_audio",)


@dataclass
class Medium:
    """A file as it was sent. `label` names its field in error messages."""

    noun: ClassVar[str]
    value: Any
    label: str


class Picture(Medium):
    noun = "an image"


class Sound(Medium):
    noun = "a sound"


Part = str | Picture | Sound


@dataclass
class Message:
    role: str
    parts: list[Part]

    def text(self) -> str:
        """For a model that reads nothing else."""
        texts = []
        for part in self.parts:
            if not isinstance(part, str):
                problem = f"{part.label} is {part.noun}, but this model reads only text."
                raise Refusal(problem, "Leave it out.", kind="text-only")
            texts.append(part)
        return "".join(texts)


def read_messages(sent: list[Any], most_parts: int, warnings: list[str]) -> list[Message]:
    _require_few_parts(sent, most_parts)
    messages = [_message(each, f"messages[{at}]") for at, each in enumerate(sent)]
    _warn_of_unread_keys(sent, warnings)
    return messages


def require_question(messages: list[Message]) -> None:
    last = messages[-1]
    if last.role != "user":
        raise Refusal(f"messages ends with the role {last.role!r}, so there is nothing to answer.", "End with 'user'.")
    if not last.parts:
        raise Refusal("The last of messages is empty.", "Give it something to answer.")


def _require_few_parts(messages: list[Any], most: int) -> None:
    """Empty ones count for nothing against the text limit, yet each costs time in the template."""
    count = len(messages)
    for message in messages[:most]:
        if isinstance(message, dict) and isinstance(message.get("content"), list):
            count += len(message["content"])
    if count > most:
        raise Refusal(
            f"messages has {count:,} messages and parts; the limit is {most:,} (MAX_MESSAGE_PARTS).",
            "Send fewer.",
            kind="too-many-parts",
        )


def _warn_of_unread_keys(messages: list[dict[str, Any]], warnings: list[str]) -> None:
    keys: set[str] = set()
    for message in messages:
        keys.update(key for key, value in message.items() if value)
    unread = sorted(keys - {"role", "content"})
    if unread:
        warnings.append(f"Ignored {show(unread)} in messages; only 'role' and 'content' are read.")


def _message(message: Any, label: str) -> Message:
    if not isinstance(message, dict):
        raise Refusal(f"{label} is {show(message)}.", "Send an object with a role and content.")
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in ROLES:
        raise Refusal(f"{label}.role is {show(role)}.", "Send 'system', 'user' or 'assistant'.")
    if content is None and role == "assistant":  # As OpenAI's clients send a turn that only called a tool.
        content = []
    if isinstance(content, str):
        content = [content]
    if not isinstance(content, list):
        raise Refusal(f"{label}.content is {show(content)}.", "Send text or a list of parts.")
    parts = [_part(each, f"{label}.content[{at}]") for at, each in enumerate(content)]
    return Message(ROLES[role], [part for part in parts if part != ""])


def _part(part: Any, label: str) -> Part:
    if isinstance(part, str):
        part = {"type": "text", "text": part}
    if not isinstance(part, dict) or part.get("type") not in TEXT_TYPES + IMAGE_TYPES + SOUND_TYPES:
        raise Refusal(f"{label} is {show(part)}.", "It must be a part of type 'text', 'image_url' or 'input_audio'.")
    if part["type"] in IMAGE_TYPES:
        return _picture(part, label)
    if part["type"] in SOUND_TYPES:
        return _sound(part, label)
    return Spec(type=str).parse(part.get("text"), f"{label}.text")


def _picture(part: dict[str, Any], label: str) -> Picture:
    value = None
    for key in IMAGE_KEYS:
        if value is None:
            value = part.get(key)
    if isinstance(value, dict):
        value = value.get("url")
    if value is None:
        raise Refusal(f"{label} holds no image.", 'Give it "image_url": {"url": DATA_URL}.')
    return Picture(value, label)


def _sound(part: dict[str, Any], label: str) -> Sound:
    """Its `format` is not read, since the bytes tell."""
    file = part.get("input_audio")
    if not isinstance(file, dict) or file.get("data") is None:
        raise Refusal(f"{label} holds no sound.", 'Give it "input_audio": {"data": BASE64}.')
    return Sound(file["data"], label)

"""A conversation in the OpenAI chat form, read and checked. No image or sound is decoded here."""

import itertools
import json
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ..errors import Refusal
from ..fields import Spec, show

__all__ = ["Message", "Picture", "Sound", "read_messages"]

Messages = list[dict[str, Any]]  # As transformers takes them. Each `content` is text or a list of parts.

ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
READ_KEYS = {
    "assistant": {"role", "content", "tool_calls", "reasoning_content", "reasoning"},
    "tool": {"role", "content", "tool_call_id", "name"},
}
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
    # An assistant's `tool_calls` and `reasoning_content`, or a tool's `tool_call_id` and `name`, in OpenAI's form.
    extras: dict[str, Any] = field(default_factory=dict)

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
    if last.role == "system":
        raise Refusal("messages ends with the role 'system', so there is nothing to answer.", "End with 'user'.")
    if last.role == "user" and not last.parts:
        raise Refusal("The last of messages is empty.", "Give it something to answer.")


def _require_few_parts(messages: list[Any], most: int) -> None:
    """Empty ones count for nothing against the text limit, yet each costs time in the template."""
    count = len(messages)
    for message in messages[:most]:
        for key in ("content", "tool_calls"):
            if isinstance(message, dict) and isinstance(message.get(key), list):
                count += len(message[key])
    if count > most:
        raise Refusal(
            f"messages has {count:,} messages and parts; the limit is {most:,} (MAX_MESSAGE_PARTS).",
            "Send fewer.",
            kind="too-many-parts",
        )


def _warn_of_unread_keys(messages: list[dict[str, Any]], warnings: list[str]) -> None:
    unread: set[str] = set()
    for message in messages:
        read = READ_KEYS.get(message["role"], {"role", "content"})
        unread.update(key for key, value in message.items() if value and key not in read)
    if unread:
        warnings.append(f"Ignored {show(sorted(unread))} in messages.")


def _message(message: Any, label: str) -> Message:
    if not isinstance(message, dict):
        raise Refusal(f"{label} is {show(message)}.", "Send an object with a role and content.")
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in ROLES:
        raise Refusal(f"{label}.role is {show(role)}.", "Send 'system', 'user', 'assistant' or 'tool'.")
    if content is None and role in ("assistant", "tool"):  # A turn that only called, or a tool with no result.
        content = []
    if isinstance(content, str):
        content = [content]
    if not isinstance(content, list):
        raise Refusal(f"{label}.content is {show(content)}.", "Send text or a list of parts.")
    parts = [_part(each, f"{label}.content[{at}]") for at, each in enumerate(content)]
    return Message(ROLES[role], _joined(parts), _extras(message, label))


def _joined(parts: list[Part]) -> list[Part]:
    """Templates put nothing between two texts, whose words would run together."""
    joined: list[Part] = []
    for is_text, run in itertools.groupby(filter(None, parts), lambda part: isinstance(part, str)):
        if is_text:
            joined.append("\n".join(map(str, run)))
        else:
            joined += run
    return joined


def _extras(message: dict[str, Any], label: str) -> dict[str, Any]:
    """Only those that were sent, since templates test for the key."""
    extras: dict[str, Any] = {}
    if message["role"] == "tool":
        extras = {key: _text(message, key, label) for key in ("tool_call_id", "name")}
    elif message["role"] == "assistant":
        calls = Spec(type=list).parse(message.get("tool_calls") or [], f"{label}.tool_calls")
        extras["tool_calls"] = [_call(call, f"{label}.tool_calls[{at}]") for at, call in enumerate(calls)]
        extras["reasoning_content"] = _text(message, "reasoning_content", label) or _text(message, "reasoning", label)
    return {key: value for key, value in extras.items() if value}


def _call(call: Any, label: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str()} as sent}:
            name, arguments = _text(sent, "name", f"{label}.function"), sent.get("arguments") or {}
        case _:
            raise Refusal(
                f"{label} is {show(call)}.", 'Send {"id": ID, "function": {"name": NAME, "arguments": JSON}}.'
            )
    if isinstance(arguments, dict):  # As transformers and Ollama have them.
        try:
            arguments = json.dumps(arguments, ensure_ascii=False)
        except RecursionError:
            raise Refusal(f"{label}.function.arguments is nested too deeply.", "Flatten it.") from None
    function = {"name": name, "arguments": Spec(type=str).parse(arguments, f"{label}.function.arguments")}
    return {"id": _text(call, "id", label), "type": "function", "function": function}


def _text(table: dict[str, Any], key: str, label: str) -> str:
    return str(Spec(type=str).parse(table.get(key) or "", f"{label}.{key}"))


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

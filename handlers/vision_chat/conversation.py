"""Every form of request as one list of messages, checked before any image is decoded."""

from dataclasses import dataclass
from typing import Any

from common.fields import Spec, show
from interface import Request

DEFAULT_QUESTION = "Describe the image."
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
TEXT_TYPES = ("text", "input_text", "output_text")
IMAGE_TYPES = ("image_url", "image", "input_image")
IMAGE_KEYS = ("image_url", "image", "url", "base64")


@dataclass
class Picture:
    """An image as it was sent, and what errors call it."""

    value: Any
    label: str


@dataclass
class Message:
    role: str
    parts: list[str | Picture]


def read_conversation(request: Request, max_images: int, max_text_chars: int) -> list[Message]:
    messages = [_message(each, f"messages[{at}]") for at, each in enumerate(request.messages or [])]
    keys = {key for each in request.messages or [] for key, value in each.items() if value}
    if unread := sorted(keys - {"role", "content"}):
        request.warnings.append(f"Ignored {show(unread)} in messages; only 'role' and 'content' are read.")
    pictures = [] if request.image is None else [Picture(request.image, "image")]
    pictures += [Picture(each, f"images[{at}]") for at, each in enumerate(request.images or [])]
    if not messages and not pictures:
        raise ValueError('image is missing. Send {"inputs": {"image": BASE64, "text": ...}}, or images, or messages.')

    question = [request.text] if request.text and request.text.strip() else []
    if (pictures or question) and not (messages and messages[-1].role == "user"):
        messages.append(Message("user", []))
    last = messages[-1]
    if last.role != "user":
        raise ValueError(f"messages ends with the role {last.role!r}, so there is nothing to answer. End with 'user'.")
    last.parts = [*pictures, *last.parts, *question]
    if not last.parts:
        raise ValueError("The last of messages is empty. Give it text or an image.")
    if not request.messages and not question:
        last.parts.append(DEFAULT_QUESTION)

    parts = [part for message in messages for part in message.parts]
    if (count := sum(isinstance(part, Picture) for part in parts)) > max_images:
        raise ValueError(f"There are {count:,} images; the limit is {max_images:,} (MAX_IMAGES). Send fewer.")
    if request.messages and (size := sum(len(part) for part in parts if isinstance(part, str))) > max_text_chars:
        raise ValueError(
            f"messages has {size:,} characters of text; the limit is {max_text_chars:,} (MAX_TEXT_CHARS). Send less."
        )
    return messages


def _message(message: Any, label: str) -> Message:
    if not isinstance(message, dict):
        raise ValueError(f"{label} is {show(message)}, but must be an object with a role and content.")
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in ROLES:
        raise ValueError(f"{label}.role is {show(role)}, but must be 'system', 'user' or 'assistant'.")
    if not isinstance(content, str | list):
        raise ValueError(f"{label}.content is {show(content)}, but must be text or a list of parts.")
    parts = enumerate(content if isinstance(content, list) else [content])
    return Message(ROLES[role], [part for at, each in parts if (part := _part(each, f"{label}.content[{at}]"))])


def _part(part: Any, label: str) -> str | Picture:
    if isinstance(part, str):
        part = {"type": "text", "text": part}
    kind = part.get("type") if isinstance(part, dict) else None
    if kind in TEXT_TYPES:
        return Spec(type=str).parse(part.get("text"), f"{label}.text")
    if kind in IMAGE_TYPES:
        value = next((part[key] for key in IMAGE_KEYS if part.get(key) is not None), None)
        if isinstance(value, dict):
            value = value.get("url")
        if value is None:
            raise ValueError(f'{label} holds no image. Give it "image_url": {{"url": DATA_URL}}.')
        return Picture(value, label)
    raise ValueError(f"{label} is {show(part)}, but must be a part of type 'text' or 'image_url'.")

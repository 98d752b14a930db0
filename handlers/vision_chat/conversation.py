"""Every form of request as one list of messages, checked before any image is decoded."""

from common.errors import Refusal
from common.generation.messages import Message, Picture, read_messages, require_question
from interface import Request, Settings

DEFAULT_QUESTION = "Describe the image."


def read_conversation(request: Request, settings: Settings) -> list[Message]:
    sent = request.messages or []
    _require_few_images(len(request.images or []), settings.max_images)
    messages = read_messages(sent, settings.max_message_parts, request.warnings)

    pictures = [Picture(each, f"images[{at}]") for at, each in enumerate(request.images or [])]
    if request.image is not None:
        pictures.insert(0, Picture(request.image, "image"))
    if not messages and not pictures:
        raise Refusal("image is missing.", 'Send {"inputs": {"image": BASE64, "text": ...}}, or images, or messages.')
    question = []
    if request.text and request.text.strip():
        question = [request.text]
    elif not messages:
        question = [DEFAULT_QUESTION]
    _join_last_user_message(messages, pictures, question)

    parts: list[str | Picture] = []
    for message in messages:
        if not message.parts:  # Templates look at a message's first part, so an empty turn needs one.
            message.parts.append("")
        parts += message.parts
    _require_few_images(sum(isinstance(part, Picture) for part in parts), settings.max_images)
    if sent:  # Otherwise the parser has counted the text.
        _require_short_text(sum(len(part) for part in parts if isinstance(part, str)), settings.max_text_chars)
    return messages


def _join_last_user_message(messages: list[Message], pictures: list[Picture], question: list[str]) -> None:
    ends_with_user = bool(messages) and messages[-1].role == "user"
    if (pictures or question) and not ends_with_user:
        messages.append(Message("user", []))
    messages[-1].parts = [*pictures, *messages[-1].parts, *question]
    require_question(messages)


def _require_few_images(count: int, most: int) -> None:
    if count > most:
        raise Refusal(f"There are {count:,} images; the limit is {most:,} (MAX_IMAGES).", "Send fewer.")


def _require_short_text(size: int, most: int) -> None:
    if size > most:
        raise Refusal(
            f"messages has {size:,} characters of text; the limit is {most:,} (MAX_TEXT_CHARS).", "Send less."
        )

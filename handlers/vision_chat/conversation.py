"""Every form of request as one list of messages, checked before any image is decoded."""

from common.errors import Refusal
from common.generation.messages import Message, Picture, read_messages
from common.media_messages import join_last_user_message, media_in, require_short_text
from interface import Request, Settings

DEFAULT_QUESTION = "Describe the image."


def read_conversation(request: Request, settings: Settings) -> list[Message]:
    _require_few_images(len(request.images or []), settings.max_images)
    messages = read_messages(request.messages or [], settings.max_message_parts, request.warnings)

    pictures = [Picture(each, f"images[{at}]") for at, each in enumerate(request.images or [])]
    if request.image is not None:
        pictures.insert(0, Picture(request.image, "image"))
    if not messages and not pictures:
        raise Refusal("image is missing.", 'Send {"inputs": {"image": BASE64, "text": ...}}, or images, or messages.')
    join_last_user_message(messages, pictures, request.text, DEFAULT_QUESTION)

    _require_few_images(len(media_in(messages, Picture)), settings.max_images)
    if request.messages:
        require_short_text(messages, settings.max_text_chars)
    return messages


def _require_few_images(count: int, most: int) -> None:
    if count > most:
        raise Refusal(f"There are {count:,} images; the limit is {most:,} (MAX_IMAGES).", "Send fewer.")

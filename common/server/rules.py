"""The platform's rules for a request, applied before the handler sees it (huggingface-inference-toolkit 0.5.6)."""

import asyncio
import contextlib
import io
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import orjson

from ..errors import Refusal
from ..fields import show
from ..hosting.child import Picture

T = TypeVar("T")

QUICK_BYTES = 64_000  # Reading this much takes less time than a change of thread.

JSON = "application/json"
# The server matches these exactly, so `charset=utf-8` and `audio/mp3` are refused.
JSON_TYPES = (JSON, "application/json; charset=UTF-8")
IMAGE_TYPES = tuple(f"image/{kind}" for kind in ("png", "jpeg", "jpg", "tiff", "bmp", "gif", "webp", "x-image"))
AUDIO_TYPES = tuple(
    f"audio/{kind}"
    for kind in (
        *("x-flac", "flac", "mpeg", "x-mpeg-3", "wave", "wav", "x-wav", "ogg", "x-audio", "webm", "webm;codecs=opus"),
        *("AMR", "amr", "AMR-WB", "AMR-WB+", "m4a", "x-m4a"),
    )
)


def admit(
    body: bytes,
    content_type: str | None = JSON,
    query: Mapping[str, str] | None = None,
    read_image: Callable[[bytes], Any] | None = None,
) -> Any:
    """What the handler is called with. Raises Refusal where the server answers 400 by itself.

    `read_image` takes the place of the platform's decoding.
    """
    if read_image and content_type in IMAGE_TYPES:
        payload: Any = {"inputs": read_image(body)}
    else:
        payload = _deserialize(body, content_type)
    # `in` is the server's own test, which lets `["inputs"]` and `"my inputs"` through.
    if not isinstance(payload, dict | list | str) or not ("inputs" in payload or "instances" in payload):
        raise Refusal('The body has no "inputs" key, so the server refuses it.', 'Send {"inputs": ...}.')
    if query and "parameters" not in payload:
        if not isinstance(payload, dict):
            raise Refusal("A query string needs a body that is an object.", 'Send {"inputs": ...}.')
        payload["parameters"] = {name: _half_convert(value) for name, value in query.items()}
    return payload


def require_acceptable(accept: str | None) -> None:
    if accept not in (None, "*/*", *JSON_TYPES, *IMAGE_TYPES):
        raise Refusal(f'Accept type "{accept}" not supported.', f'Send "Accept: {JSON}", or no Accept header.')


def encode_image(reply: Any, accept: str) -> bytes:
    """The body for one of IMAGE_TYPES. The server takes the subtype for Pillow's format, so `image/jpg` fails."""
    if not isinstance(reply, Picture):
        problem = f'Accept is "{accept}", but the handler did not reply with an image.'
        raise Refusal(problem, f'Send "Accept: {JSON}", or return a PIL image.')
    file = io.BytesIO()
    try:
        reply.image().save(file, format=accept.removeprefix("image/").upper())
    except (KeyError, OSError) as error:
        raise Refusal(f'The image cannot be sent as "{accept}": {error}.', 'Send "Accept: image/png".') from None
    return file.getvalue()


def usual_spelling(content_type: str | None) -> str | None:
    """The type as the platform spells it. Our own server is not particular about case, or a `charset`."""
    if content_type is None:
        return None
    bare = content_type.partition(";")[0].strip().lower()
    if bare.startswith("audio/"):
        return "audio/x-audio"  # The handler gets only the bytes.
    if bare.startswith("image/"):
        return "image/x-image"
    return bare


async def off_loop(size: int, read: Callable[..., T], *arguments: Any) -> T:
    """Read `size` bytes without holding up other clients."""
    if size <= QUICK_BYTES:
        return read(*arguments)
    return await asyncio.to_thread(read, *arguments)


def blocks(raw: bytes) -> Iterator[bytes]:
    """Other threads get the GIL only between calls into C, so a large body is worked on in these."""
    for start in range(0, len(raw), QUICK_BYTES):
        yield raw[start : start + QUICK_BYTES]


def open_image(body: bytes) -> Any:
    """It reads only the header."""
    from PIL import Image

    with _refusing_bad_image():
        return Image.open(io.BytesIO(body))


def to_rgb(image: Any) -> Any:
    with _refusing_bad_image():
        return image.convert("RGB")


@contextlib.contextmanager
def _refusing_bad_image() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Pillow's decoders raise many kinds.
        problem = f"The body is not an image that the server can read: {error}."
        raise Refusal(problem, "Send a whole image file.") from None


def _deserialize(body: bytes, content_type: str | None) -> Any:
    if content_type in JSON_TYPES:
        try:
            return orjson.loads(body)
        except orjson.JSONDecodeError as error:
            raise Refusal(f"The body is not valid JSON: {error}.", "Correct it there.") from None
    if content_type in AUDIO_TYPES:
        return {"inputs": body}
    if content_type in IMAGE_TYPES:
        return {"inputs": to_rgb(open_image(body))}
    supported = ", ".join((*JSON_TYPES, *IMAGE_TYPES, *AUDIO_TYPES))
    fix = f"Supported content types are: {supported}"
    if content_type is None:
        fix = f"InferenceClient sends bytes with none, so give it the file's path, or any parameter. {fix}"
    raise Refusal(f'Content type "{content_type}" not supported.', fix)


def _half_convert(value: str) -> Any:
    if value.isnumeric():
        try:
            return int(value)
        except ValueError:  # A fraction, or thousands of digits.
            raise Refusal(f"The query has {show(value)}, which is no whole number.", "Send it in the body.") from None
    if value in ("true", "false"):
        return value == "true"
    return value

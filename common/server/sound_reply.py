"""A reply that is a sound goes as the file itself, unless `Accept` asks for JSON."""

import base64
from typing import Any

from starlette.responses import Response

from ..errors import Refusal
from ..fields import show
from ..hosting.child import Recording
from .rules import JSON

OTHER_NAMES = {
    "audio/wav": ("audio/x-wav", "audio/wave"),
    "audio/flac": ("audio/x-flac",),
    "audio/mpeg": ("audio/mp3", "audio/x-mpeg-3"),
    "audio/m4a": ("audio/mp4", "audio/x-m4a"),
}


def as_file(reply: Any, accept: str) -> Response | None:
    """None if the reply is to be JSON. `InferenceClient.text_to_speech` accepts anything, and takes it for a file."""
    accepted = {each.partition(";")[0].strip().lower() for each in (accept or "*/*").split(",")}
    problem = f"Accept is {show(accept)}, but the handler did not reply with one sound."
    fix = f'Send "Accept: {JSON}", or return the bytes of a sound file.'
    if isinstance(reply, Recording):
        is_named = accepted & {"audio/*", reply.media_type, *OTHER_NAMES.get(reply.media_type, ())}
        if is_named or ("*/*" in accepted and JSON not in accepted):
            return Response(base64.b64decode(reply), media_type=reply.media_type)
        problem = f"Accept is {show(accept)}, but the handler replied with {reply.media_type}."
        fix = 'Send "Accept: audio/*".'
    if all(each.startswith("audio/") for each in accepted):
        raise Refusal(problem, fix)
    return None

"""/v1/audio/transcriptions and /v1/audio/translations, with their subtitles."""

import asyncio
import html
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, StrictBytes, StrictStr
from python_multipart.exceptions import FormParserError
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from ...piece import Piece
from .. import rules
from ..call import HttpCall
from ..replies import KEEP_ALIVE, HttpError, event, event_response, json_response
from ..service import Service
from .forms import ANY_CASE, Api, BadParameter, Form, bad_reply, error_body

Format = Annotated[Literal["json", "text", "srt", "vtt", "verbose_json"], ANY_CASE]
Granularity = Annotated[Literal["segment", "word"], ANY_CASE]
_TIMESTAMPS: dict[str, bool | str] = {"segment": True, "word": "word"}


class TranscriptionForm(Form):
    file: StrictBytes = Field(description="the sound, uploaded as a file")
    language: StrictStr | None = Field(None, description="a language's code, such as en")
    response_format: Format = Field("json", description="json, text, srt, vtt or verbose_json")
    timestamp_granularities: list[Granularity] | Granularity = Field(
        [], description="segment, word or both", serialization_alias="timestamp_granularities[]"
    )
    stream: bool = Field(False, description="true or false")
    model: Any = None  # It cannot change the reply.

    neutral: ClassVar = {"temperature": ["0", "0.0"], "prompt": [""]}
    content_type: ClassVar = "multipart/form-data"

    @classmethod
    async def read(cls, request: Request, raw: bytes) -> Self:
        """From bytes that have passed the body limit, which `request.form()` would not heed."""

        async def body() -> AsyncGenerator[bytes, None]:
            for block in rules.blocks(raw):
                yield block
                await asyncio.sleep(0)  # The parser runs on the event loop.

        fix = "Send multipart/form-data, with the sound as `file`."
        if cls.content_type not in request.headers.get("content-type", "").lower():
            raise HttpError(400, "The body is not a form.", fix, kind="bad-form")
        try:
            form = await MultiPartParser(request.headers, body(), max_files=1).parse()
        except (MultiPartException, FormParserError) as error:
            raise HttpError(400, f"The form cannot be read: {error}", fix, kind="bad-form") from None
        sent: dict[str, Any] = {}
        for name, value in form.multi_items():
            content = value if isinstance(value, str) else await value.read()
            if name.endswith("[]"):
                sent.setdefault(name, []).append(content)
            else:
                sent[name] = content
        await form.close()
        return cls.model_validate({name.removesuffix("[]"): value for name, value in sent.items()})


class Cue(NamedTuple):
    text: str
    start: float
    end: float


async def transcribe(service: Service, request: Request, form: TranscriptionForm) -> Response:
    return await _answer(service, request, form, service.handler.transcription_inputs, {"task": "transcribe"})


async def translate(service: Service, request: Request, form: TranscriptionForm) -> Response:
    known = {"task": "translate", "language": "english"}  # Here `language` is the text's, and not the speech's.
    return await _answer(service, request, form, service.handler.translation_inputs, known)


async def _answer(
    service: Service, request: Request, form: TranscriptionForm, make_inputs: Callable[..., Any], known: dict[str, str]
) -> Response:
    """`known` is what `verbose_json` says whatever the reply."""
    granularities = _granularities(form)
    timestamps = [_TIMESTAMPS[each] for each in granularities] or [False]
    inputs = [make_inputs(form.file, form.language, each) for each in timestamps]
    body = {"inputs": inputs, "parameters": form.handler_fields(service.field_names())}
    if form.stream and granularities:
        problem = f"The format {form.response_format!r} cannot be streamed."
        raise BadParameter("stream", problem, "Leave stream out, or send response_format=json.")
    if form.stream:
        return event_response(_events(await service.stream(request, body)))
    replies = await service.answer(request, body)

    text = _text(replies)
    if form.response_format == "json":
        return json_response({"text": text})
    if form.response_format == "text":
        return PlainTextResponse(text + "\n")
    timed = {each: _cues(reply) for each, reply in zip(granularities, replies, strict=True)}
    if form.response_format == "srt":
        return PlainTextResponse(_srt(timed["segment"]))
    if form.response_format == "vtt":
        return PlainTextResponse(_vtt(timed["segment"]))
    return json_response(_verbose(text, replies[0], timed) | known)


async def _events(call: HttpCall) -> AsyncIterator[str]:
    """The deltas join to the whole text. A handler with no `stream` gives it as one."""
    sent = ""
    try:
        async for pieces in call.pieces():
            delta = "".join(piece.text for piece in pieces if isinstance(piece, Piece))
            if not sent:
                delta = delta.lstrip()
            sent += delta
            yield event({"type": "transcript.text.delta", "delta": delta}) if delta else KEEP_ALIVE
        text = _text(call.reply)
    except HttpError as error:
        yield event(error_body(error))
        return
    if text and not sent:
        yield event({"type": "transcript.text.delta", "delta": text})
    yield event({"type": "transcript.text.done", "text": text})


API = Api(
    path="/v1/audio/transcriptions",
    method="transcription_inputs",
    form=TranscriptionForm,
    answer=transcribe,
    summary="Transcribe a sound",
    reply_keys=("text",),
    other_replies=("text/plain", "text/event-stream"),
)
TRANSLATIONS = replace(
    API, path="/v1/audio/translations", method="translation_inputs", answer=translate, summary="Translate into English"
)


def _granularities(form: TranscriptionForm) -> list[str]:
    asked = form.timestamp_granularities
    if asked and form.response_format != "verbose_json":
        problem = f"timestamp_granularities has no place in the format {form.response_format!r}."
        raise BadParameter("timestamp_granularities", problem, "Send response_format=verbose_json.")
    if form.response_format in ("json", "text"):
        return []
    if isinstance(asked, str):
        return [asked]
    return sorted(set(asked or ["segment"]))


def _text(replies: Any) -> str:
    match replies:
        case [{"text": str(text)}, *_]:
            _require_no_warning(replies)
            return text.strip()
    raise bad_reply("a transcript", "text")


def _require_no_warning(replies: list[dict[str, Any]]) -> None:
    """None of the formats has a place to say that part of the sound went unheard."""
    for reply in replies:
        if reply.get("warnings"):
            problem = f"Refused, since a transcription cannot carry the warning: {reply['warnings'][0]}"
            raise HttpError(400, problem, "Change the request so that it draws none.", kind="unsent-warning")


def _cues(reply: dict[str, Any]) -> list[Cue]:
    try:
        return [Cue(chunk["text"], *chunk["timestamp"]) for chunk in reply["chunks"]]
    except (KeyError, TypeError):
        raise bad_reply("a transcript", "chunks of {text, timestamp: [start, end]}") from None


def _verbose(text: str, reply: dict[str, Any], timed: dict[str, list[Cue]]) -> dict[str, Any]:
    verbose = {"text": text, "duration": reply.get("duration"), "language": reply.get("language")}
    if "segment" in timed:
        verbose["segments"] = [{"id": index, **cue._asdict()} for index, cue in enumerate(timed["segment"])]
    if "word" in timed:
        verbose["words"] = [{"word": cue.text.strip(), "start": cue.start, "end": cue.end} for cue in timed["word"]]
    return verbose


def _srt(cues: list[Cue]) -> str:
    blocks = []
    for number, cue in enumerate(_spoken(cues), start=1):
        text = cue.text.replace("-->", "->")  # The format has no escapes, and players take that for a time line.
        blocks.append(f"{number}\n{_span(cue, ',')}\n{text}\n\n")
    return "".join(blocks)


def _vtt(cues: list[Cue]) -> str:
    blocks = [f"{_span(cue, '.')}\n{html.escape(cue.text, quote=False)}\n\n" for cue in _spoken(cues)]
    return "WEBVTT\n\n" + "".join(blocks)


def _spoken(cues: list[Cue]) -> list[Cue]:
    """Each on one line, since a blank line ends a cue."""
    return [cue._replace(text=" ".join(cue.text.split())) for cue in cues if cue.text.strip()]


def _span(cue: Cue, point: str) -> str:
    return f"{_clock(cue.start, point)} --> {_clock(cue.end, point)}"


def _clock(time: float, point: str) -> str:
    seconds, milliseconds = divmod(round(time * 1000), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{point}{milliseconds:03}"

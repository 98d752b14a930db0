"""/v1/audio/transcriptions."""

from collections.abc import AsyncGenerator
from typing import Any, Literal

from python_multipart.exceptions import FormParserError
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from ..replies import HttpError, json_response
from . import subtitles
from .errors import BadParameter, bad_reply
from .offer import service_offering
from .parameters import Parameters, declared_fields

PATH = "/v1/audio/transcriptions"
METHOD = "transcription_inputs"

Format = Literal["json", "text", "srt", "vtt", "verbose_json"]
NEUTRAL: dict[str, list[Any]] = {"temperature": ["0", "0.0"], "prompt": [""], "stream": ["false"]}
_TIMESTAMPS: dict[str, bool | str] = {"segment": True, "word": "word"}


async def transcribe(request: Request) -> Response:
    service = service_offering(request, METHOD)
    parameters = await _read_form(request, await service.read(request))
    audio = parameters.require("file")
    if not isinstance(audio, bytes):
        raise BadParameter("file", "file is text.", "Upload the sound as a file.")
    language = parameters.take("language", str)
    form = parameters.take("response_format", Format) or "json"
    granularities = _granularities(parameters, form)
    declared = declared_fields(service.handler)
    parameters.ignore(["model"])
    parameters.allow_only(NEUTRAL, declared)
    fields = parameters.fields(declared)

    timestamps = [_TIMESTAMPS[each] for each in granularities] or [False]
    inputs = [service.handler.transcription_inputs(audio, language, each) for each in timestamps]
    replies = await service.answer(request, {"inputs": inputs, "parameters": fields})

    text = _text(replies)
    _require_no_warning(replies)
    if not granularities:
        return PlainTextResponse(text + "\n") if form == "text" else json_response({"text": text})
    timed = {each: _cues(reply) for each, reply in zip(granularities, replies, strict=True)}
    if form == "srt":
        return PlainTextResponse(subtitles.srt(timed["segment"]))
    if form == "vtt":
        return PlainTextResponse(subtitles.vtt(timed["segment"]))
    return json_response(_verbose(text, replies[0], timed))


async def _read_form(request: Request, raw: bytes) -> Parameters:
    """From bytes that have passed the body limit, which `request.form()` would not heed."""

    async def body() -> AsyncGenerator[bytes, None]:
        yield raw

    fix = "Send multipart/form-data, with the sound as `file`."
    if "multipart/form-data" not in request.headers.get("content-type", "").lower():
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
    return Parameters({name.removesuffix("[]"): value for name, value in sent.items()})


def _granularities(parameters: Parameters, form: str) -> list[str]:
    name = "timestamp_granularities"
    asked = parameters.take(name, Literal["segment", "word"] | list[Literal["segment", "word"]])
    if asked and form != "verbose_json":
        raise BadParameter(name, f"{name} has no place in the format {form!r}.", "Send response_format=verbose_json.")
    if form in ("json", "text"):
        return []
    if isinstance(asked, str):
        return [asked]
    return sorted(set(asked or ["segment"]))


def _text(replies: Any) -> str:
    match replies:
        case [{"text": str(text)}, *_]:
            return text.strip()
    raise bad_reply(PATH, "text")


def _require_no_warning(replies: list[dict[str, Any]]) -> None:
    """None of the formats has a place to say that part of the sound went unheard."""
    for reply in replies:
        if reply.get("warnings"):
            problem = f"Refused, since a transcription cannot carry the warning: {reply['warnings'][0]}"
            raise HttpError(400, problem, "Change the request so that it draws none.", kind="unsent-warning")


def _cues(reply: dict[str, Any]) -> list[subtitles.Cue]:
    try:
        return [subtitles.Cue(chunk["text"], *chunk["timestamp"]) for chunk in reply["chunks"]]
    except (KeyError, TypeError):
        raise bad_reply(PATH, "chunks of {text, timestamp: [start, end]}") from None


def _verbose(text: str, reply: dict[str, Any], timed: dict[str, list[subtitles.Cue]]) -> dict[str, Any]:
    verbose = {"task": "transcribe", "text": text, "duration": reply.get("duration"), "language": reply.get("language")}
    if "segment" in timed:
        verbose["segments"] = [{"id": index, **cue._asdict()} for index, cue in enumerate(timed["segment"])]
    if "word" in timed:
        verbose["words"] = [{"word": cue.text.strip(), "start": cue.start, "end": cue.end} for cue in timed["word"]]
    return verbose

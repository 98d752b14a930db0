"""A call's settings: from OpenAI's nested `session` object to the handler's flat dataclass."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal, Self

from ... import live
from ...fields import Spec, misspelt, show
from ...hosting.parser import Parser
from ..openai.forms import BadParameter, unsupported
from .wire import Event, new_id

FORMAT = {"type": "audio/pcm", "rate": live.RATE}
GROUPS = ("audio", "input", "output", "transcription", "turn_detection")  # Their keys become fields like any other.
MODALITIES = Spec(type=list[Literal["text", "audio"]])
TURN_DETECTORS = ("server_vad", "semantic_vad")  # Either asks that the model find the turns, in whatever way it has.

IGNORED = ("id", "object", "expires_at", "model", "tracing", "delay")  # They cannot change the result.
IGNORED_IN_TRANSCRIPTION = ("create_response", "interrupt_response")
NEUTRAL: dict[str, list[Any]] = {  # OpenAI's defaults, which clients send unasked.
    "create_response": [True],
    "detect_turns": [True],
    "eagerness": ["auto"],
    "interrupt_response": [True],
    "parallel_tool_calls": [True],
    "prefix_padding_ms": [300],
    "silence_duration_ms": [500],
    "speed": [1],
    "threshold": [0.5],
    "tool_choice": ["auto"],
    "truncation": ["auto", "disabled"],
}
EMPTY: tuple[Any, ...] = (None, "", [], {})


@dataclass(frozen=True)
class Session:
    """An update makes a new one, since the handler may yet refuse it."""

    parser: Parser
    document: Event  # As the client has set it.

    @classmethod
    def first(cls, parser: Parser, model: str) -> Self:
        audio: Event = {"input": {"format": FORMAT, "turn_detection": {"type": "server_vad"}}}
        document = {"id": new_id("sess"), "type": "transcription", "audio": audio}
        if not issubclass(parser.cls, live.Transcription):
            audio["output"] = {"format": FORMAT}
            document |= {"type": "realtime", "model": model, "output_modalities": ["audio"]}
        return cls(parser, document)

    @property
    def only_transcribes(self) -> bool:
        return issubclass(self.parser.cls, live.Transcription)

    @property
    def speaks(self) -> bool:
        return "audio" in (self.document.get("output_modalities") or ["audio"])

    @property
    def in_effect(self) -> Event:
        """What the client is shown, from which it can tell that the handler ignores a setting."""
        return _without(self.document, self.parser.cls.ignored)

    def unheeded(self) -> set[str]:
        """The settings that the client has changed and the handler ignores."""
        sent = _flattened(self.document)
        return {name for name in self.parser.cls.ignored if sent.get(name) not in (None, *NEUTRAL.get(name, []))}

    def updated(self, changes: Event) -> Self:
        kind = self.document["type"]
        if changes.get("type", kind) != kind:
            problem = f"type is {show(changes['type'])}, but this handler's calls are of the type {kind!r}."
            raise BadParameter("type", problem, "Send that type.")
        return dataclasses.replace(self, document=_merged(self.document, changes))

    def fields(self) -> dict[str, Any]:
        """Those that the handler declares. Any other is refused, unless it cannot change the result."""
        sent = _flattened(self.document)
        fields = {name: value for name, value in sent.items() if name in self.parser.known}
        ignored = (*IGNORED, "output_modalities", *self.parser.cls.ignored)
        if self.only_transcribes:
            ignored += IGNORED_IN_TRANSCRIPTION
        for name, value in sent.items():
            if name not in (*fields, *ignored) and value not in NEUTRAL.get(name, []):
                raise self._unsupported(name, value)
        return fields

    def settings(self) -> live.Conversation | live.Transcription:
        (settings,), _ = self.parser.parse({"inputs": self.fields()})
        assert isinstance(settings, live.Conversation | live.Transcription)
        return settings

    def _unsupported(self, name: str, value: Any) -> BadParameter:
        if name == "detect_turns":
            return unsupported("turn_detection", "turn_detection is null, which")
        fix = "Leave it out."
        nearest = misspelt(name, self.parser.known)
        if name in NEUTRAL:
            fix = f"Leave it out, or send {NEUTRAL[name][0]!r}."
        elif nearest:
            fix = f"The nearest is {nearest!r}."
        return unsupported(name[:80], f"{name[:80]} is {show(value)}, which", fix)


def _merged(document: Event, changes: Event, depth: int = 0) -> Event:
    """A key that is left out keeps its value. A null takes it away, but for the one that turns detection off."""
    merged = dict(document)
    for name, value in changes.items():
        if name in GROUPS and value is not None:
            if not isinstance(value, dict) or depth > 2:
                raise BadParameter(name, f"{name} is {show(value)}.", "Send an object of settings.")
            merged[name] = _merged(document.get(name) or {}, value, depth + 1)
        elif name == "turn_detection" or value not in EMPTY:
            merged[name] = value
        else:
            merged.pop(name, None)
    return merged


def _without(group: Event, names: tuple[str, ...]) -> Event:
    kept = {name: value for name, value in group.items() if name not in names}
    return kept | {name: _without(kept[name], names) for name in GROUPS if kept.get(name)}


def _flattened(group: Event) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in group.items():
        if name == "turn_detection":
            flat["detect_turns"] = value is not None
            if value and value.get("type", "server_vad") not in TURN_DETECTORS:
                raise unsupported(name, f"turn_detection.type is {show(value['type'])}, which", "Send 'server_vad'.")
        if name in GROUPS:
            flat |= _flattened(value or {})
        elif name == "format":
            _require_format(value)
        elif name == "output_modalities":
            flat[name] = MODALITIES.parse(value, name)
        elif name == "noise_reduction" and isinstance(value, dict):
            flat[name] = value.get("type")
        elif name != "type" and (name, value) != ("max_output_tokens", "inf"):
            flat[name] = value
    return flat


def _require_format(sent: Any) -> None:
    if not isinstance(sent, dict) or any(value not in (None, FORMAT.get(key)) for key, value in sent.items()):
        raise unsupported("format", f"format is {show(sent)}, which", f"Send {FORMAT}, and mono 16-bit samples.")

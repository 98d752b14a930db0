"""Timed text as SubRip or WebVTT."""

import html
from typing import NamedTuple


class Cue(NamedTuple):
    text: str
    start: float
    end: float


def srt(cues: list[Cue]) -> str:
    blocks = []
    for number, cue in enumerate(_spoken(cues), start=1):
        text = cue.text.replace("-->", "->")  # The format has no escapes, and players take that for a time line.
        blocks.append(f"{number}\n{_span(cue, ',')}\n{text}\n\n")
    return "".join(blocks)


def vtt(cues: list[Cue]) -> str:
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

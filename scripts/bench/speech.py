"""The speech starter on whisper-base: files beside the plain pipeline and faster-whisper, and a live call's delay."""

import argparse
import base64
import difflib
import re
import shutil
import statistics
import subprocess
import tempfile
import threading
import time
import wave
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import openai

from handlerkit import output
from handlerkit.common import live, pcm
from handlerkit.common.audio import decode_audio
from handlerkit.common.machine import cpu_threads
from handlerkit.common.source import Source
from handlerkit.workspace.packaged import TEMPLATES

from .measure import against, interleave, milliseconds, scaled, table
from .samples import PASSAGES
from .servers import served

MODEL, PLAIN = "openai/whisper-base", "The plain pipeline"
PEER = Path(__file__).with_name("faster_whisper_peer.py")
SENTENCES = re.split(r"(?<=\.) ", " ".join(PASSAGES))
PAUSE, PIECE = 1.0, 0.1  # In seconds: after each sentence, and in each message of a call.

Hear = Callable[[Path], str]


def run(args: argparse.Namespace) -> None:
    if not shutil.which("espeak-ng"):
        output.result("Skipped: it needs espeak-ng, which reads the text aloud.")
        return
    model = Source.on_hub(MODEL, role="The model", fix="its name").folder(weights=True)
    sentences = SENTENCES[: scaled(len(SENTENCES), args.size)]
    with ExitStack() as stack:
        server = stack.enter_context(served(TEMPLATES / "speech", {"BASE_MODEL": str(model)}))
        url = str(server.http.base_url).rstrip("/")
        client = openai.OpenAI(base_url=f"{url}/v1", websocket_base_url=f"ws{url[4:]}/v1", api_key="unused")
        sides: dict[str, Hear] = {PLAIN: _pipeline(model)}
        sides["The speech starter"] = lambda file: client.audio.transcriptions.create(model="default", file=file).text
        if args.faster_whisper:
            for precision in ("float32", "int8"):
                peer = _peer(args.faster_whisper, model, precision)
                sides[f"faster-whisper, {precision}"] = stack.enter_context(peer)
        _time_files(sides, sentences, args.rounds)
        _time_call(client, sentences)


def _time_files(sides: dict[str, Hear], sentences: list[str], rounds: int) -> None:
    for spoken in (sentences[:1], sentences):
        sound = _read_aloud(spoken)
        with tempfile.NamedTemporaryFile(suffix=".wav") as file:
            with wave.open(file.name, "wb") as writer:
                writer.setparams((1, 2, live.RATE, 0, "NONE", ""))
                writer.writeframes(sound.pcm)
            timings = interleave(sides, [Path(file.name)] * rounds)
        plain = sound.seconds / timings[PLAIN].median
        rows = [
            (name, against(sound.seconds / each.median, plain), _likeness(each.replies[0], spoken))
            for name, each in timings.items()
        ]
        table((f"A file of {sound.seconds:.0f} s", "Seconds heard a second", "Words right"), rows)


def _time_call(client: openai.OpenAI, sentences: list[str]) -> None:
    """The delay counts from when the sound that completed the pause was sent, so it includes any backlog."""
    pauses, delays, texts = {}, [], []
    with client.realtime.connect(extra_query={"intent": "transcription"}) as call:
        sound, started = _read_aloud(sentences), time.perf_counter()
        threading.Thread(target=_speak, args=(call.input_audio_buffer, sound, started)).start()
        while (event := call.recv()).type != "input_audio_buffer.cleared":
            if event.type == "input_audio_buffer.speech_stopped":
                pauses[event.item_id] = started + event.audio_end_ms / 1000
            elif event.type == "conversation.item.input_audio_transcription.completed":
                delays.append(time.perf_counter() - pauses[event.item_id])
                texts.append(event.transcript)
    header = ("Sentences", "Utterances", "From the pause to its text, median", "Longest", "Words right")
    figures = (milliseconds(statistics.median(delays)), milliseconds(max(delays)))
    table(header, [(len(sentences), len(texts), *figures, _likeness(" ".join(texts), sentences))])


def _speak(buffer: Any, sound: live.Sound, started: float) -> None:
    """Like a microphone, it sends each piece when that has ended."""
    size = round(PIECE * live.BYTES_A_SECOND)
    for number, at in enumerate(range(0, len(sound.pcm), size), start=1):
        time.sleep(max(0, started + number * PIECE - time.perf_counter()))
        buffer.append(audio=base64.b64encode(sound.pcm[at : at + size]).decode())
    buffer.clear()


def _read_aloud(sentences: list[str]) -> live.Sound:
    parts = []
    for sentence in sentences:
        file = subprocess.check_output(["espeak-ng", "-v", "en-us", "--stdout", sentence])
        parts += [decode_audio(file, live.RATE, max_seconds=60), np.zeros(round(PAUSE * live.RATE), np.float32)]
    return pcm.Encoder(live.RATE).encode(np.concatenate(parts))


def _likeness(text: str, sentences: list[str]) -> str:
    found, expected = (re.findall(r"\w+", each.lower()) for each in (text, " ".join(sentences)))
    matches = difflib.SequenceMatcher(a=found, b=expected, autojunk=False).get_matching_blocks()
    return f"{sum(match.size for match in matches)} of {len(expected)}"


def _pipeline(model: Path) -> Hear:
    import transformers

    pipeline = transformers.pipeline("automatic-speech-recognition", str(model))

    def hear(file: Path) -> str:
        samples = decode_audio(file.read_bytes(), 16_000, max_seconds=600)
        is_long = len(samples) > 30 * 16_000  # It takes those only with timestamps.
        return str(pipeline(samples, return_timestamps=is_long, generate_kwargs={"num_beams": 1})["text"])

    return hear


@contextmanager
def _peer(python: str, model: Path, precision: str) -> Iterator[Hear]:
    command = [python, "-P", str(PEER), str(model), precision, str(cpu_threads())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def hear(file: Path) -> str:
            assert process.stdin and process.stdout
            print(file, file=process.stdin, flush=True)
            line: str = process.stdout.readline()
            assert line, "faster-whisper stopped."
            return line

        yield hear

"""Tries nemotron_voicechat on the real checkpoint, with the `tool_call.wav` that lies beside its weights.

It passes if the model calls generate_random_number with min 1 and max 50, and speaks once it has the result.
"""

import argparse
import base64
import io
import json
import os
import sys
import time
import wave
from pathlib import Path
from typing import Any

import soundfile

from handlerkit import output
from handlerkit.common import env
from handlerkit.common.source import Source
from handlerkit.errors import Failure
from handlerkit.local import LocalEndpoint
from handlerkit.workspace import Handler, find_handler

EXPECTED = ("generate_random_number", {"min": 1, "max": 50})
RESULT = {"result": 37}
MAX_ROUNDS = 8
SHOWN = ("input_transcript", "generated_text", "tool_calls", "finish_reason", "usage", "warnings")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--audio", type=Path, help="another recording (default: the checkpoint's tool_call.wav)")
    parser.add_argument("--out", type=Path, default=Path("voicechat-reply.wav"), help="where the speech is written")
    parser.add_argument("--demo", action="store_true", help="load the stand-in, which calls no tool and so fails")
    args = parser.parse_args()
    try:
        handler = find_handler("nemotron_voicechat", Path(__file__).parent)
        audio = callers_channel(args.audio or sample_recording(handler))
        tools = json.loads((handler.folder / "examples/2-tool.json").read_text())["inputs"]["tools"]
        with LocalEndpoint(handler, demo=args.demo, variables={"REQUEST_TIME_LIMIT": "3600"}) as endpoint:
            replies = converse(endpoint, {"audio_base64": audio, "tools": tools, "response_format": "pcm"})
        write_speech(args.out, replies)
    except (Failure, ValueError, OSError, soundfile.SoundFileError) as error:
        output.note(f"error: {error}")
        return 1
    expectation = f"expected {EXPECTED}, then an answer. Listen to {args.out}."
    if not called_and_answered(replies):
        output.note(f"Failed: {expectation}")
        return 1
    output.note(f"Passed: {expectation}")
    return 0


def sample_recording(handler: Handler) -> Path:
    assert handler.manifest.model and handler.manifest.model.base
    location = env.read("BASE_MODEL") or handler.manifest.model.base
    checkpoint = Source.parse(location, handler.folder, os.environ, role="The checkpoint", fix="BASE_MODEL")
    return checkpoint.file("tool_call.wav")


def callers_channel(path: Path) -> str:
    """A sample recording may have the agent on a second channel, which the handler would mix into the first."""
    with path.open("rb") as file:
        samples, rate = soundfile.read(file, always_2d=True)
    mono = io.BytesIO()
    soundfile.write(mono, samples[:, 0], rate, format="WAV")
    return base64.b64encode(mono.getvalue()).decode()


def converse(endpoint: Any, inputs: dict[str, Any]) -> list[dict[str, Any]]:
    replies = []
    for _ in range(MAX_ROUNDS):
        started = time.monotonic()
        reply = endpoint({"inputs": inputs})
        replies.append(reply)
        shown = {key: reply[key] for key in SHOWN}
        output.json_result(shown | {"seconds": round(time.monotonic() - started, 1)}, one_line=True)
        if not reply["continuation"]:
            break
        results = [{"call_id": call["id"], "output": RESULT} for call in reply["tool_calls"]]
        inputs = inputs | {"continuation": reply["continuation"], "tool_results": results}
    return replies


def called_and_answered(replies: list[dict[str, Any]]) -> bool:
    for index, reply in enumerate(replies):
        calls = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in reply["tool_calls"]]
        if EXPECTED in calls:
            return any(later["generated_text"].strip() for later in replies[index + 1 :])
    return False


def write_speech(path: Path, replies: list[dict[str, Any]]) -> None:
    with path.open("wb") as target, wave.open(target, "wb") as file:
        file.setparams((1, 2, replies[0]["sample_rate_hz"], 0, "NONE", ""))
        file.writeframes(b"".join(base64.b64decode(reply["audio_base64"]) for reply in replies))


if __name__ == "__main__":
    sys.exit(main())

"""One resident Audio Flamingo 3, on which each job runs with the think adapter or without it."""

import math
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from common.allowance import Allowance
from common.audio import decode_audio
from common.chat import Chat, Messages, Turn
from common.errors import Fault, Refusal
from common.generation.messages import Message, Sound, read_messages
from common.manifest import Manifest
from common.media_messages import decoded, join_last_user_message, media_in, require_short_text
from common.piece import Piece
from common.request import GenerationRequest
from flamingo_checkpoint import THINK, plan_checkpoint
from interface import DEFAULT_PROMPT, Request, Settings

SINGLE = "single"
SINGLE_TRAINED_SECONDS = 150
SOUNDS_AT_ONCE = 4  # In `prepare`. The spectrogram of ten minutes takes some hundreds of megabytes to make.
MIN_SAMPLES = 321  # Fewer make no audio token, and the model would answer without having heard anything.
REASONING = "Please think and reason about the input audio before you respond."


@dataclass
class Task:
    mode: str
    turn: Turn


class AudioFlamingo:
    def __init__(self, manifest: Manifest, repo: Path, settings: Settings) -> None:
        if manifest.model is None:
            raise Fault("endpoint.toml has no [model] table.", "Add one that names the base.")
        self.settings = settings
        self.chat = Chat(*plan_checkpoint(manifest.model, repo, settings), settings)
        self.offered = {THINK: settings.af3_nv_load_think, SINGLE: settings.af3_nv_load_single}
        if self.offered[THINK] and THINK not in self.chat.stack.attached:
            raise Fault(
                f"Think mode needs an adapter named {THINK!r} with merge = false in endpoint.toml.",
                "Add it, or set AF3_NV_LOAD_THINK=false.",
            )
        processor = self.chat.processor
        processor.feature_extractor = ShortFeatures.from_dict(processor.feature_extractor.to_dict())
        self.rate = processor.feature_extractor.sampling_rate
        # Beyond its own limit, the processor would cut the sound and only log that.
        self.max_seconds = min(settings.max_audio_seconds, processor.max_audio_len)
        self._sounds = Allowance(SOUNDS_AT_ONCE)
        self._warm_up()

    def prepare(self, request: Request) -> Task:
        mode = self._mode(request)
        messages = read_conversation(request, self.settings)
        questions = [message for message in messages if message.role == "user"]
        if mode == THINK and request.reason and questions:
            ask_for_reasoning(questions[-1])

        def decode(warnings: list[str]) -> Messages:
            return decoded(messages, lambda sound: self._audio_part(request, sound, mode, warnings))

        count = len(media_in(messages, Sound))
        with self._sounds.take(count, lambda: request.require_time("Waiting for other requests' sound")):
            return self._task(mode, self.chat.prepare(request, decode))

    def answer(self, task: Task) -> dict[str, Any]:
        return self.chat.answer(task.turn) | {"mode": task.mode}

    def stream(self, task: Task) -> Generator[Piece, None, dict[str, Any]]:
        reply = yield from self.chat.stream(task.turn)
        return reply | {"mode": task.mode}

    def _task(self, mode: str, turn: Turn) -> Task:
        """The job names its adapters, since only the scheduler's thread may switch them."""
        attached = self.chat.stack.attached
        if attached:
            turn.job.adapters = tuple(name for name in attached if name != THINK or mode == THINK)
        return Task(mode, turn)

    def _warm_up(self) -> None:
        """A mode that loads but cannot answer should stop start-up, not its first request."""
        silence = np.zeros(self.rate // 10, np.float32)
        content = [{"type": "audio", "audio": silence}, {"type": "text", "text": DEFAULT_PROMPT}]
        messages = [{"role": "user", "content": content}]
        for mode, offered in self.offered.items():
            if offered:
                turn = self.chat.prepare(GenerationRequest(max_new_tokens=2), lambda _: messages)
                self.answer(self._task(mode, turn))

    def _mode(self, request: Request) -> str:
        wanted = {None: self.settings.af3_nv_default_mode, True: THINK, False: SINGLE}[request.think_mode]
        if self.offered[wanted]:
            return wanted
        other = SINGLE if wanted == THINK else THINK
        if request.think_mode is not None:
            request.warnings.append(f"Answered in {other} mode, since {wanted} is off (AF3_NV_LOAD_{wanted.upper()}).")
        return other

    def _audio_part(self, request: Request, sound: Sound, mode: str, warnings: list[str]) -> dict[str, Any]:
        samples = decode_audio(
            sound.value,
            self.rate,
            label=sound.label,
            max_seconds=self.max_seconds,
            max_bytes=self.settings.max_media_bytes,
            truncate=request.truncate,
            too_long="Send a shorter sound, or truncate: true to keep its start.",
            warnings=warnings,
            check_time=lambda: request.require_time(f"Decoding {sound.label}", "Send less sound."),
        )
        seconds = len(samples) / self.rate
        if len(samples) < MIN_SAMPLES:
            raise Refusal(
                f"{sound.label} lasts {seconds * 1000:.1f} ms, too short for the model to hear.",
                "Send more than 20 ms.",
            )
        if mode == SINGLE and seconds > SINGLE_TRAINED_SECONDS + 1:
            warnings.append(
                f"Single mode was trained on up to {SINGLE_TRAINED_SECONDS} s, and this sound lasts {seconds:.0f} s. "
                "For long sound, send think_mode: true with reason: false."
            )
        return {"type": "audio", "audio": samples}


class ShortFeatures(transformers.WhisperFeatureExtractor):
    """Whisper's spectrogram of the processor's windows of one sound, without transforming the padding to 30 s.

    Every frame of padding is the same, so one is made and repeated.
    """

    def __call__(self, windows: Any, **options: Any) -> Any:
        longest = max(len(window) for window in windows)
        frames = math.ceil((longest + self.n_fft) / self.hop_length)  # The last of them hears only padding.
        missing = self.nb_max_frames - frames
        if missing <= 0 or self.dither:
            return super().__call__(windows, **options)
        short = super().__call__(windows, **options | {"max_length": frames * self.hop_length})
        short["input_features"] = torch.nn.functional.pad(short["input_features"], (0, missing), mode="replicate")
        short["attention_mask"] = torch.nn.functional.pad(short["attention_mask"], (0, missing))
        return short


def read_conversation(request: Request, settings: Settings) -> list[Message]:
    """Every form of request as one list of messages, checked before the sound is decoded."""
    messages = read_messages(request.messages or [], settings.max_message_parts, request.warnings)
    beside = []
    if request.audio_base64 is not None:
        beside.append(Sound(request.audio_base64, "audio_base64"))
    if not messages and not beside:
        fix = 'Send {"inputs": {"audio_base64": BASE64, "prompt": ...}}, or messages.'
        raise Refusal("audio_base64 is missing.", fix, kind="missing")
    join_last_user_message(messages, beside, request.prompt.strip(), DEFAULT_PROMPT)

    sounds = media_in(messages, Sound)
    if len(sounds) > 1:  # The processor pairs each prompt with exactly one.
        raise Refusal(
            f"{sounds[1].label} is a second sound, after {sounds[0].label}, but the model takes one in a conversation.",
            "Start a new conversation for it, or join the two into one file.",
            kind="too-many-sounds",
        )
    if request.messages:
        require_short_text(messages, settings.max_text_chars)
    return messages


def ask_for_reasoning(message: Message) -> None:
    """Once, on a line of its own."""
    text = "".join(part for part in message.parts if isinstance(part, str))
    if not text:
        message.parts.append(REASONING)
    elif REASONING not in text:
        message.parts.append(f"\n{REASONING}")

"""One resident Audio Flamingo 3, which takes the think adapter on and off for each item."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from common.audio import decode_audio
from common.chat import Chat, Messages, Turn
from common.errors import Fault, Refusal
from common.manifest import Manifest
from common.request import GenerationRequest
from flamingo_checkpoint import THINK, plan_checkpoint
from interface import DEFAULT_PROMPT, Request, Settings

SINGLE = "single"
REASONING = "Please think and reason about the input audio before you respond."
SINGLE_TRAINED_SECONDS = 150
MIN_SAMPLES = 321  # Fewer make no audio token, and the model would answer without having heard anything.


@dataclass
class Task:
    mode: str
    turn: Turn


class AudioFlamingo:
    def __init__(self, manifest: Manifest, repo: Path, settings: Settings) -> None:
        if manifest.model is None:
            raise Fault("endpoint.toml has no [model] table.", "Add one that names the base.")
        self.settings = settings
        self.chat = Chat(*plan_checkpoint(manifest.model, repo, settings))
        self.offered = {THINK: settings.af3_nv_load_think, SINGLE: settings.af3_nv_load_single}
        if self.offered[THINK] and THINK not in self.chat.stack.attached:
            raise Fault(
                f"Think mode needs an adapter named {THINK!r} with merge = false in endpoint.toml.",
                "Add it, or set AF3_NV_LOAD_THINK=false.",
            )
        self.rate = self.chat.processor.feature_extractor.sampling_rate
        # Beyond its own limit, the processor would cut the sound and only log that.
        self.max_seconds = min(settings.max_audio_seconds, self.chat.processor.max_audio_len)
        self._warm_up()

    def prepare(self, request: Request) -> Task:
        mode = self._mode(request)
        return Task(mode, self.chat.prepare(request, lambda warnings: self._messages(request, mode, warnings)))

    def answer(self, task: Task) -> dict[str, Any]:
        stack = self.chat.stack
        adapters = list(stack.attached)
        if task.mode != THINK and THINK in adapters:
            adapters.remove(THINK)
        with stack.using(*adapters):
            return self.chat.answer(task.turn) | {"mode": task.mode}

    def _warm_up(self) -> None:
        """A mode that loads but cannot answer should stop start-up, not its first request."""
        messages = _one_message(DEFAULT_PROMPT, np.zeros(self.rate // 10, np.float32))
        for mode, offered in self.offered.items():
            if offered:
                self.answer(Task(mode, self.chat.prepare(GenerationRequest(max_new_tokens=2), lambda _: messages)))

    def _mode(self, request: Request) -> str:
        think = request.think_mode
        if think is None:
            think = self.settings.af3_nv_default_mode == THINK
        wanted, other = SINGLE, THINK
        if think:
            wanted, other = THINK, SINGLE
        if self.offered[wanted]:
            return wanted
        if request.think_mode is not None:
            request.warnings.append(f"Answered in {other} mode, since {wanted} is off (AF3_NV_LOAD_{wanted.upper()}).")
        return other

    def _messages(self, request: Request, mode: str, warnings: list[str]) -> Messages:
        samples = decode_audio(
            request.audio_base64,
            self.rate,
            label="audio_base64",
            max_seconds=self.max_seconds,
            max_bytes=self.settings.max_media_bytes,
            truncate=request.truncate,
            too_long="Send a shorter sound, or truncate: true to keep its start.",
            warnings=warnings,
            check_time=lambda: request.require_time("Decoding audio_base64", "Send less sound."),
        )
        seconds = len(samples) / self.rate
        if len(samples) < MIN_SAMPLES:
            raise Refusal(
                f"audio_base64 lasts {seconds * 1000:.1f} ms, too short for the model to hear.", "Send more than 20 ms."
            )
        if mode == SINGLE and seconds > SINGLE_TRAINED_SECONDS + 1:
            warnings.append(
                f"Single mode was trained on up to {SINGLE_TRAINED_SECONDS} s, and this sound lasts {seconds:.0f} s. "
                "For long sound, send think_mode: true with reason: false."
            )
        prompt = request.prompt
        if mode == THINK and request.reason and REASONING not in prompt:
            prompt += f"\n{REASONING}"
        return _one_message(prompt, samples)


def _one_message(prompt: str, samples: Any) -> Messages:
    return [{"role": "user", "content": [{"type": "text", "text": prompt}, {"type": "audio", "audio": samples}]}]

"""Voice activity detection: where in a sound someone speaks. It runs Silero VAD on ONNX Runtime, without torch."""

import importlib.metadata
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnxruntime
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from .audio import Samples
from .errors import Fault
from .media import no_deadline

__all__ = ["Span", "VoiceDetector"]

MODEL = "silero_vad/data/silero_vad_16k_sequence.onnx"
RATE = 16_000
FRAME = 512  # Samples that get one probability.
CONTEXT = 64  # Samples of the frame before, which the model reads too.
BLOCK = 512  # Frames in one run of the model.
STATE = (1, 1, 128)

# The model misses quiet speech, and speech in loud noise. So each frame is scaled by the peak of the second around it.
LEVEL = 0.15
LEVEL_FRAMES = 31
LEAST_PEAK = 1e-4

# Below Silero's own thresholds, since a word that is missed is lost. A click gives fewer likely frames than a word.
POSSIBLE = 0.15
LIKELY = 0.35
LEAST_LIKELY_FRAMES = 3


class Span(NamedTuple):
    """Times are in seconds."""

    start: float
    end: float
    chance: float = 1.0  # The highest probability of speech in it.

    @property
    def seconds(self) -> float:
        return self.end - self.start

    def of(self, samples: Samples, rate: int) -> Samples:
        return samples[round(self.start * rate) : round(self.end * rate)]


class VoiceDetector:
    """Several threads may use it at once."""

    def __init__(self) -> None:
        try:
            # Importing the package would import torch, and set it to one thread for the whole process.
            path = importlib.metadata.distribution("silero-vad").locate_file(MODEL)
        except importlib.metadata.PackageNotFoundError:
            fix = 'Add "silero-vad==6.3" to runtime.packages in endpoint.toml, and run `handlerkit lock`.'
            raise Fault("The voice detector's model is not installed.", fix) from None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])

    def find_speech(self, samples: Samples, rate: int, check_time: Callable[[], None] = no_deadline) -> list[Span]:
        """The stretches of speech, in order. `check_time` is called as it works, and stops it by raising."""
        if not samples.size:
            return []
        duration = len(samples) / rate
        if rate != RATE:
            samples = soxr.resample(samples, rate, RATE)
        chances = self._chances(_levelled_frames(samples), check_time)
        edges = np.flatnonzero(np.diff(chances > POSSIBLE, prepend=False, append=False))
        spans = []
        for first, after in edges.reshape(-1, 2).tolist():
            if np.count_nonzero(chances[first:after] > LIKELY) >= LEAST_LIKELY_FRAMES:
                start = max(first - 1, 0)  # The model takes a frame to notice.
                end = min(after * FRAME / RATE, duration)
                spans.append(Span(start * FRAME / RATE, end, float(chances[first:after].max())))
        return spans

    def _chances(self, frames: Samples, check_time: Callable[[], None]) -> Samples:
        """The probability of speech in each frame."""
        contexts = np.pad(frames[:-1, -CONTEXT:], ((1, 0), (0, 0)))
        hidden = cell = np.zeros(STATE, np.float32)
        blocks = []
        for at in range(0, len(frames), BLOCK):
            check_time()
            block = np.hstack([contexts[at : at + BLOCK], frames[at : at + BLOCK]])
            inputs = {"input": block, "h": hidden, "c": cell}
            chances, hidden, cell = self._session.run(["speech_probs", "hn", "cn"], inputs)
            blocks.append(chances.ravel())
        return np.concatenate(blocks)


def _levelled_frames(samples: Samples) -> Samples:
    frames = np.pad(samples.astype(np.float32, copy=False), (0, FRAME - len(samples) % FRAME)).reshape(-1, FRAME)
    frames -= frames.mean(axis=1, keepdims=True)  # A constant offset is no sound, and would hide a quiet one's peak.
    peaks = np.pad(np.abs(frames).max(axis=1), LEVEL_FRAMES)
    nearby = sliding_window_view(peaks, 2 * LEVEL_FRAMES + 1).max(axis=1, keepdims=True)
    frames *= LEVEL / np.maximum(nearby, LEAST_PEAK)
    return frames

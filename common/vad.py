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

# The model misses quiet speech, and speech in loud noise. So each frame is scaled by the last second's peak.
LEVEL = 0.15
LEVEL_FRAMES = 31
LEAST_PEAK = 1e-4
# In sound with no noise at all, such as a synthetic voice, it drops whole words. So it hears some, 40 dB down.
DITHER = LEVEL / 100

# Below Silero's own thresholds, since a word that is missed is lost. A click gives fewer likely frames than a word.
LIKELY = 0.35
POSSIBLE_SHARE = 3 / 7  # Speech lasts while its probability is over this share of the threshold.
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
        if rate != RATE:
            samples = soxr.resample(samples, rate, RATE)
        stream = self.stream()
        for at in range(0, len(samples), BLOCK * FRAME):
            check_time()
            stream.push(samples[at : at + BLOCK * FRAME])
        return stream.speech

    def stream(self) -> "SpeechStream":
        return SpeechStream(self._session)


class SpeechStream:
    """Finds the speech in one sound at `RATE`, as it comes. No frame waits for a later one to be judged."""

    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        self.threshold = LIKELY
        self.speech: list[Span] = []  # The last grows while it goes on. The others may be removed.
        self._session = session
        self._frames = 0
        self._rest = np.empty(0, np.float32)  # Short of a frame.
        self._peaks = np.zeros(LEVEL_FRAMES, np.float32)
        self._noise = np.random.default_rng(0)
        self._context = np.zeros((1, CONTEXT), np.float32)
        self._hidden = self._cell = np.zeros(STATE, np.float32)
        self._run: Span | None = None  # Of possible speech, up to now.
        self._likely_frames = 0  # In that.

    @property
    def time(self) -> float:
        """How much has been judged."""
        return self._frames * FRAME / RATE

    @property
    def undecided_since(self) -> float:
        """The start of a sound that may yet turn out to be speech, or else `time`."""
        if self._run and self._likely_frames < LEAST_LIKELY_FRAMES:
            return self._run.start
        return self.time

    def push(self, samples: Samples) -> None:
        samples = np.concatenate([self._rest, samples], dtype=np.float32)
        whole, self._rest = np.split(samples, [len(samples) // FRAME * FRAME])
        if whole.size:
            for chance in self._chances(self._levelled(whole.reshape(-1, FRAME))):
                self._judge(chance)

    def _levelled(self, frames: Samples) -> Samples:
        frames = frames - frames.mean(axis=1, keepdims=True)  # An offset would hide a quiet sound's peak.
        peaks = np.concatenate([self._peaks, np.abs(frames).max(axis=1)])
        self._peaks = peaks[-LEVEL_FRAMES:]
        recent = sliding_window_view(peaks, LEVEL_FRAMES + 1).max(axis=1, keepdims=True)
        levelled = frames * (LEVEL / np.maximum(recent, LEAST_PEAK))
        return levelled + DITHER * self._noise.standard_normal(frames.shape, np.float32)

    def _chances(self, frames: Samples) -> list[float]:
        """The probability of speech in each frame."""
        contexts = np.vstack([self._context, frames[:-1, -CONTEXT:]])
        self._context = frames[-1:, -CONTEXT:]
        inputs = {"input": np.hstack([contexts, frames]), "h": self._hidden, "c": self._cell}
        chances, self._hidden, self._cell = self._session.run(["speech_probs", "hn", "cn"], inputs)
        return chances.ravel().tolist()

    def _judge(self, chance: float) -> None:
        self._frames += 1
        if chance <= self.threshold * POSSIBLE_SHARE:
            self._run, self._likely_frames = None, 0
            return
        if not self._run:
            start = max(self._frames - 2, 0) * FRAME / RATE  # The model takes a frame to notice.
            self._run = Span(start, self.time, chance)
        self._run = Span(self._run.start, self.time, max(self._run.chance, chance))
        if self._likely_frames >= LEAST_LIKELY_FRAMES:
            self.speech[-1] = self._run
        elif chance > self.threshold:
            self._likely_frames += 1
            if self._likely_frames == LEAST_LIKELY_FRAMES:
                self.speech.append(self._run)

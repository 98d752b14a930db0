"""Between a live call's `Sound` and a model's samples, piece by piece. The pieces' sizes do not change the result."""

import numpy as np
import soxr
from numpy.typing import NDArray

from .live import RATE, Sound

__all__ = ["Decoder", "Encoder"]

FULL_SCALE = 32_768


class Decoder:
    """One call's sound as mono float32 at `rate`: the samples that `decode_audio` gives for all of it."""

    def __init__(self, rate: int) -> None:
        self._resampler = _Resampler(RATE, rate)

    def decode(self, sound: Sound) -> NDArray[np.float32]:
        """A few hundredths of a second stay behind, until more comes or `flush`."""
        samples = np.frombuffer(sound.pcm, "<i2").astype(np.float32)
        return self._resampler.push(samples / np.float32(FULL_SCALE))

    def flush(self) -> NDArray[np.float32]:
        """What stayed behind. The next sound starts afresh."""
        return self._resampler.flush()


class Encoder:
    """The other way: a model's mono samples at `rate`, from -1 to 1, as sound to yield."""

    def __init__(self, rate: int) -> None:
        self._resampler = _Resampler(rate, RATE)

    def encode(self, samples: NDArray[np.floating]) -> Sound:
        return _quantise(self._resampler.push(np.ascontiguousarray(samples, np.float32)))

    def flush(self) -> Sound:
        """Yield this before `TurnEnded`, or the turn's last moment would open the next."""
        return _quantise(self._resampler.flush())


class _Resampler:
    def __init__(self, source_rate: int, rate: int) -> None:
        self._stream = soxr.ResampleStream(source_rate, rate, 1)

    def push(self, samples: NDArray[np.float32]) -> NDArray[np.float32]:
        return self._stream.resample_chunk(samples)

    def flush(self) -> NDArray[np.float32]:
        rest = self._stream.resample_chunk(np.empty(0, np.float32), last=True)
        self._stream.clear()
        return rest


def _quantise(samples: NDArray[np.float32]) -> Sound:
    scaled = np.rint(np.nan_to_num(samples) * FULL_SCALE)
    return Sound(scaled.clip(-FULL_SCALE, FULL_SCALE - 1).astype("<i2").tobytes())

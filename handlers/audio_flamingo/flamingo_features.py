"""Whisper's spectrogram, without the work of transforming the silence that pads a short sound to 30 s."""

import math
from typing import Any

import torch
import transformers


class ShortFeatures(transformers.WhisperFeatureExtractor):
    """Every frame of padding is the same, so one is made and repeated. Takes the processor's windows of one sound."""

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

"""From the caller's samples to one encoding a frame."""

import math
from typing import Any

import numpy as np
import torch
from nemo.collections.asr.parts.submodules.subsampling import calc_length
from nemo.collections.speechlm2.modules.perception import IdentityConnector

from channel_projector import Samples
from common.errors import Fault

MARGIN_FRAMES = 2  # The spectrogram and the subsampling reach under two frames back.


class Hearing:
    """The audio encoder. It is causal, so frame by frame it gives what one pass over the whole sound does."""

    def __init__(self, perception: Any) -> None:
        self.perception = perception
        self.encoder = perception.encoder
        self.featurizer = perception.preprocessor.featurizer
        self.sample_rate: int = self.featurizer.sample_rate
        self.frame_samples: int = self.featurizer.hop_length * self.encoder.subsampling_factor
        # Frame n ends with the spectrogram's column that is centred on sample n * frame_samples, so it needs half
        # of that column's window. NeMo counts a column only once it has the whole hop.
        self.look_ahead: int = max(math.ceil(self.featurizer.win_length / 2), self.featurizer.hop_length)
        behind, ahead = self.encoder.att_context_size[:2]
        causal = {
            "encoder.att_context_size": behind > 0 and ahead == 0,
            "encoder.causal_downsampling": getattr(self.encoder.pre_encode, "is_causal", False),
            "encoder.conv_context_size": self.encoder.conv_context_size[1] == 0,
            "preprocessor.exact_pad": not self.featurizer.exact_pad,
            "preprocessor.normalize": self.featurizer.normalize not in ("per_feature", "all_features"),
            "modality_adapter": isinstance(perception.modality_adapter, IdentityConnector),
        }
        faults = [name for name, fine in causal.items() if not fine]
        if faults:
            raise Fault(
                f"The checkpoint's perception cannot stream, given its {', '.join(faults)} in config.json.",
                "Set BASE_MODEL to a checkpoint with a causal encoder.",
            )

    def count_frames(self, samples: int) -> int:
        """The encoder's own count, which its padding makes more than the duration over 80 ms."""
        layer = self.encoder.pre_encode
        columns = self.featurizer.get_seq_len(torch.tensor(samples))
        padding = layer._left_padding + layer._right_padding
        return int(
            calc_length(columns, padding, layer._kernel_size, layer._stride, layer._ceil_mode, layer._sampling_num)
        )


class Ear:
    """One exchange's hearing. Each frame is computed from the same window, however the sound was cut into pieces."""

    def __init__(self, hearing: Hearing) -> None:
        self.hearing = hearing
        self.frames = 0  # Encoded so far.
        self.samples = 0  # Fed so far, with the silence.
        self._silence = 0
        self._sound = np.empty(0, np.float32)  # From the start of the next frame's window.
        self._cache = hearing.encoder.get_initial_cache_state(batch_size=1)

    @property
    def missing(self) -> int:
        """How many more samples the next frame needs."""
        return max(0, self.frames * self.hearing.frame_samples + self.hearing.look_ahead - self.samples)

    @property
    def seconds(self) -> float:
        """How far the latest frame is into the caller's own sound."""
        return max(0, (self.frames - 1) * self.hearing.frame_samples - self._silence) / self.hearing.sample_rate

    def feed(self, samples: Samples) -> None:
        self._sound = np.concatenate([self._sound, samples])
        self.samples += len(samples)

    def encode(self) -> torch.Tensor:
        """The next frame. Silence stands in for what is missing."""
        if self.missing:
            self._silence += self.missing
            self.feed(np.zeros(self.missing, np.float32))
        features = self._subsample()
        length = torch.tensor([1], device=features.device)
        encoded, _, *self._cache = self.hearing.encoder.forward_internal(
            features, length, *self._cache, bypass_pre_encode=True
        )
        if self.frames >= MARGIN_FRAMES:
            self._sound = self._sound[self.hearing.frame_samples :]
        self.frames += 1
        return encoded[0, :, 0]

    def _subsample(self) -> torch.Tensor:
        hearing, device = self.hearing, self._cache[0].device
        before = min(self.frames, MARGIN_FRAMES)
        size = before * hearing.frame_samples + hearing.look_ahead
        window = torch.tensor(self._sound[None, :size], device=device)
        mels, columns = hearing.perception.preprocessor(input_signal=window, length=torch.tensor([size], device=device))
        features, _ = hearing.encoder.pre_encode(x=mels.transpose(1, 2), lengths=columns)
        return features[:, before : before + 1]

"""From the caller's samples to one embedding a frame."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from nemo.collections.asr.parts.submodules.subsampling import calc_length
from nemo.collections.speechlm2.modules.perception import IdentityConnector

from channel_projector import Samples
from common.errors import Fault

BLOCK_FRAMES = 64
MARGIN_FRAMES = 4  # The spectrogram and the subsampling reach under two frames back, and part of one ahead.


class Hearing:
    """Runs the causal encoder over fixed blocks, with its cache.

    That equals one pass over the whole sound, but the cost is linear, silence is encoded only if it is needed, and a
    frame does not depend on how much follows it, which a continuation relies on.
    """

    def __init__(self, perception: Any) -> None:
        self.perception = perception
        self.encoder = perception.encoder
        self.featurizer = perception.preprocessor.featurizer
        self.sample_rate: int = self.featurizer.sample_rate
        self.frame_samples: int = self.featurizer.hop_length * self.encoder.subsampling_factor
        behind, ahead = self.encoder.att_context_size[:2]
        causal = {
            "encoder.att_context_size": behind > 0 and ahead == 0,
            "encoder.causal_downsampling": getattr(self.encoder.pre_encode, "is_causal", False),
            "encoder.conv_context_size": self.encoder.conv_context_size[1] == 0,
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

    def frames(self, samples: Samples) -> Iterator[torch.Tensor]:
        """The recording's frames, then silence for as long as they are taken."""
        sound = torch.tensor(samples, device=self.perception.proj.weight.device)
        length = torch.tensor([BLOCK_FRAMES], device=sound.device)
        cache = self.encoder.get_initial_cache_state(batch_size=1)
        for first in itertools.count(0, BLOCK_FRAMES):
            encoded, _, *cache = self.encoder.forward_internal(
                self._subsample(sound, first), length, *cache, bypass_pre_encode=True
            )
            yield from self.perception.proj(encoded[0].T)

    def _subsample(self, sound: torch.Tensor, first: int) -> torch.Tensor:
        before = min(first, MARGIN_FRAMES)
        size = (before + BLOCK_FRAMES + MARGIN_FRAMES) * self.frame_samples
        window = sound[(first - before) * self.frame_samples :][:size]
        window = torch.nn.functional.pad(window, (0, size - len(window)))
        length = torch.tensor([size], device=sound.device)
        mels, columns = self.perception.preprocessor(input_signal=window[None], length=length)
        features, _ = self.encoder.pre_encode(x=mels.transpose(1, 2), lengths=columns)
        return features[:, before : before + BLOCK_FRAMES]

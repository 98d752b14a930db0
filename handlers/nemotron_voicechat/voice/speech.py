"""From one text id a frame to that frame's samples."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from nemo.collections.speechlm2.models.duplex_ear_tts import replace_control_speech_codes
from nemo.collections.speechlm2.modules.ear_tts_vae_codec import CausalConv1dCache

from channel_projector import Samples


class Voice:
    """The speech model, set to the checkpoint's speaker."""

    def __init__(self, tts: Any, speaker: str) -> None:
        self.tts = tts
        self.sample_rate: int = tts.target_sample_rate
        self.frame_samples: int = tts.target_samples_per_frame
        self.guided = bool(tts.cfg.get("inference_guidance_enabled", True))
        self.sampling = tts._get_generation_config(self.guided)
        self.speaker_prompt = tts.set_init_inputs(speaker_name=speaker)


class Speech:
    """One exchange's speech: the caches of the speech model and the codec, and the state of its sampling."""

    def __init__(self, voice: Voice, seed: int) -> None:
        self.voice, self.tts, self.device = voice, voice.tts, voice.tts.device
        self.cache = self.tts.tts_model(
            **voice.speaker_prompt, use_cache=True, guidance_enabled=voice.guided
        ).past_key_values
        self.codes = voice.speaker_prompt["code"][:, -1:]
        self.codec_cache = CausalConv1dCache()
        self.random_state = torch.Generator(self.device).manual_seed(seed).get_state()

    def skip(self, text_id: int) -> None:
        """Advance by a frame that nobody hears."""
        token = torch.tensor([[text_id]], device=self.device)
        with self._own_randomness():
            self.codes, self.cache = self.tts.infer_codes_one_step(
                current_subword_id=token,
                prev_subword_id=None,  # Only a model with a context LM reads it.
                current_subword_mask=torch.ones_like(token, dtype=torch.bool),
                prev_audio_tokens=self.codes,
                past_key_values=self.cache,
                guidance_enabled=self.voice.guided,
                generation_config=self.voice.sampling,
            )

    def say(self, text_id: int) -> Samples:
        self.skip(text_id)
        codes = replace_control_speech_codes(self.codes, self.tts._control_codes, self.tts.codec_silence_tokens)
        wave, _ = self.tts.audio_codec.decode(codes, cache=self.codec_cache)
        return wave.flatten().cpu().numpy()

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """NeMo samples from torch's global generator, so lend it this exchange's state."""
        generator = torch.default_generator
        if self.device.type == "cuda":
            generator = torch.cuda.default_generators[self.device.index]
        others = generator.get_state()
        generator.set_state(self.random_state)
        try:
            yield
        finally:
            self.random_state = generator.get_state()
            generator.set_state(others)

"""How a clip becomes text for any model but Whisper: through transformers' pipeline."""

from typing import Any

import numpy as np
import transformers

from ..errors import Refusal
from ..stack import Stack
from .clips import Clip, Cue, Heard, Options

LEAST_SECONDS = 0.1  # A shorter clip is padded, since it would not fill a CTC model's first convolution.


class Pipelined:
    """A CTC model, or an encoder and decoder such as Moonshine."""

    separator = " "

    def __init__(self, stack: Stack, extractor: Any) -> None:
        parts = {"model": stack.model, "tokenizer": stack.tokenizer, "feature_extractor": extractor}
        if not getattr(stack.model, "hf_device_map", None):
            parts["device"] = stack.model.device  # Or the pipeline would move it.
        self.pipeline = transformers.pipeline("automatic-speech-recognition", **parts)

    def checked(self, options: Options) -> Options:
        if options.task == "translate":
            raise Refusal("This model only transcribes, and cannot translate.", "Serve a multilingual Whisper.")
        if options.prompt:
            raise Refusal("prompt is for Whisper, which this model is not.", "Leave it out.")
        if options.language or options.task or options.num_beams > 1:
            problem = "language and the other generation_parameters are for Whisper, which this model is not."
            raise Refusal(problem, "Leave them out.")
        if options.timestamps and self.pipeline.type != "ctc":
            raise Refusal("This model gives no timestamps.", "Leave return_timestamps out.")
        return options

    def hear(self, clips: list[Clip], options: Options) -> list[Heard]:
        """One at a time: the pipeline would let these models hear a batch's padding, which changes their text."""
        return [self._hear_one(clip, options) for clip in clips]

    def _hear_one(self, clip: Clip, options: Options) -> Heard:
        samples = clip.samples
        lacking = round(LEAST_SECONDS * clip.rate) - len(samples)
        timestamps = "word" if options.timestamps else None
        output = self.pipeline(np.pad(samples, (0, max(lacking, 0))), return_timestamps=timestamps)
        cues = [Cue(chunk["text"], *map(float, chunk["timestamp"])) for chunk in output.get("chunks", [])]
        return Heard(output["text"], cues)

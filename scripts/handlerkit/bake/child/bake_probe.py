"""What a stack gives for a fixed input, by which a baked model is compared with it."""

import inspect
from typing import Any

import numpy as np
import torch

from common.stack import PROBE, Stack


def probe(stack: Stack) -> tuple[list[int], Any]:
    """The token ids of a text, if it has a tokenizer, and its logits for that text, a picture or a sound."""
    model, ids = stack.model, _ids(stack.tokenizer)
    tokens = torch.tensor([ids], device=model.device)
    inputs = {"input_ids": tokens}
    if model.main_input_name != "input_ids":
        inputs = dict(_media(stack).to(device=model.device, dtype=model.dtype))
    if ids and model.config.is_encoder_decoder and "decoder_input_ids" in inspect.signature(model.forward).parameters:
        inputs["decoder_input_ids"] = tokens
    with torch.inference_mode():
        return ids, model(**inputs)[0].float().cpu()


def _ids(tokenizer: Any) -> list[int]:
    """With the last ordinary tokens, which are the ones that an adapter adds."""
    if tokenizer is None:
        return []
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    ordinary = sorted(set(tokenizer.get_vocab().values()) - special)
    return [*tokenizer.encode(PROBE), *ordinary[-8:]]


def _media(stack: Stack) -> Any:
    noise = np.random.default_rng(0)
    if stack.model.main_input_name == "pixel_values":
        images = getattr(stack.processor, "image_processor", stack.processor)
        return images(noise.integers(256, size=(64, 64, 3), dtype=np.uint8), return_tensors="pt")
    sound = getattr(stack.processor, "feature_extractor", stack.processor)
    second = noise.uniform(-0.5, 0.5, sound.sampling_rate).astype(np.float32)
    return sound(second, sampling_rate=sound.sampling_rate, return_tensors="pt")

"""Loads the stack with the workspace's own `common`, saves it, and loads the result to compare the two."""

import dataclasses
import gc
import inspect
import json
import logging
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from bake_files import copy_adapter, write_config, write_tokenizer
from safetensors import SafetensorError

from common import vocab
from common.errors import Fault
from common.formats.bake_record import BAKE_FORMAT, BAKE_RECORD
from common.loading import precision
from common.manifest import Model, load_manifest
from common.source import Source
from common.sources import Plan, PlannedAdapter, plan_stack
from common.stack import PROBE, Stack, load_plan

log = logging.getLogger("handlerkit")

# Of the largest logit. The same weights give the same logits, apart from the order in which a kernel sums.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}


def main(*order: Any) -> None:
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    try:
        bake(*order)
    except (OSError, SafetensorError) as error:  # Such as a full disk, which needs no traceback.
        raise Fault(error) from error


def bake(handler: Path, out: Path, dtype: str | None, merge: list[str], name: str = "") -> None:
    manifest = load_manifest(handler)
    declared = next(model for model in manifest.stacks if model.name == name)
    model = dataclasses.replace(declared, quantization="none")
    whole = plan_stack(model, handler)
    dtype = dtype or _dtype_to_bake(model, whole.base, manifest.hardware.accelerator)
    model = dataclasses.replace(model, dtype=dtype)  # type: ignore[arg-type]
    if whole.base.read_json("config.json").get("quantization_config"):
        problem = f"{whole.base.role} ({whole.base}) is quantised, so merging would change its output."
        original = precision.unquantised_name(whole.base) or "the original"
        raise Fault(problem, f"Set {whole.base.fix} to {original}.", kind="quantised-merge")
    attached = [each for each in whole.adapters if each.merge is False and each.name not in merge]
    merged = [dataclasses.replace(each, merge=True) for each in whole.adapters if each not in attached]
    for adapter in attached:
        log.info("%s stays attached, for requests to choose. `--merge %s` bakes it in.", adapter.name, adapter.name)
    _warn_of_changed_answers(whole, attached, merge)
    plan = dataclasses.replace(whole, adapters=merged, tokenizer=_tokenizer_to_bake(whole, merged, attached))

    log.info("[1/3] Loading and merging")
    stack = load_plan(model, plan)
    expected_ids, expected = probe(stack)

    log.info("[2/3] Writing the model")
    _save(stack, out)
    for adapter in attached:
        if adapter.source.location == plan.base.location:  # It is looked for beside the base's weights.
            copy_adapter(adapter, out)
    saved_dtype = stack.model.dtype
    del stack  # The two models never share the memory.
    gc.collect()
    torch.cuda.empty_cache()

    log.info("[3/3] Loading it again to compare")
    baked = Source(location=str(out), role="The baked model", fix="--out")
    ids, found = probe(load_plan(model, Plan(baked, [], baked, None)))
    difference = compare(expected_ids, expected, ids, found, TOLERANCE[saved_dtype])
    log.info("The logits differ from the stack's by at most %.3g.", difference)
    record = _record(plan, handler) | {"dtype": str(saved_dtype).removeprefix("torch."), "logit_difference": difference}
    (out / BAKE_RECORD).write_text(json.dumps(record, indent=2) + "\n")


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


def compare(expected_ids: list[int], expected: Any, ids: list[int], found: Any, tolerance: float) -> float:
    if ids != expected_ids:
        problem = "The baked tokenizer splits text differently from the stack's."
        raise Fault(problem, "Set TOKENIZER to another copy.", kind="tokens-differ")
    if not expected.isfinite().all():
        fix = "Try --dtype float32, and check the adapters for NaN."
        raise Fault("The stack's logits are not finite.", fix, kind="not-finite")
    difference = float("inf")
    if found.shape == expected.shape:
        difference = float((found - expected).abs().max())
    allowed = tolerance * max(1.0, float(expected.abs().max()))
    if not difference <= allowed:  # NaN fails too.
        problem = f"The baked model's logits differ from the stack's by {difference:.3g}, so it was not kept."
        raise Fault(problem, "Serve the stack as it is.", kind="logits-differ")
    return difference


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


def _dtype_to_bake(model: Model, base: Source, accelerator: str) -> str:
    """On a GPU, a model that writes no text runs as it was saved. Baked in float32, it would take twice the memory."""
    if model.dtype != "auto" or accelerator != "gpu" or precision.writes_text(model.auto_class):
        return model.dtype
    return str(precision.saved_dtype(base.read_json("config.json")))


def _warn_of_changed_answers(whole: Plan, attached: list[PlannedAdapter], merge: list[str]) -> None:
    newly_merged = [each.name for each in whole.adapters if each.merge is False and each.name in merge]
    if not newly_merged:
        return
    for adapter in attached:
        log.warning(
            "warning: The answers of %s will change, since it will always run on top of %s. "
            "To keep them, leave out --merge.",
            adapter.name,
            " and ".join(newly_merged),
        )


def _tokenizer_to_bake(whole: Plan, merged: list[PlannedAdapter], attached: list[PlannedAdapter]) -> Source:
    """Tokens that an attached adapter added have no rows in the baked model. Start-up takes them from the adapter."""
    if str(whole.tokenizer) not in [str(adapter.source) for adapter in attached]:
        return whole.tokenizer
    without = vocab.covering_tokenizer(whole.base, [adapter.source for adapter in merged])
    if without.has_tokenizer and vocab.extends(whole.tokenizer, without):
        return without
    return whole.tokenizer


def _save(stack: Stack, out: Path) -> None:
    # The base's own file is copied in its place. transformers refuses to save many that it reads without complaint.
    generation = getattr(stack.model, "generation_config", None)
    if generation:
        stack.model.generation_config = type(generation)()
    stack.model.save_pretrained(out, max_shard_size="5GB")
    if generation:
        stack.model.generation_config = generation
    write_config(stack, out)
    if stack.tokenizer is not None:
        write_tokenizer(stack, out)
    for weights in out.glob("*.safetensors"):  # They are written for their owner alone, unlike the rest.
        weights.chmod((out / "config.json").stat().st_mode)


def _record(plan: Plan, handler: Path) -> dict[str, Any]:
    earlier = plan.baked or {}  # A baked model can be baked again, with more adapters.
    adapters = [_adapter_entry(adapter) for adapter in plan.adapters]
    packages = ["torch", "transformers"]
    if adapters:
        packages.append("peft")
    return {
        "format": BAKE_FORMAT,
        "handler": handler.name,
        "base": earlier.get("base") or _origin(plan.base),
        "adapters": [*earlier.get("adapters", []), *adapters],
        "tokenizer": _origin(plan.tokenizer),
        "versions": {name: metadata.version(name) for name in packages},
    }


def _adapter_entry(adapter: PlannedAdapter) -> dict[str, Any]:
    hashes = {name: adapter.source.sha256(name) for name in adapter.files}
    return {"name": adapter.name, **_origin(adapter.source), "sha256": hashes}


def _origin(source: Source) -> dict[str, Any]:
    return {"source": str(source), "commit": source.commit}

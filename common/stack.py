"""Loads what `[model]` declares: a base, a tokenizer and adapters. Weights that do not fit stop the start."""

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from . import keys, manifest, vocab
from .source import Source
from .sources import ADAPTER_CONFIG, Plan, plan_stack
from .weights import Tensors, Weights

log = logging.getLogger("handlerkit")

# Encoders of images and sound are small beside the language model, and lose the most to quantisation.
NOT_QUANTIZED = r"(.*\.)?(lm_head|visual|vision_\w+|audio_tower|connector|multi_modal_projector)(\..*)?$"


@dataclass
class Stack:
    """`model` is the plain transformers class. Outside `using`, every attached adapter is on."""

    model: Any
    tokenizer: Any
    plan: Plan
    _weights: Weights
    _attached: dict[str, Tensors] = field(default_factory=dict)  # The whole tensors of each attached adapter.
    _replaced: Tensors = field(default_factory=dict)  # Those tensors as they are with no adapter on.
    _layers: list[Any] = field(default_factory=list)
    _active: Sequence[str] = ()

    @property
    def attached(self) -> list[str]:
        return list(self._attached)

    @contextmanager
    def using(self, *names: str) -> Iterator[None]:
        """Run with just these attached adapters; with none, the base and what is merged into it."""
        if unknown := [name for name in names if name not in self._attached]:
            raise ValueError(f"There is no attached adapter {unknown[0][:80]!r}. Choose among {self.attached}.")
        before = self._active
        try:
            self._activate(names)
            yield
        finally:
            self._activate(before)

    def _activate(self, names: Sequence[str]) -> None:
        self._active = [name for name in self._attached if name in names]
        tensors = dict(self._replaced)
        for name in self._active:
            tensors |= self._attached[name]
        self._weights.put(tensors)
        for layer in self._layers:
            layer.set_adapter([_slot(name) for name in self._active], inference_mode=True)


def load_stack(model: manifest.Model, repo: Path, environ: Mapping[str, str] = os.environ) -> Stack:
    """`repo` is the handler's own repo. Override the manifest with `dataclasses.replace`."""
    return load_plan(model, plan_stack(model, repo, environ))


def load_plan(model: manifest.Model, plan: Plan) -> Stack:
    log.info("Stack: %s", plan)
    bits = {"auto": "4bit" if torch.cuda.is_available() else "none"}.get(model.quantization, model.quantization)
    ready_made = bool(plan.base.read_json("config.json").get("quantization_config"))
    quantized = ready_made or bits != "none"
    merged = {each.name for each in plan.adapters if each.merge or (each.merge is None and not quantized)}
    if quantized and merged and not model.merge_quantized:
        raise ValueError(
            f"Merging the adapter {min(merged)!r} into a quantised base changes the output. In endpoint.toml, set "
            "merge = false on it or model.merge_quantized = true; or bake the stack and quantise the baked model."
        )
    tokenizer = load_tokenizer(plan.tokenizer)
    adapters = []
    if plan.adapters:
        from .adapters import Adapter  # PEFT is slow to import, and a baked model starts without it.

        adapters = [Adapter(each, model.renames) for each in plan.adapters]
    replaced = [key.rpartition(".")[0] for adapter in adapters for key in adapter.whole]
    base = _load_base(model, plan.base, "none" if ready_made else bits, replaced)
    stack = Stack(base, tokenizer, plan, Weights(base))
    if adapters:
        _apply(stack, adapters, merged)
    vocab.require_none(vocab.row_problems(tokenizer.get_vocab(), stack._weights.rows()[0]))
    log.info("Loaded %s in %s%s", type(base).__name__, base.dtype, ", quantised" if quantized else "")
    return stack


def load_tokenizer(source: Source) -> Any:
    folder = source.folder()
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain exceptions.
        raise source.error(f"has a tokenizer that does not load: {error} Set TOKENIZER to one that does.") from error


def pick_dtype(name: str) -> Any:
    if name != "auto":
        return getattr(torch, name)
    if not (gpus := range(torch.cuda.device_count())):
        return torch.float32  # Most CPUs only emulate the 16-bit types.
    return torch.bfloat16 if all(torch.cuda.get_device_capability(gpu)[0] >= 8 for gpu in gpus) else torch.float16


def _load_base(model: manifest.Model, source: Source, bits: str, full_precision: list[str]) -> Any:
    if not hasattr(transformers, model.auto_class):
        raise ValueError(f"model.auto_class is {model.auto_class!r}, which transformers lacks. Correct endpoint.toml.")
    dtype = pick_dtype(model.dtype)
    on_cpu = model.device_map == "auto" and not torch.cuda.is_available()
    options = {"dtype": dtype, "device_map": "cpu" if on_cpu else model.device_map, "trust_remote_code": False}
    if bits != "none":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=bits == "4bit",
            load_in_8bit=bits == "8bit",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=[NOT_QUANTIZED, *full_precision],
        )
    with _without_adapter(source) as folder:
        try:
            loaded, report = getattr(transformers, model.auto_class).from_pretrained(
                folder, output_loading_info=True, ignore_mismatched_sizes=True, **options
            )
        except (SafetensorError, OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0][:400]
            raise source.error(f"does not load: {cause} Get it again, or set {source.fix} to another.") from error
    if problems := keys.key_problems(report["missing_keys"], report["unexpected_keys"], report["mismatched_keys"]):
        raise source.error(
            f"does not fit {type(loaded).__name__}: it has {'; '.join(problems)}. Use the config.json that was saved "
            "with these weights (see its vocab_size), and check model.auto_class in endpoint.toml."
        )
    return loaded.requires_grad_(False)


@contextmanager
def _without_adapter(source: Source) -> Iterator[Path]:
    """transformers applies any adapter that it finds beside the weights, unchecked, even if they hold it already."""
    folder = source.folder(weights=True)
    if ADAPTER_CONFIG not in source.files:
        yield folder
        return
    log.info("%s holds a whole model, so its adapter files are used only where endpoint.toml declares them.", source)
    with tempfile.TemporaryDirectory() as view:
        for path in folder.iterdir():
            if path.name != ADAPTER_CONFIG:
                Path(view, path.name).symlink_to(path)
        yield Path(view)


def _apply(stack: Stack, adapters: list[Any], merged: set[str]) -> None:
    from .adapters import lora_layers

    weights = stack._weights
    rows = weights.rows()
    for adapter in sorted(adapters, key=lambda each: each.plan.name not in merged):
        name, tensors = adapter.plan.name, adapter.replacements(weights)
        if name not in merged:
            stack._replaced = {key: weights[key] for key in tensors} | stack._replaced
            stack._attached[name] = tensors
        weights.put(tensors)
        adapter.attach(weights, _slot(name))
        if name in merged:
            adapter.merge(weights, _slot(name))
    stack._layers = list(lora_layers(stack.model).values())
    stack._activate(stack.attached)
    if weights.rows() != rows and len(set(weights.rows())) > 1:
        raise ValueError(f"The adapters grow the embedding and the head to {weights.rows()} rows.")


def _slot(name: str) -> str:
    """PEFT makes an adapter's name an attribute, so it must not be one such as `train` or `forward`."""
    return f"adapter_{name}"

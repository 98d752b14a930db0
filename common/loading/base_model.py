"""Loads a stack's base, and judges what transformers reports of its tensors."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import transformers
from safetensors import SafetensorError

from .. import machine, manifest
from ..errors import Fault
from ..source import BAD_FILE, Source, first_line
from ..sources import ADAPTER_CONFIG
from . import keys, precision
from .view import readable

if TYPE_CHECKING:
    from .adapter import Adapter


log = logging.getLogger("handlerkit")

# Encoders of images and sound are small beside the language model, and lose the most to quantisation.
NOT_QUANTIZED = r"(.*\.)?(lm_head|visual|vision_\w+|audio_tower|connector|multi_modal_projector)(\..*)?$"
AMPERE = 8  # The first compute capability with bfloat16.


@dataclass
class Base:
    model: Any
    untrained: set[str]  # The tensors of a head that only adapters have weights for.
    untrained_pooler: bool

    def drop_untrained_pooler(self) -> None:
        """So that `pooler_output` is None, and not noise. It comes last, since `all-linear` adapts a pooler too."""
        if self.untrained_pooler:
            log.info("The weights have no pooler, so the model runs without one.")
            self.model.pooler = None


def load_base(model: manifest.Model, source: Source, bits: str, adapters: Sequence["Adapter"] = ()) -> Base:
    """The base, with a head of the size that `adapters` bring."""
    auto_class = getattr(transformers, model.auto_class, None)
    if auto_class is None:
        problem = f"model.auto_class is {model.auto_class!r}, which transformers lacks."
        raise Fault(problem, "Correct endpoint.toml.", kind="unknown-class")
    replaced: set[str] = set()
    head_options: dict[str, Any] = {}
    for adapter in adapters:
        replaced.update(adapter.whole)
        head_options |= _head_options(model, source, adapter)
    dtype = _dtype_for(model, source)
    options = _loading_options(model, dtype, bits, full_precision=[key.rpartition(".")[0] for key in sorted(replaced)])
    loaded, report = _from_pretrained(auto_class, source, options | head_options)
    return _judge(model, source, loaded.requires_grad_(False), report, set(filter(keys.is_head, replaced)))


def pick_dtype(name: str) -> Any:
    """`auto` is what suits a model that writes text."""
    if name != "auto":
        return getattr(torch, name)
    generations = [torch.cuda.get_device_capability(gpu)[0] for gpu in machine.usable_gpus()]
    if not generations:
        return torch.float32  # Most CPUs only emulate the 16-bit types.
    if min(generations) >= AMPERE:
        return torch.bfloat16
    return torch.float16


def _dtype_for(model: manifest.Model, source: Source) -> Any:
    if model.dtype != "auto":
        return pick_dtype(model.dtype)
    if model.device_map == "cpu" or not machine.usable_gpus():
        return torch.float32
    wanted = precision.gpu_dtype(model.auto_class, source.read_json("config.json"))
    if wanted == "bfloat16":
        return pick_dtype("auto")  # Older GPUs lack it.
    return pick_dtype(wanted)


def _from_pretrained(auto_class: Any, source: Source, options: Mapping[str, Any]) -> Any:
    # transformers would apply an adapter that lies beside the weights unchecked, even if they hold it already.
    with readable(source.folder(weights=True), hide=ADAPTER_CONFIG) as folder:
        try:
            return auto_class.from_pretrained(folder, **options)
        except ImportError as error:
            problem = f"needs a package that is not installed: {first_line(error)[:400]}"
            fix = "Add it to runtime.packages in endpoint.toml, and run `handlerkit lock`."
            raise source.error(problem, fix, kind="missing-package") from error
        except (SafetensorError, OSError, ValueError) as error:
            problem = f"does not load: {first_line(error)[:400]}"
            raise source.error(problem, f"Get it again, or set {source.fix} to another.", kind=BAD_FILE) from error


def _loading_options(model: manifest.Model, dtype: Any, bits: str, full_precision: list[str]) -> dict[str, Any]:
    options = {
        "dtype": dtype,
        "device_map": model.device_map,
        "trust_remote_code": False,
        "output_loading_info": True,
        "ignore_mismatched_sizes": True,  # So that they reach the report, which is judged as a whole.
    }
    if model.device_map == "auto" and not torch.cuda.is_available():
        options["device_map"] = "cpu"
    if bits != "none":
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=bits == "4bit",
            load_in_8bit=bits == "8bit",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=[NOT_QUANTIZED, *full_precision],
        )
    return options


def _head_options(model: manifest.Model, base: Source, adapter: "Adapter") -> dict[str, Any]:
    """The changes to the base's config that make room for an adapter's head."""
    if model.auto_class.endswith("CTC") and "lm_head.weight" in adapter.whole:
        return {"vocab_size": len(adapter.whole["lm_head.weight"])}
    count = keys.label_count({key: tensor.shape for key, tensor in adapter.whole.items()})
    if count is None:
        return {}
    names = _label_names(adapter.source, count) or _label_names(base, count)
    if not names:
        log.info("The labels of %s have no names. A config.json with id2label beside it gives them.", adapter.source)
        names = {index: f"LABEL_{index}" for index in range(count)}
    options: dict[str, Any] = {"id2label": names, "label2id": {name: index for index, name in names.items()}}
    problem_type = adapter.source.optional_json("config.json").get("problem_type")
    if problem_type:  # It decides between softmax and sigmoid.
        options["problem_type"] = problem_type
    return options


def _label_names(source: Source, count: int) -> dict[int, str]:
    names = source.optional_json("config.json").get("id2label") or {}
    if set(names) != set(map(str, range(count))):
        return {}
    return {int(index): name for index, name in names.items()}


def _judge(model: manifest.Model, source: Source, loaded: Any, report: Mapping[str, Any], supplied: set[str]) -> Base:
    """`supplied` holds the tensors of heads that adapters bring."""
    misshapen = [each for each in report["mismatched_keys"] if each[0] not in supplied]
    untrained = supplied & {*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])}
    missing = {key for key in report["missing_keys"] if key not in supplied and not key.endswith("masked_spec_embed")}

    is_bare = loaded.base_model is loaded
    pooler = set()
    if is_bare and "add_pooling_layer" in inspect.signature(type(loaded)).parameters:
        pooler = set(filter(keys.POOLER.fullmatch, missing))

    unused = set(report["unexpected_keys"])
    spare = keys.spare_keys(unused, model.ignore_keys, other_head=is_bare or bool(untrained))
    problems = keys.key_problems(missing - pooler, unused - spare, misshapen)
    if problems:
        fix = (
            "Use the config.json that was saved with these weights (see its vocab_size), and check model.auto_class "
            "in endpoint.toml."
        )
        if unused - spare:
            fix += " Tensors that are meant to go unused belong in model.ignore_keys."
        problem = f"does not fit {type(loaded).__name__}: it has {'; '.join(problems)}."
        raise source.error(problem, fix, kind=keys.MISFIT)
    if spare:
        log.info("Left out of %s: %s.", source, keys.key_problems(unused=spare)[0])
    return Base(loaded, untrained, bool(pooler))

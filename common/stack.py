"""Loads what `[model]` declares: a base, a tokenizer and adapters. Wrong weights stop the start."""

import codecs
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from safetensors import SafetensorError
from tokenizers import Tokenizer

from . import env, keys, machine, manifest, quantization, vocab
from .errors import Fault, Refusal
from .fields import show
from .files import read_text
from .source import BAD_FILE, Source, first_line
from .sources import ADAPTER_CONFIG, Plan, plan_stack

if TYPE_CHECKING:
    from .switch import Switch

__all__ = ["Stack", "load_plan", "load_stack", "load_tokenizer", "pick_dtype"]

log = logging.getLogger("handlerkit")

# Encoders of images and sound are small beside the language model, and lose the most to quantisation.
NOT_QUANTIZED = r"(.*\.)?(lm_head|visual|vision_\w+|audio_tower|connector|multi_modal_projector)(\..*)?$"
BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
AMPERE = 8  # The first compute capability with bfloat16.
PROBE = "It's 12345 km, HÉLÈNE: ශ්\u200dරී ලංකා 東京\n\nA) x_y."


@dataclass
class Stack:
    """`model` is the plain transformers class. Outside `using`, every attached adapter is on."""

    model: Any
    tokenizer: Any
    plan: Plan
    switch: "Switch | None" = None

    @property
    def attached(self) -> list[str]:
        return list(self.switch.versions) if self.switch else []

    def using(self, *names: str) -> AbstractContextManager[None]:
        """Run with just these attached adapters; with none, the base and what is merged into it."""
        for name in names:
            if name not in self.attached:
                problem = f"There is no attached adapter {show(name)}."
                raise Refusal(problem, f"Choose among {self.attached}.", kind="unknown-adapter")
        if self.switch is None:
            return nullcontext()
        return self.switch.using(names)


def load_stack(
    model: manifest.Model, repo: Path, environ: Mapping[str, str] = os.environ, *, settings: env.Settings | None = None
) -> Stack:
    """`repo` is the handler's own repo. Override the manifest with `dataclasses.replace`."""
    return load_plan(model, plan_stack(model, repo, environ, settings=settings))


def load_plan(model: manifest.Model, plan: Plan) -> Stack:
    machine.require_usable_gpu(model.device_map)  # The plan may have been made before torch was imported.
    log.info("Stack: %s", plan)
    bits = quantization.requested_bits(model, plan, on_gpu=torch.cuda.is_available())
    merged = quantization.adapters_to_merge(model, plan, bits)
    tokenizer = load_tokenizer(plan.tokenizer)
    if plan.adapters:
        loaded, switch = _load_with_adapters(model, plan, bits, merged)
    else:
        loaded, switch = _load_base(model, plan.base, bits, full_precision=[]), None
    _require_a_row_for_each_token(loaded, tokenizer, plan)
    form = str(loaded.dtype)
    if bits != "none" or quantization.is_saved_quantized(plan):
        form += ", quantised"
    log.info("Loaded %s in %s", type(loaded).__name__, form)
    return Stack(loaded, tokenizer, plan, switch)


def load_tokenizer(source: Source) -> Any:
    with _readable(source.folder()) as folder:
        try:
            return _faithful_tokenizer(folder)
        except Exception as error:  # The tokenizers library raises plain exceptions.
            problem = f"has a tokenizer that does not load ({error})."
            raise source.error(problem, "Set TOKENIZER to another.", kind=BAD_FILE) from error


def pick_dtype(name: str) -> Any:
    if name != "auto":
        return getattr(torch, name)
    generations = [torch.cuda.get_device_capability(gpu)[0] for gpu in machine.usable_gpus()]
    if not generations:
        return torch.float32  # Most CPUs only emulate the 16-bit types.
    if min(generations) >= AMPERE:
        return torch.bfloat16
    return torch.float16


def _faithful_tokenizer(folder: Path) -> Any:
    """A named class rebuilds tokenizer.json its own way, so a wrong `tokenizer_class` would split text wrongly."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if type(tokenizer) is transformers.TokenizersBackend or not (folder / "tokenizer.json").is_file():
        return tokenizer
    saved = Tokenizer.from_file(str(folder / "tokenizer.json"))
    saved.no_padding()
    saved.no_truncation()
    if saved.encode(PROBE, add_special_tokens=False).tokens == tokenizer.tokenize(PROBE):
        return tokenizer
    log.info("%s disagrees with tokenizer.json, so that file is used as it is.", type(tokenizer).__name__)
    roles = tokenizer.special_tokens_map.items()
    special = {role: token for role, token in roles if saved.token_to_id(token) is not None}
    return transformers.TokenizersBackend.from_pretrained(folder, **special)


def _load_with_adapters(model: manifest.Model, plan: Plan, bits: str, merged: list[str]) -> tuple[Any, "Switch | None"]:
    from .adapter import Adapter  # PEFT is slow to import, and a baked model starts without it.
    from .switch import apply_adapters

    adapters = [Adapter(planned, model.renames) for planned in plan.adapters]
    replaced_modules = []
    for adapter in adapters:
        replaced_modules += [key.rpartition(".")[0] for key in adapter.whole]
    loaded = _load_base(model, plan.base, bits, full_precision=replaced_modules)
    return loaded, apply_adapters(loaded, adapters, merged)


def _load_base(model: manifest.Model, source: Source, bits: str, full_precision: list[str]) -> Any:
    auto_class = getattr(transformers, model.auto_class, None)
    if auto_class is None:
        problem = f"model.auto_class is {model.auto_class!r}, which transformers lacks."
        raise Fault(problem, "Correct endpoint.toml.", kind="unknown-class")
    options = _loading_options(model, bits, full_precision)
    if ADAPTER_CONFIG in source.files:
        log.info("%s holds a whole model, so the adapter beside it is used only if endpoint.toml declares it.", source)
    # transformers would apply that adapter unchecked, even to weights that hold it already.
    with _readable(source.folder(weights=True), hide=ADAPTER_CONFIG) as folder:
        try:
            loaded, report = auto_class.from_pretrained(folder, **options)
        except (SafetensorError, OSError, ValueError) as error:
            problem = f"does not load: {first_line(error)[:400]}"
            raise source.error(problem, f"Get it again, or set {source.fix} to another.", kind=BAD_FILE) from error
    _require_every_key(source, loaded, report)
    return loaded.requires_grad_(False)


def _loading_options(model: manifest.Model, bits: str, full_precision: list[str]) -> dict[str, Any]:
    dtype = pick_dtype(model.dtype)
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


def _require_every_key(source: Source, loaded: Any, report: Mapping[str, Any]) -> None:
    problems = keys.key_problems(report["missing_keys"], report["unexpected_keys"], report["mismatched_keys"])
    if problems:
        raise source.error(
            f"does not fit {type(loaded).__name__}: it has {'; '.join(problems)}.",
            "Use the config.json that was saved with these weights (see its vocab_size), and check model.auto_class "
            "in endpoint.toml.",
            kind=keys.MISFIT,
        )


def _require_a_row_for_each_token(loaded: Any, tokenizer: Any, plan: Plan) -> None:
    faults = vocab.row_faults(tokenizer.get_vocab(), len(loaded.get_input_embeddings().weight))
    if not faults:
        return
    fault = faults[0]
    problem = fault.problem
    if plan.adapters:
        problem += " No adapter holds those rows, and rows that nothing trained give nonsense."
    fix = f"{fault.fix} The tokenizer is from {plan.tokenizer}; TOKENIZER sets another."
    raise Fault(problem, fix, kind=fault.kind)


@contextmanager
def _readable(folder: Path, hide: str = "") -> Iterator[Path]:
    """The folder, or a view of it in which transformers finds no `hide` and no byte order mark to trip over."""
    marked = [path for path in folder.glob("*config.json") if path.read_bytes().startswith(BYTE_ORDER_MARKS)]
    if not marked and not (folder / hide).is_file():
        yield folder
        return
    with tempfile.TemporaryDirectory() as view:
        for path in folder.iterdir():
            if path.name == hide:
                continue
            if path in marked:
                Path(view, path.name).write_text(read_text(path), encoding="utf-8")
            else:
                Path(view, path.name).symlink_to(path)
        yield Path(view)

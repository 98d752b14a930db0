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

from . import env, keys, manifest, vocab
from .fields import show
from .files import read_text
from .source import Source
from .sources import ADAPTER_CONFIG, Plan, plan_stack

if TYPE_CHECKING:
    from .switch import Switch

log = logging.getLogger("handlerkit")

# Encoders of images and sound are small beside the language model, and lose the most to quantisation.
NOT_QUANTIZED = r"(.*\.)?(lm_head|visual|vision_\w+|audio_tower|connector|multi_modal_projector)(\..*)?$"
BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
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
        if unknown := [name for name in names if name not in self.attached]:
            raise ValueError(f"There is no attached adapter {show(unknown[0])}. Choose among {self.attached}.")
        return self.switch.using(names) if self.switch else nullcontext()


def load_stack(
    model: manifest.Model, repo: Path, environ: Mapping[str, str] = os.environ, *, settings: env.Settings | None = None
) -> Stack:
    """`repo` is the handler's own repo. Override the manifest with `dataclasses.replace`."""
    return load_plan(model, plan_stack(model, repo, environ, settings=settings))


def load_plan(model: manifest.Model, plan: Plan) -> Stack:
    log.info("Stack: %s", plan)
    bits, quantized = _quantization(model, plan.base)
    merged = {each.name for each in plan.adapters if each.merge or (each.merge is None and not quantized)}
    if quantized and merged and not model.merge_quantized:
        raise ValueError(
            f"Merging the adapter {min(merged)!r} into a quantised base changes the output. In endpoint.toml, set "
            "merge = false on it or model.merge_quantized = true; or bake the stack and quantise the baked model."
        )
    tokenizer = load_tokenizer(plan.tokenizer)
    if plan.adapters:
        from .adapter import Adapter  # PEFT is slow to import, and a baked model starts without it.
        from .switch import apply_adapters

        adapters = [Adapter(each, model.renames) for each in plan.adapters]
        replaced = [key.rpartition(".")[0] for adapter in adapters for key in adapter.whole]
        loaded = _load_base(model, plan.base, bits, replaced)
        stack = Stack(loaded, tokenizer, plan, apply_adapters(loaded, adapters, merged))
    else:
        stack = Stack(_load_base(model, plan.base, bits, []), tokenizer, plan)
    if problems := vocab.row_problems(tokenizer.get_vocab(), len(stack.model.get_input_embeddings().weight)):
        untrained = " No adapter holds those rows, and rows that nothing trained give nonsense." * bool(plan.adapters)
        raise ValueError(f"{problems[0]}{untrained} The tokenizer is from {plan.tokenizer}; TOKENIZER sets another.")
    log.info("Loaded %s in %s%s", type(stack.model).__name__, stack.model.dtype, ", quantised" if quantized else "")
    return stack


def load_tokenizer(source: Source) -> Any:
    with _readable(source.folder()) as folder:
        try:
            return _faithful_tokenizer(folder)
        except Exception as error:  # The tokenizers library raises plain exceptions.
            raise source.error(f"has a tokenizer that does not load ({error}). Set TOKENIZER to another.") from error


def pick_dtype(name: str) -> Any:
    if name != "auto":
        return getattr(torch, name)
    if not (gpus := range(torch.cuda.device_count())):
        return torch.float32  # Most CPUs only emulate the 16-bit types.
    return torch.bfloat16 if all(torch.cuda.get_device_capability(gpu)[0] >= 8 for gpu in gpus) else torch.float16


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


def _quantization(model: manifest.Model, base: Source) -> tuple[str, bool]:
    """What to ask of bitsandbytes, and whether the loaded base is quantised."""
    if base.read_json("config.json").get("quantization_config"):
        return "none", True
    bits = {"auto": "4bit" if torch.cuda.is_available() else "none"}.get(model.quantization, model.quantization)
    return bits, bits != "none"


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
    if ADAPTER_CONFIG in source.files:
        log.info("%s holds a whole model, so the adapter beside it is used only if endpoint.toml declares it.", source)
    # transformers would apply that adapter unchecked, even to weights that hold it already.
    with _readable(source.folder(weights=True), hide=ADAPTER_CONFIG) as folder:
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
def _readable(folder: Path, hide: str = "") -> Iterator[Path]:
    """The folder, or a view of it in which transformers finds no `hide` and no byte order mark to trip over."""
    marked = [path for path in folder.glob("*config.json") if path.read_bytes().startswith(BYTE_ORDER_MARKS)]
    if not marked and not (folder / hide).is_file():
        yield folder
        return
    with tempfile.TemporaryDirectory() as view:
        for path in (each for each in folder.iterdir() if each.name != hide):
            if path in marked:
                Path(view, path.name).write_text(read_text(path), encoding="utf-8")
            else:
                Path(view, path.name).symlink_to(path)
        yield Path(view)

"""Loads what `[model]` or `[models.NAME]` declares: a base, a tokenizer and adapters. Wrong weights stop the start."""

import logging
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from tokenizers import Tokenizer

from . import env, machine, manifest, vocab
from .errors import Fault
from .loading import decoding, precision
from .loading.base_model import Base, load_base, pick_dtype
from .loading.mixing import require_attached
from .loading.pickles import guard_torch_load
from .loading.processor import load_processor
from .loading.view import readable
from .loading.weights import token_embedding
from .model_variables import naming_in_errors
from .source import BAD_FILE, Source
from .sources import Plan, no_tokenizer, plan_stack

if TYPE_CHECKING:
    from .loading.switch import Switch

__all__ = ["Stack", "load_plan", "load_stack", "load_tokenizer", "pick_dtype"]

log = logging.getLogger("handlerkit")

PROBE = "It's 12345 km, HÉLÈNE: ශ්\u200dරී ලංකා 東京\n\nA) x_y."


@dataclass
class Stack:
    """`model` is the plain transformers class. Outside `using`, an attached adapter is on; with several, it refuses."""

    model: Any
    tokenizer: Any  # None for a model of images or sound that has none.
    plan: Plan
    switch: "Switch | None" = None

    @cached_property
    def processor(self) -> Any:
        """What turns images or sound into the model's inputs. It is loaded on first use."""
        return load_processor(self.plan, self.tokenizer)

    @property
    def attached(self) -> list[str]:
        return list(self.switch.versions) if self.switch else []

    def using(self, *names: str) -> AbstractContextManager[None]:
        """Run with just these attached adapters; with none, the base and what is merged into it."""
        require_attached(names, self.attached)
        if self.switch is None:
            return nullcontext()
        return self.switch.using(names)


def load_stack(
    model: manifest.Model, repo: Path, environ: Mapping[str, str] = os.environ, *, settings: env.Settings | None = None
) -> Stack:
    """`repo` is the handler's own repo. Override the manifest with `dataclasses.replace`.

    No variable replaces a `Model` that the code builds, or a copy with another `base`.
    """
    plan = plan_stack(model, repo, environ, settings=settings)
    with naming_in_errors(model):
        return load_plan(model, plan)


def load_plan(model: manifest.Model, plan: Plan) -> Stack:
    guard_torch_load()
    machine.require_usable_gpu(model.device_map)  # The plan may have been made before torch was imported.
    log.info("Stack: %s", plan)
    bits = precision.requested_bits(model, plan, on_gpu=torch.cuda.is_available())
    merged = precision.adapters_to_merge(model, plan, bits)
    decoding.require_one_template(plan)
    tokenizer = None
    if plan.tokenizer.has_tokenizer:
        tokenizer = load_tokenizer(plan.tokenizer)
        decoding.set_template(tokenizer, plan)
    base, switch = _load_weights(model, plan, bits, merged)
    loaded = base.model
    _require_a_row_for_each_token(loaded, tokenizer, plan)
    if tokenizer is not None and loaded.can_generate():
        decoding.add_end_tokens(loaded.generation_config, tokenizer, plan)
    base.drop_untrained_pooler()
    form = str(loaded.dtype)
    if bits != "none" or precision.is_saved_quantized(plan):
        form += ", quantised"
    log.info("Loaded %s in %s", type(loaded).__name__, form)
    return Stack(loaded, tokenizer, plan, switch)


def load_tokenizer(source: Source) -> Any:
    with readable(source.folder()) as folder:
        try:
            return _faithful_tokenizer(folder)
        except Exception as error:  # The tokenizers library raises plain exceptions.
            problem = f"has a tokenizer that does not load ({error})."
            raise source.error(problem, "Set TOKENIZER to another.", kind=BAD_FILE) from error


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


def _load_weights(model: manifest.Model, plan: Plan, bits: str, merged: list[str]) -> tuple[Base, "Switch | None"]:
    if not plan.adapters:
        return load_base(model, plan.base, bits), None
    from .loading.adapter import Adapter  # PEFT is slow to import, and a baked model starts without it.
    from .loading.switch import apply_adapters

    adapters = [Adapter(planned, model.renames) for planned in plan.adapters]
    base = load_base(model, plan.base, bits, adapters)
    switch = apply_adapters(base.model, adapters, merged, base.untrained)
    optional = [planned.name for planned in plan.adapters if planned.merge is False]
    if switch and len(optional) > 1:
        switch.require_choice_among(optional)
    return base, switch


def _require_a_row_for_each_token(loaded: Any, tokenizer: Any, plan: Plan) -> None:
    embedding = token_embedding(loaded)
    if embedding is None:
        return
    if tokenizer is None:
        raise no_tokenizer(plan.tokenizer)
    faults = vocab.row_faults(tokenizer.get_vocab(), len(embedding.weight))
    if not faults:
        return
    fault = faults[0]
    problem = fault.problem
    if plan.adapters:
        problem += " No adapter holds those rows, and rows that nothing trained give nonsense."
    fix = f"{fault.fix} The tokenizer is from {plan.tokenizer}; TOKENIZER sets another."
    raise Fault(problem, fix, kind=fault.kind)

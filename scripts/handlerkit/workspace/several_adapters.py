"""The adapters of `new --model A --model B`, as one stack in which a request chooses among them."""

import dataclasses
import re
from pathlib import Path

from ..common.loading.decoding import require_one_template
from ..common.source import CHECKPOINT, Source
from ..common.vocab import covering_tokenizer
from ..errors import UsageError
from .trained import Trained

NO_ADAPTER = "none"  # What a request sends for the base alone.


def attach_all(models: list[Trained]) -> Trained:
    """Each of `models` is one adapter on its base. What lies beneath them must be the same."""
    first = models[0]
    named = [model.named[0] for model in models]
    for model in models:
        _require_same_base(first, model)
    shared = [dataclasses.replace(adapter, merge=True) for adapter in first.plan.adapters[:-1]]
    names = _names(named, taken={NO_ADAPTER, *(adapter.name for adapter in shared)})
    adapters = list(shared)
    for model, name in zip(models, names, strict=True):
        adapters.append(dataclasses.replace(model.plan.adapters[-1], name=name, merge=False))

    plan = dataclasses.replace(first.plan, adapters=adapters)
    if not plan.tokenizer_is_named:
        plan = dataclasses.replace(plan, tokenizer=covering_tokenizer(plan.base, plan.parts[1:]))
    require_one_template(plan)
    return Trained(named, plan)


def _require_same_base(first: Trained, model: Trained) -> None:
    [source] = model.named
    if source.weight_files:
        problem = f"{source} is a whole model, and only adapters can share a handler."
        raise UsageError(problem, "Give it a handler of its own.")
    ours, theirs = (" + ".join(map(str, each.plan.parts[:-1])) for each in (first, model))
    if ours != theirs:
        raise UsageError(
            f"{first.named[0]} was trained on {ours}, and {source} on {theirs}.",
            "Give each base a handler of its own. If those are two names of one model, set ADAPTER_BASE_MODEL to it.",
        )


def _names(sources: list[Source], taken: set[str]) -> list[str]:
    """Each is called after its folder or repo. If that leaves a doubt, all get their parent's or owner's name too."""
    for depth in (1, 2):
        names = [_name(source, depth) for source in sources]
        distinct = {name.casefold() for name in names} - taken - {""}
        if len(distinct) == len(names):
            return names
    raise UsageError(
        f"--model gives the adapters the names {names}, but no name may come twice or be one of {sorted(taken)}.",
        "Give each adapter once, or rename its folder.",
    )


def _name(source: Source, depth: int) -> str:
    path = Path(str(source))
    if source.local and CHECKPOINT.fullmatch(path.name):
        path = path.parent
    return re.sub(r"[^\w-]+", "-", "-".join(path.parts[-depth:])).strip("-")

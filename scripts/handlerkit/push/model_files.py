"""The part of a plan that concerns the model's files, which no receipt owns and no push deletes."""

import posixpath
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from ..hub.snapshot import Content, is_same
from ..workspace.bundle import listed
from ..workspace.protected import (
    ADAPTER,
    CARD,
    CONFIGURATION,
    HIDDEN,
    holds_tensors,
    home,
    is_data,
    is_library_config,
    is_part,
    protection,
    trainer_output,
)
from .changes import Choices, Conflict, Plan

INCLUDE = "name it in `include` under `[bundle]` in endpoint.toml"


def place_protected(plan: Plan, path: str, content: Content, choices: Choices, folders: Collection[str]) -> None:
    """Decide about a protected file that is not the handler's own. `folders` are those that hold a model."""
    remote = plan.snapshot.files.get(path)
    if remote and is_same(plan.snapshot, content, remote):
        return
    kind = protection(path)
    state = difference(plan, path)
    may_be_private = _may_be_private(path, choices, folders)
    if kind in (CARD, HIDDEN):
        plan.notes.append(f"{path} is {kind}, which a push never writes. {state}.")
        if remote or path in choices.included:  # A trainer saves a blank card with every model.
            plan.left_behind.append(path)
    elif path in choices.replace and (remote or not may_be_private):  # The flag may name only its folder.
        plan.writes[path] = content
    elif may_be_private:
        plan.notes.append(f"{path} is ignored by git, and may not be a model's. {state}. To push it, {INCLUDE}.")
        plan.left_behind.append(path)
    elif not choices.weights and not (remote and _is_loaded(plan, path, choices)):
        _leave_behind(plan, path, choices)
    elif remote:
        plan.conflicts.append(Conflict(path, f"is {kind}, and the Hub's copy differs.", replaceable=True))
    else:
        plan.writes[path] = content


def difference(plan: Plan, path: str) -> str:
    if path in plan.snapshot.files:
        return "The Hub's copy differs"
    return "The repo does not have it"


def mixtures(plan: Plan, bundle: Mapping[str, Content], choices: Choices, writes: list[str]) -> Iterator[Conflict]:
    """A folder's model changes only if all of it will then be the one in the bundle."""
    paths = {*bundle, *plan.snapshot.files}
    changing = defaultdict(list)
    for path in writes:
        if is_part(path) or (holds_tensors(path) and path in choices.replace):
            changing[home(path, paths)].append(path)

    for path in filter(_makes_the_model, plan.left_behind):
        new = changing.get(home(path, paths))
        if new and _go_together(new, path):
            problem = f"would be left behind, while {listed(new)} would be pushed: parts of two models."
            if path in plan.snapshot.files:
                yield Conflict(path, problem, replaceable=True)
            else:
                yield Conflict(path, f"{problem} Add --weights.")

    only_on_hub = plan.snapshot.files.keys() - bundle.keys() - set(plan.deletes)
    for path in sorted(filter(_makes_the_model, only_on_hub)):
        new = list(filter(is_part, changing.get(home(path, paths), ())))
        if new and _go_together(new, path) and not trainer_output(path, choices.in_use):
            yield Conflict(
                path,
                f"is in the repo but not in the bundle, so it may be of another model than {listed(new)}. "
                "If they belong together, copy it into your folder. If not, delete it on the Hub, or use a new repo.",
            )


def _leave_behind(plan: Plan, path: str, choices: Choices) -> None:
    flag = "--weights"
    if path in plan.snapshot.files:
        flag = shlex.join(["--replace", path])
    problem = f"is {protection(path)}. {difference(plan, path)}."
    if path.endswith(".py") and path not in choices.ignored:  # The handler may import it, and would arrive incomplete.
        plan.conflicts.append(Conflict(path, f"{problem} Push with `{flag}`, rename it, or {INCLUDE}."))
    else:
        plan.notes.append(f"{path} {problem} If the endpoint needs yours, push with `{flag}`.")
        plan.left_behind.append(path)


def _is_loaded(plan: Plan, path: str, choices: Choices) -> bool:
    """Whether the manifest loads it, so that with the Hub's copy the endpoint would not answer as `run` does."""
    return _makes_the_model(path) and posixpath.normpath(home(path, plan.snapshot.files)) in choices.in_use


def _may_be_private(path: str, choices: Choices, folders: Collection[str]) -> bool:
    """People keep a `db_config.json` or a `token.pickle` out of git for what it holds, and weights for their size."""
    if path not in choices.ignored:
        return False
    if protection(path) != CONFIGURATION:
        return is_data(path)
    alone_at_the_top = "/" not in path and "" not in folders
    return alone_at_the_top or not is_library_config(path)


def _makes_the_model(path: str) -> bool:
    return is_part(path) or holds_tensors(path)


def _go_together(new: list[str], other: str) -> bool:
    """An adapter may join its base in one folder, and says nothing about the base's own files."""
    only_an_adapter = all(map(_is_an_adapters, new))
    return not (only_an_adapter and is_part(other) and not _is_an_adapters(other))


def _is_an_adapters(path: str) -> bool:
    return protection(path) == ADAPTER or posixpath.basename(path).startswith("adapter_")

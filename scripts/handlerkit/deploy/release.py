"""What is to run: a handler's manifest, its secrets, and a commit of its repo."""

import tomllib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ..checks.endpoint import API_KEY
from ..common import env, manifest
from ..common.files import decode_text, read_text
from ..common.loading.pins import MODELS_LOCK, parse_pins
from ..errors import Failure
from ..hub import Hub
from ..hub.snapshot import Snapshot, differing
from ..push.state import Push
from ..redact import remember
from ..workspace import Handler
from ..workspace.expected import Example, examples_in
from ..workspace.protected import CARD, HIDDEN, protection
from .record import VARIABLE
from .settings import SOURCE, Settings

MAX_NAMES_SHOWN = 8


def read_secrets(handler: Handler) -> dict[str, str]:
    declared = handler.manifest.deploy
    clashes = sorted(declared.variables.keys() & set(declared.secrets))
    if clashes:
        raise Failure(f"{', '.join(clashes)} is under both `variables` and `secrets` in endpoint.toml.", "Keep one.")
    for name in (VARIABLE, SOURCE):
        if name in (*declared.variables, *declared.secrets):
            raise Failure(f"{name} is where deploy keeps its own record.", "Remove it from endpoint.toml.")
    secrets = {name: env.read(name) or "" for name in declared.secrets}
    remember(*secrets.values(), declared.variables.get(API_KEY))
    missing = [name for name, value in secrets.items() if not value]
    if missing:
        raise Failure(
            f"endpoint.toml names secrets that are not set here: {', '.join(missing)}.",
            "Export each as an environment variable, and deploy again.",
        )
    return secrets


def pushed_commit(hub: Hub, repo: str, revision: str | None) -> Snapshot:
    snapshot = hub.snapshot(repo, revision)
    if snapshot is None:
        raise Failure(f"The Hub has no {repo} that this token can see.", "Push first, with `handlerkit push --create`.")
    if "handler.py" not in snapshot.files:
        raise Failure(f"{repo} has no handler.py at {revision or 'main'}.", "Push first, with `handlerkit push`.")
    return snapshot


def release_of(handler: Handler, snapshot: Snapshot, current: Settings | None) -> Settings:
    assert snapshot.commit
    hardware, declared = handler.manifest.hardware, handler.manifest.deploy
    release = Settings(
        repository=snapshot.repo,
        revision=snapshot.commit,
        task="custom",  # Under any other, the server may decode `inputs` before the handler sees it.
        accelerator=hardware.accelerator,
        instance_type=hardware.instance_type,
        instance_size=hardware.instance_size,
        min_replica=hardware.min_replicas,
        max_replica=hardware.max_replicas,
        scale_to_zero_timeout=None if hardware.min_replicas else hardware.scale_to_zero_minutes,
        env=declared.variables,
        secrets=frozenset(declared.secrets),
    )
    if current is None:
        return release
    release = replace(release, secrets=release.secrets | current.secrets)
    if declares_hardware(handler):
        return release
    # The defaults are for a new endpoint. They must not move an existing one off its GPU.
    return replace(release, **current.hardware)


def declares_hardware(handler: Handler) -> bool:
    if handler.stage and handler.at_stage(None).manifest.stages[handler.stage].hardware:
        return True
    return not handler.plain and "hardware" in tomllib.loads(read_text(handler.folder / manifest.FILENAME))


def unpushed_files(hub: Hub, handler: Handler, snapshot: Snapshot) -> list[str]:
    push = Push(hub, handler.at_stage(None))
    push.look_at(snapshot)
    return sorted([*push.plan.touched, *push.plan.left_behind, *(conflict.path for conflict in push.plan.conflicts)])


def examples_at(hub: Hub, snapshot: Snapshot, *, first_only: bool = False) -> list[Example]:
    def read(path: str) -> bytes:
        return hub.read(snapshot, path)

    if not first_only:
        return examples_in(snapshot.files, read)
    for path in sorted(snapshot.files):  # One by one, since a later file may be broken.
        examples = examples_in([path], read)
        if examples:
            return examples[:1]
    return []


def first_example(hub: Hub, snapshot: Snapshot) -> tuple[str, Any] | None:
    """Its path and body."""
    for example in examples_at(hub, snapshot, first_only=True):
        return example.path, example.body
    return None


def model_differences(hub: Hub, one: Snapshot, other: Snapshot) -> Iterator[str]:
    """What makes the other commit load different weights. Of a source that it does not pin, nothing is known."""
    for path in differing(one.files, other.files):
        in_lfs = any(path in each.files and each.files[path].lfs_sha256 for each in (one, other))
        if in_lfs or protection(path) not in (None, CARD, HIDDEN):
            yield path
    if _model_table(hub, one) != _model_table(hub, other):
        yield f"[model] in {manifest.FILENAME}"
    pins = _pins(hub, one)
    for name, commit in _pins(hub, other).items():
        if pins.get(name) != commit:
            yield f"{name} in {MODELS_LOCK}"


def some(names: list[str]) -> str:
    shown = ", ".join(names[:MAX_NAMES_SHOWN])
    if len(names) <= MAX_NAMES_SHOWN:
        return shown
    return f"{shown} and {len(names) - MAX_NAMES_SHOWN} more"


def _pins(hub: Hub, snapshot: Snapshot) -> dict[str, str]:
    if MODELS_LOCK not in snapshot.files:
        return {}
    try:
        return parse_pins(decode_text(hub.read(snapshot, MODELS_LOCK), MODELS_LOCK))
    except ValueError:
        return {}  # As for a broken manifest.


def _model_table(hub: Hub, snapshot: Snapshot) -> Any:
    if manifest.FILENAME not in snapshot.files:
        return None
    try:
        return tomllib.loads(decode_text(hub.read(snapshot, manifest.FILENAME), manifest.FILENAME)).get("model")
    except ValueError:
        return None  # A broken manifest is a reason to roll back, and must not stand in the way.

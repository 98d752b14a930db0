"""The baked folder appears whole or not at all."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from .. import output
from ..common.errors import Fault
from ..common.formats.bake_record import BAKE_RECORD, read_bake_record
from ..common.manifest import Model
from ..common.source import Source
from ..errors import Failure, UsageError
from ..local.staging import interrupt_on_signals
from ..workspace import Handler, shipped
from ..workspace.baseline import require_current
from ..workspace.bundle import build_bundle
from ..workspace.environment import announce_demo, handler_environ, require_packages, run_python
from ..workspace.handlers import real_path

CHILD = Path(__file__).parent / "child"


def require_new(out: Path, handler: Handler) -> None:
    is_empty_folder = out.is_dir() and not any(out.iterdir())
    if out.is_symlink() or (out.exists() and not is_empty_folder):
        problem = f"{out} already exists, and bake will not overwrite it."
        raise Failure(problem, "Give --out a new folder.", kind="folder-taken")
    if real_path(out).is_relative_to(handler.folder):
        problem = f"{out} is inside {handler.name}'s folder, so it would join the bundle."
        raise Failure(problem, "Give --out another.", kind="inside-bundle")


def require_baked(out: Path) -> None:
    if not out.is_dir() or not read_bake_record(Source(location=str(out), role="The folder", fix="--out")):
        problem = f"{out} has no {BAKE_RECORD}, so it is not a baked model."
        raise Failure(problem, "Leave out --upload-only to bake one.", kind="not-baked")


def bake(handler: Handler, model: Model, out: Path, *, demo: bool, dtype: str | None, merge: Sequence[str]) -> None:
    _require_adapters(handler, model, merge)
    require_packages(handler, {"HANDLER_RUNTIME": "auto"})
    environ = _environ(handler, demo)
    if demo:
        announce_demo(handler)
    out.parent.mkdir(parents=True, exist_ok=True)
    # Beside the folder, since a rename is atomic only within one file system.
    with interrupt_on_signals(), tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.baking-") as scratch:
        draft = Path(scratch, "model")
        order = handler.folder, draft, dtype, list(merge), model.name
        search = [CHILD, handler.common.parent]
        run_python(CHILD / "bake_job.py", "main", *order, search=search, what="The bake", environ=environ)
        require_new(out, handler)
        if out.is_dir():
            out.rmdir()
        draft.rename(out)


def _environ(handler: Handler, demo: bool) -> dict[str, str]:
    """The variables with which the child plans the stack as start-up does."""
    environ = handler_environ(handler, demo=demo)
    try:
        environ |= shipped.stack_variables(build_bundle(handler), environ)
    except (Fault, Failure) as error:  # Such as for a secret that only the endpoint has, and that a bake does not need.
        output.note(f"warning: The variables alone select the weights, since the settings were not read. {error}")
    return environ


def find_stack(handler: Handler, name: str) -> Model:
    """`[models.NAME]`, or with no name `[model]`."""
    require_current(handler)
    model = handler.manifest.models[name] if name else handler.manifest.model
    if model is None:
        problem = f"{handler.name} has no [model] table in an endpoint.toml, so there is no stack to bake."
        raise Failure(problem, "Declare its base and adapters there, or name another with --model.", kind="no-stack")
    if model.auto_class == "custom":
        problem = f"{handler.name} loads its weights with its own code, so there is no stack to bake."
        raise Failure(problem, "Serve its checkpoint as it is.", kind="no-stack")
    return model


def _require_adapters(handler: Handler, model: Model, merge: Sequence[str]) -> None:
    names = [adapter.name for adapter in model.adapters]
    for name in merge:
        if name not in names:
            raise UsageError(f"{handler.name} has no adapter {name!r}.", f"Its adapters: {', '.join(names) or 'none'}.")

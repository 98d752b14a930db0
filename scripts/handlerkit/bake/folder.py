"""The baked folder appears whole or not at all."""

import json
import os
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..common.source import Source
from ..common.sources import BAKE_RECORD, read_bake_record
from ..errors import Failure, UsageError
from ..workspace import Handler
from ..workspace.environment import announce_demo, handler_environ, require_packages, run_python

CHILD = Path(__file__).parent / "child"


def require_new(out: Path, handler: Handler) -> None:
    if out.is_symlink() or (out.exists() and (not out.is_dir() or any(out.iterdir()))):
        raise Failure(f"{out} already exists, and bake will not overwrite it. Give --out a new folder.")
    if out.resolve().is_relative_to(handler.folder):
        raise Failure(f"{out} is inside {handler.name}'s folder, so it would join the bundle. Give --out another.")


def require_baked(out: Path) -> None:
    if not out.is_dir() or not read_bake_record(Source(location=str(out), role="The folder", fix="--out")):
        raise Failure(f"{out} has no {BAKE_RECORD}, so it is not a baked model. Leave out --upload-only to bake one.")


def bake(handler: Handler, out: Path, *, demo: bool, dtype: str | None, merge: Sequence[str]) -> None:
    _require_stack(handler, merge)
    require_packages(handler, {"HANDLER_RUNTIME": "auto"})
    environ = handler_environ(handler, demo=demo)
    if demo:
        announce_demo(handler)
    out.parent.mkdir(parents=True, exist_ok=True)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that a cancelled job cleans up too.
    try:
        # Beside the folder, since a rename is atomic only within one file system.
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.baking-") as scratch:
            draft, job = Path(scratch, "model"), Path(scratch, "job.json")
            variables = {name: value for name, value in environ.items() if os.environ.get(name) != value}
            order = {"handler": str(handler.folder), "out": str(draft), "dtype": dtype, "merge": list(merge)}
            job.write_text(json.dumps(order | {"variables": variables}))
            run_python("import bake_job; bake_job.main()", job, search=[CHILD, handler.common.parent], what="The bake")
            require_new(out, handler)
            if out.is_dir():
                out.rmdir()
            draft.rename(out)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _require_stack(handler: Handler, merge: Sequence[str]) -> None:
    model = handler.manifest.model
    if model is None:
        raise Failure(f"{handler.name} has no [model] table in an endpoint.toml, so there is no stack to bake.")
    if model.auto_class == "custom":
        raise Failure(f"{handler.name} loads its weights with its own code, so there is no stack to bake.")
    names = [adapter.name for adapter in model.adapters]
    if unknown := [name for name in merge if name not in names]:
        raise UsageError(f"{handler.name} has no adapter {unknown[0]!r}. Its adapters: {', '.join(names) or 'none'}.")

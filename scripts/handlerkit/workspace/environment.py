"""The environment in which a handler's code runs on this machine: its variables, packages and demo stand-in."""

import hashlib
import json
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import output
from ..common import env, machine
from ..common.hosting import runtime
from ..common.hosting.child import Process
from ..errors import Failure
from .handlers import Handler, find_root, real_path


def handler_environ(
    handler: Handler, *, demo: bool = False, variables: Mapping[str, str] | None = None
) -> dict[str, str]:
    """From lowest to highest: the manifest's variables, this process's, the demo's, and `variables`."""
    environ = {**handler.manifest.deploy.variables, **os.environ}
    if demo:
        environ |= demo_variables(handler)
    # The endpoint has only the bundle, so an import that works through the workspace must fail here too.
    root = find_root(handler.folder) or handler.folder
    entries = [real_path(Path(each)) for each in environ.pop("PYTHONPATH", "").split(os.pathsep) if each]
    kept = [str(each) for each in entries if each not in (root, root / "scripts", handler.folder)]
    if kept:
        environ["PYTHONPATH"] = os.pathsep.join(kept)
    return environ | dict(variables or {})


def announce_demo(handler: Handler) -> None:
    output.note(f"Demo: {handler.manifest.demo.note or 'the manifest has no note on the stand-in.'}")


def require_packages(handler: Handler, variables: Mapping[str, str] | None = None) -> None:
    """Stop with the command that installs what the handler needs, unless HANDLER_RUNTIME says where to load it."""
    if env.read("HANDLER_RUNTIME", {**os.environ, **(variables or {})}) in ("host", "private"):
        return
    packages = handler.manifest.runtime.packages
    unmet = runtime.unmet(packages)
    if unmet:
        raise Failure(
            f"{handler.name} needs packages that are missing here or have another version: {', '.join(unmet)}.",
            f"Install them with `handlerkit install`, which runs:\n  {install_command(packages)}",
        )


def install_command(arguments: list[str]) -> str:
    command = [sys.executable, "-m", "uv", "pip", "install", *arguments]
    unmet = runtime.unmet(["torch", *(each for each in arguments if each.lower().startswith("torch"))])
    if unmet:  # Else PyTorch's own index, which a mirror may not serve, is not needed.
        command += ["--torch-backend", "auto"]  # The build for the CPU, unless uv finds a GPU's driver.
    return shlex.join(command)


def demo_variables(handler: Handler) -> dict[str, str]:
    """The variables that select the stand-in. A `demo.py` is run once, and its weights are cached."""
    variables = dict(handler.manifest.demo.variables)
    if not handler.plain and (handler.folder / "demo.py").is_file():
        variables |= _built_demo(handler)
    return variables


def run_python(
    script: Path, name: str, *arguments: object, search: list[Path], what: str, environ: Mapping[str, str] = os.environ
) -> Any:
    """Call a function that imports a handler's modules, which this process must not. Its output goes to the log."""
    paths = os.pathsep.join(map(str, search))
    try:
        with Process({**environ, "PYTHONPATH": paths, "PYTHONDONTWRITEBYTECODE": "1"}) as process:
            return process.call(script, name, *arguments)
    except (ValueError, RuntimeError) as error:
        raise Failure(f"{what} failed: {error}") from None


def _built_demo(handler: Handler) -> dict[str, Any]:
    inputs = [handler.folder / "demo.py", handler.folder / "endpoint.toml"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:16]
    folder = machine.cache_folder("demo") / f"{handler.name}-{digest}"
    if not folder.is_dir():
        require_packages(handler)
        output.note(f"Building the stand-in for {handler.name} in {folder}")
        _build_demo(handler, folder)
    return json.loads((folder / "variables.json").read_text())


def _build_demo(handler: Handler, folder: Path) -> None:
    draft = Path(tempfile.mkdtemp(dir=folder.parent, prefix=".draft-"))
    try:
        search = [handler.folder, handler.common.parent]
        variables = run_python(handler.folder / "demo.py", "build", draft, search=search, what="demo.py")
        (draft / "variables.json").write_text(json.dumps(variables))
        for record in draft.rglob("*.json"):  # Paths into the draft must follow it to its final name.
            data = record.read_bytes()
            if draft.name.encode() in data:
                record.write_bytes(data.replace(draft.name.encode(), folder.name.encode()))
        draft.rename(folder)
    except OSError:
        if not folder.is_dir():  # Otherwise another process finished first.
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)

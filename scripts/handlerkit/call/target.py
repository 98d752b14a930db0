"""A fingerprint of what answers a run: its code, weights and variables. A journal resumes only while it is the same."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import InferenceEndpoint
from huggingface_hub.utils.tqdm import disable_progress_bars

from ..common import env
from ..common.errors import Fault
from ..common.model_variables import variable_names
from ..common.source import Source, read_pins
from ..workspace import Handler, shipped
from ..workspace.bundle import Bundle, build_bundle
from ..workspace.environment import handler_environ
from ..workspace.outputs import is_output
from ..workspace.selection import walk
from ..workspace.shipped import describe

BUNDLE, WEIGHTS, VARIABLES = "the bundle", "the weights or data", "the variables"
READ_UP_TO_BYTES = 2**20  # A larger file is known by its size and its time, since weights take minutes to read.
_QUOTED_NAME = re.compile(rb"""["'](\w+)["']""")
# Local paths, credentials and the time limit. None of them changes a finished reply.
_IMMATERIAL = re.compile(
    r"PATH|HOME|TMPDIR|PYTHON\w*|(XDG|UV|HF_HUB)_\w+|(HANDLER|HF_XET)_CACHE|HF_HOME|OMP_NUM_THREADS"
    r"|HF_(READ_)?TOKEN|API_KEY|REQUEST_TIME_LIMIT"
)


@dataclass(frozen=True)
class Target:
    """What answers a run's requests. Replies of another target are not resumed."""

    label: str  # For messages. It holds no password or key.
    digests: dict[str, str] = field(default_factory=dict)  # Keyed by BUNDLE, WEIGHTS and VARIABLES.


def endpoint_target(label: str, endpoint: InferenceEndpoint | None) -> Target:
    """A plain URL has only its label. Secrets are left out, since the API does not return their values."""
    if endpoint is None:
        return Target(label)
    model = endpoint.raw.get("model", {})
    variables = {name: value for name, value in (model.get("env") or {}).items() if not _IMMATERIAL.fullmatch(name)}
    code = [model.get(key) for key in ("repository", "revision", "task", "image", "command", "args")]
    return Target(label, {BUNDLE: _digest(code), VARIABLES: _slow_digest(variables, endpoint.name)})


def local_target(handler: Handler, *, demo: bool, inputs: Iterable[Path]) -> Target:
    """`inputs` may lie in the handler's folder, and are free to change."""
    bundle = build_bundle(handler)
    spared = {path.resolve() for path in inputs}
    environ = handler_environ(handler, demo=demo)
    variables = {name: env.read(name, environ) or "" for name in _variable_names(bundle, environ)}
    paths = {name: path for name, value in variables.items() if (path := _local_path(value, handler))}
    sources = [source for model in handler.manifest.stacks for source in model.sources]
    folders = [_local_path(source, handler) for source in sources if source != "."]  # That one is the bundle.
    outside = _with_bases([*paths.values(), *folders], handler)
    weights = [_stamps(_files_at(path), spared) for path in outside]
    commits = _unpinned_commits(bundle, environ | {name: str(path) for name, path in paths.items()})
    digests = {
        BUNDLE: _digest(_stamps(bundle.files, spared)),
        WEIGHTS: _digest([weights, commits]),
        VARIABLES: _slow_digest({name: value for name, value in variables.items() if value}, handler.name),
    }
    name = f"{handler.name}'s stand-in" if demo else handler.name
    return Target(f"{name} on this machine", digests)


def _variable_names(bundle: Bundle, environ: Mapping[str, str]) -> list[str]:
    """The set variables that the handler declares, or whose names appear quoted in its code or manifest."""
    deploy = bundle.handler.manifest.deploy
    names = {*deploy.variables, *deploy.secrets}
    for model in bundle.handler.manifest.stacks:
        names.update(variable_names(model))
    for name, path in bundle.files.items():
        if name.endswith((".py", ".toml")):
            names.update(map(os.fsdecode, _QUOTED_NAME.findall(path.read_bytes())))
    interface = describe(bundle.handler)
    if interface:
        for name, setting in interface["settings"].items():
            names.update([name, *map(str.upper, setting.get("x-aliases", []))])
        names.update(each.get("x-env") for each in interface["request"]["properties"].values())
    return sorted(name for name in names & environ.keys() if not _IMMATERIAL.fullmatch(name))


def _local_path(value: str, handler: Handler) -> Path | None:
    """The file or folder outside the bundle that a value names. One such as / or . names no data in particular."""
    path = Path(os.path.abspath(os.path.expanduser(value)))
    holds_everything = any(each.is_relative_to(path) for each in (handler.folder, Path(tempfile.gettempdir())))
    if value and os.path.exists(path) and not holds_everything:
        return path
    return None


def _with_bases(paths: Iterable[Path | None], handler: Handler) -> list[Path]:
    """Adds the local base that each adapter's config names."""
    found = [handler.folder, *filter(None, paths)]
    for path in found:
        with suppress(OSError, ValueError, LookupError, TypeError):
            config = json.loads((path / "adapter_config.json").read_bytes())
            base = _local_path(config["base_model_name_or_path"], handler)
            if base and base not in found:
                found.append(base)
    return found[1:]


def _files_at(path: Path) -> dict[str, Path]:
    if not path.is_dir():
        return {"": path}
    return {name: path / name for name in sorted(walk(path))}


def _stamps(files: Mapping[str, Path], spared: set[Path]) -> dict[str, Any]:
    stamps: dict[str, Any] = {}
    for name, path in files.items():
        real = Path(os.path.realpath(path))
        if is_output(path) or not spared.isdisjoint([real, *real.parents]):
            continue
        if not (os.path.isfile(real) and os.access(real, os.R_OK)):
            stamps[name] = str(real)
        elif real.stat().st_size > READ_UP_TO_BYTES:
            stamps[name] = [real.stat().st_size, real.stat().st_mtime_ns]
        else:
            stamps[name] = hashlib.sha256(real.read_bytes()).hexdigest()
    return stamps


def _unpinned_commits(bundle: Bundle, environ: Mapping[str, str]) -> dict[str, str | None]:
    """A pinned model's commit is in the bundle. Start-up reports a model that cannot be read."""
    commits: dict[str, str | None] = {}
    if not shipped.loads_through_common(bundle.files):
        return commits
    folder = bundle.handler.folder
    with suppress(Fault), disable_progress_bars():
        for name in shipped.survey(bundle, folder, environ).unpinned(read_pins(folder)):
            with suppress(Fault):
                commits[name] = Source.parse(name, folder, environ, role="The model", fix="its source").commit
    return commits


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _slow_digest(variables: Mapping[str, str], salt: str) -> str:
    """A value may be a secret, so it is stored as a password would be."""
    text = json.dumps(variables, sort_keys=True)
    return hashlib.pbkdf2_hmac("sha256", text.encode(), salt.encode(), 600_000).hex()[:16]

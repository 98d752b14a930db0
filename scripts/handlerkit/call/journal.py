"""The record beside `--out`, from which an interrupted run goes on. The output is a view of it, written by every run.

Each line is one of these, and a later one overrules an earlier:

    {"format": 2, "target": ..., "digests": ..., "input": ...}    who answers, and from which file
    {"key": ..., "reply": ...}     filed under what was asked, so that the input may be edited between runs
    {"key": ..., "shown": false}   that reply has left the output, or with `true` is back

Format 1 has no digests, no input and no `shown`.
"""

import hashlib
import json
import os
import re
import sqlite3
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import InferenceEndpoint
from huggingface_hub.utils.tqdm import disable_progress_bars

from ..common import env
from ..common.errors import Fault, require_format
from ..common.source import Source, read_pins
from ..errors import Failure
from ..workspace import Handler, shipped
from ..workspace.bundle import Bundle, build_bundle
from ..workspace.environment import handler_environ
from ..workspace.expected import why_unfinished
from ..workspace.outputs import JOURNAL_START, is_output, journal_of
from ..workspace.selection import walk
from ..workspace.shipped import describe

FORMAT = 2
_SCHEMA = """
CREATE TABLE replies (key TEXT PRIMARY KEY, start INTEGER, shown INTEGER DEFAULT 1, wanted INTEGER DEFAULT 0);
CREATE TABLE requests (fingerprint TEXT PRIMARY KEY, occurrences INTEGER);
"""
BUNDLE, WEIGHTS, VARIABLES = "the bundle", "the weights or data", "the variables"
READ_UP_TO_BYTES = 2**20  # A larger file is known by its size and its time, since weights take minutes to read.
_QUOTED_NAME = re.compile(rb"""["'](\w+)["']""")
# They say where things are on this machine, who asks, and how long a reply may take. None changes a finished one.
_IMMATERIAL = re.compile(
    r"PATH|HOME|TMPDIR|PYTHON\w*|(XDG|UV|HF_HUB)_\w+|(HANDLER|HF_XET)_CACHE|HF_HOME|OMP_NUM_THREADS"
    r"|HF_(READ_)?TOKEN|API_KEY|REQUEST_TIME_LIMIT"
)


@dataclass(frozen=True)
class Target:
    """What answers a run's requests. Replies of another target are not resumed."""

    label: str  # For messages. It holds no password or key.
    digests: dict[str, str] = field(default_factory=dict)  # By what a message calls each.


class Journal:
    """Any thread may `add` a reply. All else is about the replies of earlier runs, and for one thread."""

    def __init__(self, out: Path) -> None:
        self._out, self._path = out, journal_of(out)
        self._header: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._file = self._path.open("a+b")
        self._index = sqlite3.connect("")  # In a temporary file, so that a run of any length needs the same memory.
        self._index.executescript(_SCHEMA)
        try:
            self._claim()
            self._read()
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return self._count("1")

    def __contains__(self, key: str) -> bool:
        return bool(self._count("key = ?", key))

    def __getitem__(self, key: str) -> Any:
        [start] = self._index.execute("SELECT start FROM replies WHERE key = ?", [key]).fetchone()
        with self._lock:
            self._file.seek(start)
            return json.loads(self._file.readline())["reply"]

    def replies(self) -> Iterator[Any]:
        for (key,) in self._index.execute("SELECT key FROM replies"):
            yield self[key]

    def want(self, fingerprint: str) -> str:
        """The key for one of this run's requests. Equal ones are numbered, so that each gets its own sample."""
        row = self._index.execute("SELECT occurrences FROM requests WHERE fingerprint = ?", [fingerprint]).fetchone()
        occurrence = row[0] + 1 if row else 1
        self._index.execute("REPLACE INTO requests VALUES (?, ?)", [fingerprint, occurrence])
        key = f"{fingerprint}-{occurrence}"
        self._index.execute("UPDATE replies SET wanted = 1 WHERE key = ?", [key])
        return key

    def require_same_target(self, target: Target) -> None:
        digests = self._header.get("digests", {})
        changed = [part for part, digest in target.digests.items() if digests.get(part) != digest]
        label = self._header.get("target")
        if not len(self) or (label == target.label and not changed):
            return
        problem = f"{self._out} holds replies from {label}"
        if changed and "digests" not in self._header:
            problem += ", and the earlier handlerkit that wrote them did not record the weights and variables."
        elif label != target.label:
            problem += f", but this is {target.label}."
        else:
            problem += f", of which this has changed: {', '.join(changed)}."
        fix = "Add --restart to send every line again, or --resume to keep those replies."
        raise Failure(problem, fix, kind="stale")

    def require_same_input(self, source: str | None) -> None:
        """An edit leaves most of a file's requests. `source` is None for standard input, which may be anything."""
        dropped, kept = self._count("shown AND NOT wanted"), self._count("shown AND wanted")
        same_file = source is not None and self._header.get("input", source) == source
        if dropped > (max(kept, 1) if same_file else 0):
            problem = f"{self._out} holds {dropped:,} replies to requests that are not in this input."
            fix = "Choose another --out. To drop them, add --resume, which keeps the others, or --restart."
            raise Failure(problem, fix, kind="other-input")

    def clear(self) -> None:
        self._file.truncate(0)
        self._index.execute("DELETE FROM replies")
        self._header = {}

    def begin(self, target: Target, source: str | None) -> None:
        header = {"format": FORMAT, "target": target.label, "digests": target.digests, "input": source}
        if header != self._header:
            self._append(header)

    def add(self, key: str, reply: Any) -> None:
        self._append({"key": key, "reply": reply})

    def finish(self) -> None:
        """The output now holds the wanted replies, and no others."""
        for key, wanted in self._index.execute("SELECT key, wanted FROM replies WHERE shown != wanted"):
            self._append({"key": key, "shown": bool(wanted)})

    def close(self) -> None:
        with self._lock:
            self._file.close()
        self._index.close()

    def _count(self, condition: str, *values: str) -> int:
        return self._index.execute(f"SELECT count(*) FROM replies WHERE {condition}", values).fetchone()[0]

    def _claim(self) -> None:
        self._file.seek(0)
        if not JOURNAL_START.startswith(self._file.read(len(JOURNAL_START))):
            raise Failure(f"{self._path} exists, and is no journal.", "Choose another --out.", kind="not-ours")
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                problem = f"Another call is writing {self._out}."
                raise Failure(problem, "Wait for it, or choose another --out.") from None

    def _read(self) -> None:
        start = self._file.seek(0)
        for line in self._file:
            if not line.endswith(b"\n"):  # The run was killed in mid-write.
                break
            with suppress(ValueError, LookupError, TypeError):  # A damaged line costs one request, sent again.
                self._note(json.loads(line), start)
            start += len(line)
        self._file.truncate(start)

    def _note(self, record: Any, start: int) -> None:
        if "format" in record:
            fix = "Upgrade handlerkit, or choose another --out."
            require_format(self._path, record["format"], FORMAT, fix, error=Failure)
            self._header = dict(record)
        elif "shown" in record:
            self._index.execute(
                "UPDATE replies SET shown = ? WHERE key = ?", [bool(record["shown"]), str(record["key"])]
            )
        elif not why_unfinished(record["reply"]):  # Format 1 holds those too.
            self._index.execute("REPLACE INTO replies (key, start) VALUES (?, ?)", [str(record["key"]), start])

    def _append(self, record: dict[str, Any]) -> None:
        with self._lock:
            self._file.seek(0, os.SEEK_END)
            self._file.write(json.dumps(record).encode() + b"\n")
            self._file.flush()


def endpoint_target(label: str, endpoint: InferenceEndpoint | None) -> Target:
    """Of a plain URL nothing more is known, and the API tells no secret's value."""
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
    model = handler.manifest.model
    sources = [model.base, model.tokenizer, *(adapter.source for adapter in model.adapters)] if model else []
    outside = _with_bases([*paths.values(), *(_local_path(source or "", handler) for source in sources)], handler)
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
    """Those that are set, of those that the handler declares, or that its code or manifest spells out."""
    deploy = bundle.handler.manifest.deploy
    names = {*deploy.variables, *deploy.secrets}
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
    """An adapter's config may name a folder in its turn."""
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

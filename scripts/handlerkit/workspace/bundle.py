"""A bundle: the handler's folder, plus what it imports of `common/`, and the server if it has chosen ours."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from .. import output
from ..common import manifest
from ..common.hosting import runtime
from ..errors import Failure
from . import own_server
from .baseline import require_current
from .git import ignored_files
from .handlers import Handler, find_root, real_path
from .imports import vendored
from .outputs import is_output
from .protected import LFS_ABOVE_BYTES, protection
from .selection import DEMO, Patterns, how_to_name, walk

LINK_ABOVE_BYTES = 8 * 2**20
MOST_NAMES_SHOWN = 10


@dataclass(frozen=True)
class Bundle:
    """`files` holds an ignored file only if it is protected or large: local weights stand in for the repo's."""

    handler: Handler
    files: dict[str, Path]  # Each path in the repo, sorted, and the file that holds its bytes.
    ignored: set[str] = field(default_factory=set)  # By git, and named by neither `include` nor `exclude`.
    included: set[str] = field(default_factory=set)
    named: set[str] = field(default_factory=set)  # Those of `included` matched by more than a bare wildcard.
    spelt_out: set[str] = field(default_factory=set)  # Those of `included` that it lists by exact name.
    outputs: set[str] = field(default_factory=set)  # Replies and journals, which hold the users' data.
    excluded: set[str] = field(default_factory=set)
    special: set[str] = field(default_factory=set)  # Pipes, sockets and devices, which have no bytes to ship.
    for_server: set[str] = field(default_factory=set)  # Those of `files` that only our server needs.

    def handler_uses(self, name: str) -> bool:
        """Whether a module of `common/` is there for the handler's own code."""
        return name in self.files and name not in self.for_server

    def published(self) -> Self:
        """The bundle as it may leave this machine."""
        return replace(self, files={name: path for name, path in self.files.items() if name not in self.ignored})

    def omissions(self) -> Iterator[tuple[str, str]]:
        """What was left out that the user did not name, each with what to do about it."""
        ignored = sorted(self.ignored - self.files.keys())
        if ignored:
            edit = how_to_name(self.handler, ignored[0], "include")
            yield f"Left out what git ignores: {listed(ignored)}.", f"To ship {ignored[0]}, {edit}."
        if self.outputs:
            outputs = sorted(self.outputs)
            edit = how_to_name(self.handler, outputs[0], "include")
            yield f"Left out the tool's own outputs: {listed(outputs)}.", f"To ship {outputs[0]}, {edit}."
        if self.special:
            yield f"Left out what is not a regular file: {listed(sorted(self.special))}.", ""

    def announce_omissions(self) -> None:
        for problem, fix in self.omissions():
            output.note(f"{self.handler.name}: {problem} {fix}".rstrip())

    def write(self, out: Path, *, link_large_files: bool = False) -> None:
        for name, source in self.files.items():
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            if link_large_files and source.stat().st_size > LINK_ABOVE_BYTES:
                (out / name).symlink_to(source)
            else:
                shutil.copyfile(source, out / name)

    @contextmanager
    def staged(self, *, quiet: bool = False) -> Iterator[Path]:
        """The bundle in a temporary folder, from which the workspace cannot be seen."""
        if not quiet:
            self.announce_omissions()
        with tempfile.TemporaryDirectory(prefix=f"handlerkit-{self.handler.name}-") as folder:
            self.write(Path(folder), link_large_files=True)
            yield Path(folder)


def build_bundle(handler: Handler, *, with_server: bool = False) -> Bundle:
    """`with_server` adds the server even if the handler has not chosen it."""
    require_current(handler)
    bundle = Bundle(handler, {})
    patterns = Patterns(handler)
    _add_own_files(bundle, patterns)
    _add_common(bundle, patterns, bundle.published().files)
    _require_essentials(bundle)
    if with_server or own_server.is_chosen(handler):
        _add_server(bundle, patterns)
    return replace(bundle, files=dict(sorted(bundle.files.items())))


def build_for_publishing(handler: Handler) -> Bundle:
    """Unlike `build_bundle`, it refuses a broken manifest, whose `exclude` is unknown."""
    bundle = build_bundle(handler)
    manifest.load_manifest(handler.folder)
    if "handler.py" not in bundle.files:
        raise Failure(f"{handler.folder} has no handler.py.", "Add one that defines EndpointHandler.")
    if own_server.is_chosen(handler):
        own_server.require_lock(handler)
    return bundle


def _add_own_files(bundle: Bundle, patterns: Patterns) -> None:
    folder = bundle.handler.folder
    names = set(walk(folder))
    if not (bundle.handler.plain or patterns.includes(DEMO)):
        names.discard(DEMO)
    _add(bundle, patterns, folder, names, ignored_files(folder, names, "handler.py"))
    for name in list(bundle.files):
        _require_link_inside(bundle, name, folder)


def _add_server(bundle: Bundle, patterns: Patterns) -> None:
    launcher = own_server.find_launcher(bundle.handler, bundle.published().files)
    before = set(bundle.files)
    needed = _add_common(bundle, patterns, {own_server.ENTRY: launcher})
    # With this, a folder that `build` wrote can be bundled again.
    _add(bundle, patterns, bundle.handler.common.parent, [f"common/{own_server.LAUNCHER}"], set())
    _require_shipped(bundle, [runtime.SERVER_LOCK, *(name for name in sorted(needed) if name.endswith(".py"))])
    bundle.files[own_server.ENTRY] = launcher
    bundle.ignored.discard(own_server.ENTRY)  # That was about the author's file of this name.
    bundle.excluded.discard(own_server.ENTRY)
    bundle.for_server.update(bundle.files.keys() - before)


def _add_common(bundle: Bundle, patterns: Patterns, importers: Mapping[str, Path]) -> set[str]:
    """Returns the names of what those files import, shipped or not."""
    root = bundle.handler.common.parent
    if root == bundle.handler.folder:  # It is among the handler's own files.
        return set()
    sources = {name: path for name, path in importers.items() if name.endswith(".py")}
    names = vendored(sources, root)
    ignored = set()
    if names and root == find_root(bundle.handler.folder):  # The user's git rules do not apply to the tool's copy.
        inside = [name.removeprefix("common/") for name in names]
        ignored = {f"common/{name}" for name in ignored_files(root / "common", inside, "__init__.py")}
    _add(bundle, patterns, root, names, ignored)
    for name in sorted(names & bundle.files.keys()):
        if not name.endswith(".py"):  # A module may be a link to anywhere, since an import asked for it by name.
            _require_link_inside(bundle, name, root)
    return names


def _add(bundle: Bundle, patterns: Patterns, root: Path, names: Iterable[str], ignored: set[str]) -> None:
    for name in sorted(names):
        path = root / name
        if patterns.excludes(name):
            bundle.excluded.add(name)
            continue
        if patterns.includes(name) and patterns.spells_out(name):
            bundle.spelt_out.add(name)
        elif is_output(path):
            bundle.outputs.add(name)
            continue
        if patterns.includes(name):
            bundle.included.add(name)
            if patterns.names(name):
                bundle.named.add(name)
        elif name in ignored:
            bundle.ignored.add(name)
            if _is_local_weights(name, path):
                bundle.files[name] = path
            continue
        _require_readable(bundle.handler, name, path)
        if path.is_file():
            bundle.files[name] = path
        else:
            bundle.special.add(name)


def _is_local_weights(name: str, path: Path) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    return bool(protection(name)) or path.stat().st_size > LFS_ABOVE_BYTES


def _require_readable(handler: Handler, name: str, path: Path) -> None:
    if os.path.islink(path) and not os.path.isfile(path):
        raise Failure(
            f"{path} is a link to {os.readlink(path)}, which does not lead to a file.",
            f"Replace it with a copy, remove it, or {how_to_name(handler, name, 'exclude')}.",
            kind="bad-link",
        )
    if name.endswith("/") or not os.access(path, os.R_OK):
        raise Failure(
            f"{path} cannot be read.",
            f"Correct its permissions, or {how_to_name(handler, name, 'exclude')}.",
            kind="unreadable",
        )


def _require_link_inside(bundle: Bundle, name: str, root: Path) -> None:
    """Otherwise a link could publish a file that was left out."""
    link = bundle.files[name]
    if not link.is_symlink() or name in bundle.ignored or _is_cached_download(link):
        return
    target = real_path(link)
    root = real_path(root)
    if target.is_relative_to(root):
        target_name = target.relative_to(root).as_posix()
        if target_name in bundle.files and (target_name not in bundle.ignored or protection(name)):
            return
    raise Failure(
        f"{link} is a link to {target}, which is not a file of the bundle.",
        "Replace it with a copy, or remove it.",
        kind="bad-link",
    )


def _is_cached_download(link: Path) -> bool:
    """A snapshot in the Hub client's cache is all links, into `blobs/` beside its `snapshots/`."""
    target = real_path(link)
    return target.parent.name == "blobs" and link.is_relative_to(target.parent.parent / "snapshots")


def _require_essentials(bundle: Bundle) -> None:
    essentials = ["handler.py"]
    if "common/manifest.py" in bundle.files:  # Without its manifest, the endpoint would start on the defaults.
        essentials.append(manifest.FILENAME)
    _require_shipped(bundle, essentials)


def _require_shipped(bundle: Bundle, essentials: list[str]) -> None:
    for name in essentials:
        if name in bundle.excluded:
            problem = f"bundle.exclude matches {name}, which the endpoint needs."
            raise Failure(problem, "Narrow the pattern.", kind="essential")
        if name in bundle.ignored:
            fix = f"Remove that rule, or {how_to_name(bundle.handler, name, 'include')}."
            raise Failure(f"Git ignores {name}, which the endpoint needs.", fix, kind="essential")


def listed(names: list[str]) -> str:
    shown = ", ".join(names[:MOST_NAMES_SHOWN])
    if len(names) > MOST_NAMES_SHOWN:
        return f"{shown} and {len(names) - MOST_NAMES_SHOWN} more"
    return shown

"""A bundle: the handler's folder, plus the modules of `common/` that it imports."""

import ast
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import lru_cache
from pathlib import Path

from ..errors import Failure
from .handlers import Handler

NEVER_SHIPPED = (".*", "__pycache__", "*.py[co]", "*.env", "*.egg-info", "node_modules", "*~", "Thumbs.db")
LINK_ABOVE_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Bundle:
    handler: Handler
    files: dict[str, Path]  # Each path in the repo, sorted, and the file that holds its bytes.

    def write(self, out: Path, *, link_large_files: bool = False) -> None:
        for name, source in self.files.items():
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            if link_large_files and source.stat().st_size > LINK_ABOVE_BYTES:
                (out / name).symlink_to(source)
            else:
                shutil.copyfile(source, out / name)

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """The bundle in a temporary folder, from which the workspace cannot be seen."""
        with tempfile.TemporaryDirectory(prefix=f"handlerkit-{self.handler.name}-") as folder:
            self.write(Path(folder), link_large_files=True)
            yield Path(folder)


def build_bundle(handler: Handler) -> Bundle:
    files = dict(_own_files(handler))
    if handler.common.parent != handler.folder:
        sources = [path for name, path in files.items() if name.endswith(".py")]
        files |= {f"common/{path.name}": path for path in _vendored(sources, handler.common)}
    return Bundle(handler, dict(sorted(files.items())))


def _own_files(handler: Handler) -> Iterator[tuple[str, Path]]:
    def shipped(path: Path) -> bool:
        return not any(fnmatch(path.name, pattern) for pattern in NEVER_SHIPPED) and not (path / "pyvenv.cfg").exists()

    for parent, folders, names in os.walk(handler.folder):
        folders[:] = [name for name in folders if shipped(Path(parent, name))]
        for path in filter(shipped, (Path(parent, name) for name in [*folders, *names])):
            name = path.relative_to(handler.folder).as_posix()
            if path.is_symlink() and not _is_cached_download(path):
                _require_link_inside(path, handler.folder)
            if path.is_file() and (handler.plain or name != "demo.py"):
                yield name, path


def _is_cached_download(link: Path) -> bool:
    """A snapshot in the Hub client's cache is all links, into `blobs/` beside its `snapshots/`."""
    target = link.resolve()
    return target.parent.name == "blobs" and link.is_relative_to(target.parent.parent / "snapshots")


def _require_link_inside(link: Path, folder: Path) -> None:
    target = link.resolve()
    inside = target.is_file() and target.is_relative_to(folder)
    if not inside or any(fnmatch(part, each) for part in target.relative_to(folder).parts for each in NEVER_SHIPPED):
        raise Failure(
            f"{link} is a link to {target}, which is not a file of the bundle. Replace it with a copy, or remove it."
        )


def _vendored(sources: list[Path], common: Path) -> set[Path]:
    found: set[Path] = set()
    pending = list(sources)
    while pending:
        source = pending.pop()
        for name in _common_imports(source.read_bytes(), inside=source.parent == common):
            # A name that is no module is an attribute, or a mistake that `check` reports.
            for module in {common / "__init__.py", common / f"{name}.py"} - found:
                if module.is_file():
                    found.add(module)
                    pending.append(module)
    return found


@lru_cache(maxsize=256)  # Every bundle of a push traces the same modules.
def _common_imports(source: bytes, *, inside: bool) -> frozenset[str]:
    """The modules of `common` that a file imports, in functions too."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return frozenset()  # `check` reports it, with its line.
    dotted = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            dotted += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (inside or not node.level):
            prefix = ".".join(filter(None, ["common" if node.level else None, node.module]))
            dotted += [f"{prefix}.{alias.name}" for alias in node.names]
    parts = (f"{name}.__init__".split(".") for name in dotted)
    return frozenset(module for package, module, *_ in parts if package == "common")

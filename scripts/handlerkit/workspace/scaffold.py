"""New workspaces and new handlers. Neither ever replaces a file."""

import os
import re
import tempfile
from pathlib import Path

import tomlkit

from ..common import manifest
from ..common.fields import nearest
from ..common.files import read_text
from ..errors import Failure, UsageError
from . import baseline, reference, starter_hashes
from .baseline import Baseline, as_bytes
from .handlers import Handler, find_root
from .packaged import HANDLERS, TEMPLATES, WHEEL_NAME, files_under, own_wheel
from .shipped import describe
from .starter import Starter

# Templates have other names, so that git, pytest and the linters do not take them for this project's own files.
WORKSPACE_FILES = {
    "README.md": "README.md.in",
    ".gitignore": "gitignore.in",
    ".github/workflows/handlers.yml": "handlers.yml.in",
    "pytest.ini": "pytest.ini.in",
    "scripts/push.py": "push.py.in",
    "tests/test_handlers.py": "test_handlers.py.in",
}
# The name also becomes a repo's and, with hyphens, an endpoint's.
VALID_NAME = re.compile(r"(?=.{1,32}$)[a-z][a-z0-9]*([_-][a-z0-9]+)*")


def init_workspace(root: Path) -> list[str]:
    """Write what `root` lacks, and return the names of the files that it had in another form."""
    recorded = Baseline.read(root)
    common = recorded or Baseline.packaged()
    files = {f"common/{name}": as_bytes(text) for name, text in common.files.items()}
    clashes = [name for name, data in files.items() if _differs(root / name, data)]
    if clashes and not recorded:
        problem = f"{root / clashes[0]} is not handlerkit's, and handlers need that name."
        raise Failure(problem, "Move common/ away first.")
    files[baseline.PATH] = common.encode()
    if not any((root / baseline.FOLDER).glob("handlerkit-*.whl")):
        files[f"{baseline.FOLDER}/{WHEEL_NAME}"] = own_wheel()
    files |= {name: (TEMPLATES / "workspace" / source).read_bytes() for name, source in WORKSPACE_FILES.items()}
    files["handlers/.gitkeep"] = b""

    for name in sorted(files):
        _require_folders(root / name)
    kept = [name for name, data in files.items() if _differs(root / name, data)]
    _write_missing(root, files)
    return kept


def new_handler(root: Path, name: str, original: str | None = None, *, starter: Starter | None = None) -> Handler:
    """Copy a starter, or the packaged handler `original`, and aim the copy at a repo of its own."""
    if not VALID_NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} cannot name a handler.",
            "Use up to 32 lower-case letters and digits, starting with a letter, "
            "with single _ or - between words, such as my_model.",
        )
    source = starter_hashes.CHAT_STARTER
    if original:
        source = _packaged_handler(original)
    elif starter:
        source = TEMPLATES / starter.task.starter
    folder = root / "handlers" / name
    if os.path.lexists(folder):
        raise Failure(f"{folder} already exists.", "Choose another name, or remove it.")
    files = dict(files_under(source))
    files[manifest.FILENAME] = _retarget(read_text(source / manifest.FILENAME), name).encode()
    if source == starter_hashes.CHAT_STARTER:
        files[starter_hashes.FILENAME] = starter_hashes.new_record()
    # Drafted under a hidden name, so that a failure leaves no half-made handler.
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".draft-") as drafts:
        draft = Handler(Path(drafts, name))
        _write_missing(draft.folder, files)
        if starter:
            starter.tailor(draft.folder)
        interface = describe(draft)
        if interface:
            (draft.folder / reference.FILENAME).write_bytes(reference.render(draft, interface).encode())
        draft.folder.rename(folder)
    return Handler(folder)


def require_root() -> Path:
    root = find_root()
    if root:
        return root
    raise UsageError(f"There is no workspace in or above {Path.cwd()}.", "Make one with `handlerkit init DIR`.")


def _packaged_handler(name: str) -> Path:
    known = {path.parent.name: path.parent for path in sorted(HANDLERS.glob(f"*/{manifest.FILENAME}"))}
    if name not in known:
        raise UsageError(
            f"--from is {name!r}, but must be one of {', '.join(known)}.", f"Try {nearest(name, known)!r}."
        )
    return known[name]


def _retarget(text: str, name: str) -> str:
    """The copy must not push to or deploy over the original. tomlkit keeps the comments."""
    document = tomlkit.parse(text)
    document["repo"] = name
    document.get("deploy", {}).pop("name", None)
    return document.as_string()


def _require_folders(path: Path) -> None:
    for folder in path.parents:
        if os.path.lexists(folder) and not folder.is_dir():
            raise Failure(
                f"{folder} is not a folder, and the workspace needs one there.", "Move it, or choose another DIR."
            )


def _differs(path: Path, data: bytes) -> bool:
    return path.is_file() and path.read_bytes().replace(b"\r\n", b"\n") != data.replace(b"\r\n", b"\n")


def _write_missing(root: Path, files: dict[str, bytes]) -> None:
    for name, data in files.items():
        path = root / name
        if not os.path.lexists(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)

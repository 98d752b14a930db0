"""`.starter.json` in a handler's folder: the chat starter's code as `new` copied it, by which edits are found."""

import ast
import hashlib
import json

from .baseline import reading_record
from .handlers import Handler
from .packaged import TEMPLATES

FILENAME = ".starter.json"  # Hidden, so it is not shipped.
FORMAT = 1
CHAT_STARTER = TEMPLATES / "starter"
# The starter of handlerkit 0.1.0, whose `new` wrote no record.
UNRECORDED = {
    "handler.py": "2179b6b54898e1e47e3a0d41b349e1d1648a69f3d4e0265e0d9e302db5803259",
    "interface.py": "fb0d762a11dafae4c09536361a700ffe193d9c80d061ac2750c5d8ff0639d776",
    "model.py": "a6dc3a455884174b13e7254e19a37fba495df2e2b00a40cf2834e1eb9020328d",
}


def digest(source: bytes) -> str:
    """Comments, layout and the module's docstring do not count."""
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError):
        return hashlib.sha256(source).hexdigest()
    if ast.get_docstring(module) is not None:
        del module.body[0]
    return hashlib.sha256(ast.unparse(module).encode()).hexdigest()  # `ast.dump` differs between versions of Python.


def new_record() -> bytes:
    return json.dumps({"format": FORMAT, "sha256": _todays()}, indent=2).encode() + b"\n"


def of_chat_starter(handler: Handler) -> set[tuple[str, str]]:
    """Each path and digest that is the chat starter's own, before any sampling defaults were added."""
    return {*_recorded(handler).items(), *_todays().items(), *UNRECORDED.items()}


def _todays() -> dict[str, str]:
    return {path.name: digest(path.read_bytes()) for path in sorted(CHAT_STARTER.glob("*.py"))}


def _recorded(handler: Handler) -> dict[str, str]:
    path = handler.folder / FILENAME
    if not path.is_file():
        return {}
    with reading_record(path, FORMAT) as record:
        return {name: str(value) for name, value in record["sha256"].items()}

"""Examples, each with what its reply must contain, from a folder or from a commit."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

from ..common.errors import Explained, require_format
from ..common.files import decode_text
from ..errors import Failure
from .difference import CONTAINS, STARTS, TOLERANCE, differences, is_condition, is_number, show
from .handlers import Handler
from .request_file import Line, parse_requests

FORMAT = 1
REQUESTS = (".json", ".jsonl")
EXPECTED = ".expected"  # Not `.json`, so that no glob and no earlier handlerkit takes it for a request.
KEYS = ("format", "reply", "tolerance")
MISSES_SHOWN = 5
_HOW = 'Write one value for each request, such as {"reply": {"text": {"$contains": "Paris"}}}.'
CUT = "The reply was cut at REQUEST_TIME_LIMIT."  # Also the warning on OpenAI's routes, which lack `time_limit`.

Read = Callable[[str], bytes]


class BadExpectation(Failure):
    kind = "bad-expectation"


@dataclass(frozen=True)
class Example:
    path: str  # In the repo, such as `examples/1-question.json`.
    line: int
    body: Any
    expectation: dict[str, Any]

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}"

    def require(self, reply: Any) -> None:
        """Raises unless the reply is whole, and contains what is expected of it."""
        if _was_cut(reply):
            raise Failure(CUT, "Ask for less in the example, or raise that limit.", kind="time-limit")
        if "reply" not in self.expectation:
            return
        tolerance = self.expectation.get("tolerance", TOLERANCE)
        misses = list(differences(self.expectation["reply"], reply, tolerance, pattern=True))
        if not misses:
            return
        shown = [f"{miss.path} is {show(miss.other)}, expected {show(miss.one)}" for miss in misses[:MISSES_SHOWN]]
        if len(misses) > MISSES_SHOWN:
            shown.append(f"and {len(misses) - MISSES_SHOWN} more")
        fix = f"Correct the handler, or {_beside(self.path)} if the new reply is right."
        raise Failure(f"{'; '.join(shown)}.", fix, kind="unexpected-reply")


def why_unfinished(reply: Any) -> str:
    """Empty unless the reply, or any item of it, is an error or was cut by the time limit."""
    for item in reply if isinstance(reply, list) else [reply]:
        if isinstance(item, dict) and item.get("error"):  # Hand-written handlers return theirs with status 200.
            return str(item["error"])
    return CUT if _was_cut(reply) else ""


def _was_cut(reply: Any) -> bool:
    parts = [reply]
    while parts:
        part = parts.pop()
        if isinstance(part, dict):
            warnings = part.get("warnings")
            if part.get("finish_reason") == "time_limit" or (isinstance(warnings, list) and CUT in warnings):
                return True
            parts += part.values()
        elif isinstance(part, list) and part and not is_number(part[0]):  # An embedding is not searched.
            parts += part
    return False


def examples_of(handler: Handler) -> list[Example]:
    return examples_in(*_files_of(handler))


def examples_in(paths: Collection[str], read: Read) -> list[Example]:
    """Every request among a repo's files. `read` gives the bytes at a path."""
    examples = []
    for path in _select(paths, *REQUESTS):
        examples += _with_expectations(_requests(path, read), paths, read)
    return examples


def expected_faults(handler: Handler) -> Iterator[tuple[str, Explained]]:
    """Each file of expectations that is broken, or that no example would be held to."""
    paths, read = _files_of(handler)
    wanted = set()
    for path in _select(paths, *REQUESTS):
        wanted.add(_beside(path))
        try:
            requests = _requests(path, read)
        except Explained:
            continue  # The example's own fault, which is reported as such.
        try:
            _with_expectations(requests, paths, read)
        except Explained as error:
            yield _beside(path), error
    for path in _select(paths, EXPECTED):
        if path not in wanted:
            fix = "Name it after its example, or delete it."
            yield path, Failure(f"{path} has no example beside it.", fix, kind="orphaned-expectation")


def _files_of(handler: Handler) -> tuple[list[str], Read]:
    paths = [f"examples/{path.name}" for path in handler.folder.glob("examples/*") if path.is_file()]
    return paths, lambda path: (handler.folder / path).read_bytes()


def _select(paths: Collection[str], *suffixes: str) -> Iterator[str]:
    for path in sorted(paths):
        folder, _, name = path.rpartition("/")
        if folder == "examples" and name.endswith(suffixes) and not name.startswith("."):
            yield path


def _beside(path: str) -> str:
    return str(PurePosixPath(path).with_suffix(EXPECTED))


def _requests(path: str, read: Read) -> list[Example]:
    lines = parse_requests(decode_text(read(path), path), path)
    return [Example(path, line.number, line.body, {}) for line in lines]


def _with_expectations(requests: list[Example], paths: Collection[str], read: Read) -> list[Example]:
    source = requests[0].path
    path = _beside(source)
    if path not in paths:
        return requests
    lines = _parse(decode_text(read(path), path), path)
    if len(lines) != len(requests):
        raise BadExpectation(f"{path} holds {len(lines)} values for the {len(requests)} requests of {source}.", _HOW)
    return [replace(request, expectation=line.body) for request, line in zip(requests, lines, strict=True)]


def _parse(text: str, path: str) -> list[Line]:
    if not text.strip():
        return []
    try:
        lines = parse_requests(text, path)
    except Failure as error:
        raise BadExpectation(error.problem, _HOW) from None
    for line in lines:
        _require_expectation(line.body, f"{path}:{line.number}")
    return lines


def _require_expectation(value: Any, place: str) -> None:
    if not isinstance(value, dict):
        raise BadExpectation(f"{place} is {show(value)}, not an object.", _HOW)
    version = value.get("format", FORMAT)
    require_format(place, version, FORMAT, "Upgrade handlerkit.", error=Failure)
    if version != FORMAT:
        raise BadExpectation(f"{place} has the format {show(version)}.", f"Write {FORMAT}.")
    for key in value:
        if key not in KEYS:
            raise BadExpectation(f"{place} has the key {key!r}, which is none of {', '.join(KEYS)}.", _HOW)
    tolerance = value.get("tolerance", TOLERANCE)
    if not (is_number(tolerance) and tolerance >= 0):
        raise BadExpectation(f"{place} has the tolerance {show(tolerance)}.", "Give a number, 0 or more.")
    _require_pattern(value.get("reply"), place)


def _require_pattern(pattern: Any, place: str) -> None:
    """A key beside a condition would go untested, so it is refused."""
    if is_condition(pattern) and not pattern.keys() <= {CONTAINS, STARTS}:
        fix = f"{CONTAINS} and {STARTS} stand in place of a text or a list, with no other key."
        raise BadExpectation(f"{place} has {show(pattern)}.", fix)
    if isinstance(pattern, dict):
        pattern = list(pattern.values())
    if isinstance(pattern, list):
        for part in pattern:
            _require_pattern(part, place)

"""`requirements.txt`, read as the container's pip reads it."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ...common.files import decode_text
from ...container import CONTAINER
from ...errors import Failure
from ..finding import Finding

FILENAME = "requirements.txt"
INCLUDE = re.compile(r"(-r|--requirement|-c|--constraint)[=\s]*(\S+)")
ADDRESS = re.compile(r"(?:(?:-e|--editable)[=\s]*)?([\w+]+://\S+|[./]\S*|\S+\.(?:whl|zip|tar\.gz))(?:\s*;.*)?")
OTHER_INDEX = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--no-index")
OTHER_OPTIONS = ("--pre", "--no-binary", "--only-binary", "--require-hashes", "--trusted-host", "--use-feature")
_COMMENT_OR_OPTION = re.compile(r"(^|\s)#.*|\s--(hash|config-settings)[= ]\S+")
_NAME_IN_ADDRESS = re.compile(r"egg=([\w.-]+)|github\.com/[^/]+/([\w-]+)/?(?:\.git|@|#|archive|$)")


class PipFile:
    def __init__(self, files: Mapping[str, Path]) -> None:
        """`files` are the bundle's, since one file may include another."""
        self.wanted: list[tuple[str, Requirement]] = []  # Each with its place.
        self.constraints: list[Requirement] = []
        self.findings: list[Finding] = []
        self.other_index = False
        self.builds: list[str] = []  # The places that name the container's torch with its build.
        self._files = files
        self._seen: set[str] = set()
        if FILENAME in files:
            self._read(FILENAME, constraining=False)

    @property
    def names(self) -> list[str]:
        return [requirement.name for _, requirement in self.wanted]

    def place(self, package: str) -> str:
        for place, requirement in self.wanted:
            if requirement.name == package:
                return place
        return FILENAME

    def _read(self, name: str, *, constraining: bool) -> None:
        self._seen.add(name)
        try:
            text = decode_text(self._files[name].read_bytes(), name)
        except ValueError as error:
            self.findings.append(Finding.of("error", "requirements", name, error))
            return
        for number, line in _logical_lines(text):
            try:
                self._read_line(name, number, line, constraining)
            except Failure as error:
                problem = f"{error.problem} So pip installs nothing."
                self.findings.append(Finding("error", "requirements", f"{name}:{number}", problem, error.fix))

    def _read_line(self, name: str, number: int, line: str, constraining: bool) -> None:
        include = INCLUDE.fullmatch(line)
        if include:
            option, target = include.groups()
            self._include(name, target, constraining=option in ("-c", "--constraint"))
        elif line.startswith(OTHER_INDEX):
            self.other_index = True
        elif not line.startswith(OTHER_OPTIONS):
            plain = CONTAINER.without_build(line)
            if plain != line:
                self.builds.append(f"{name}:{number}")
            self._add(f"{name}:{number}", _requirement(plain), constraining)

    def _include(self, name: str, target: str, *, constraining: bool) -> None:
        other = posixpath.normpath(posixpath.join(posixpath.dirname(name), target))
        if other not in self._files:
            raise Failure(f"{target} is not in the bundle.", "Copy its lines here.")
        if other not in self._seen:
            self._read(other, constraining=constraining)

    def _add(self, place: str, requirement: Requirement, constraining: bool) -> None:
        if not CONTAINER.applies(requirement):
            return
        if constraining:
            self.constraints.append(requirement)
        else:
            self.wanted.append((place, requirement))


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    joined, first = "", 1
    for number, line in enumerate([*text.split("\n"), ""], 1):
        if line.endswith("\\") and not line.lstrip().startswith("#"):
            joined += line[:-1]
            continue
        content = _COMMENT_OR_OPTION.sub("", joined + line).strip()
        if content:
            yield first, content
        joined, first = "", number + 1


def _requirement(line: str) -> Requirement:
    try:
        requirement = Requirement(_with_a_name(line))
    except InvalidRequirement:
        raise Failure(f"{line[:80]!r} is not a requirement.", "Write it like `name==1.2.3`, one on a line.") from None
    requirement.name = canonicalize_name(requirement.name)
    return requirement


def _with_a_name(line: str) -> str:
    """A bare address names no package, but its last part nearly always does."""
    address = ADDRESS.fullmatch(line)
    if not address:
        return line
    url = address[1]
    named = _NAME_IN_ADDRESS.search(url)
    if named:
        name = named[1] or named[2]
    else:
        last_part = url.rstrip("/").rpartition("/")[2]
        name = re.split(r"-\d|[.@#]", last_part)[0] or "local-package"
    if "://" not in url:
        url = f"file:///{url}"
    return f"{name} @ {url}"

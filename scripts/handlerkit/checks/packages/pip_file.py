"""`requirements.txt`, read as the container's pip reads it."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from ...common.files import decode_text
from ...container import CONTAINER
from ..finding import Finding

FILENAME = "requirements.txt"
INCLUDE = re.compile(r"(-r|--requirement|-c|--constraint)[=\s]*(\S+)")
ADDRESS = re.compile(r"(?:(?:-e|--editable)[=\s]*)?([\w+]+://\S+|[./]\S*|\S+\.(?:whl|zip|tar\.gz))(?:\s*;.*)?")
OTHER_INDEX = ("-i", "--index-url", "--extra-index-url", "-f", "--find-links", "--no-index")
OTHER_OPTIONS = ("--pre", "--no-binary", "--only-binary", "--require-hashes", "--trusted-host", "--use-feature")


@dataclass
class PipFile:
    wanted: list[tuple[str, Requirement]] = field(default_factory=list)  # Each with its place.
    constraints: list[Requirement] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    other_index: bool = False

    def place(self, package: str) -> str:
        return next((place for place, each in self.wanted if each.name == package), FILENAME)


def read_pip_file(files: Mapping[str, Path]) -> PipFile:
    result = PipFile()
    pending, seen = [(FILENAME, False)] if FILENAME in files else [], {FILENAME}

    def refuse(place: str, problem: str, fix: str) -> None:
        result.findings.append(Finding("error", "requirements", place, f"{problem}, so pip installs nothing.", fix))

    while pending:
        name, constraining = pending.pop()
        try:
            text = decode_text(files[name].read_bytes(), name)
        except ValueError as error:
            result.findings.append(Finding.from_message("error", "requirements", name, error))
            continue
        for number, line in _logical_lines(text):
            place = f"{name}:{number}"
            if include := INCLUDE.fullmatch(line):
                other = posixpath.normpath(posixpath.join(posixpath.dirname(name), include[2]))
                if other not in files:
                    refuse(place, f"{include[2]} is not in the bundle", "Copy its lines here.")
                elif other not in seen:
                    seen.add(other)
                    pending.append((other, include[1].lstrip("-").startswith("c")))
            elif line.startswith(OTHER_INDEX + OTHER_OPTIONS):
                result.other_index |= line.startswith(OTHER_INDEX)
            elif (requirement := _requirement(line)) is None:
                refuse(place, f"{line[:80]!r} is not a requirement", "Write it like `name==1.2.3`, one on a line.")
            elif CONTAINER.applies(requirement) and constraining:
                result.constraints.append(requirement)
            elif CONTAINER.applies(requirement):
                result.wanted.append((place, requirement))
    return result


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    joined, first = "", 1
    for number, line in enumerate([*text.split("\n"), ""], 1):
        if line.endswith("\\") and not line.lstrip().startswith("#"):
            joined += line[:-1]
            continue
        if content := re.sub(r"(^|\s)#.*|\s--(hash|config-settings)[= ]\S+", "", joined + line).strip():
            yield first, content
        joined, first = "", number + 1


def _requirement(line: str) -> Requirement | None:
    if address := ADDRESS.fullmatch(line):
        # A bare address names no package, but its last part nearly always does.
        url = address[1]
        last = re.search(r"egg=([\w.-]+)|github\.com/[^/]+/([\w-]+)/?(?:\.git|@|#|archive|$)", url)
        guess = (last[1] or last[2]) if last else re.split(r"-\d|[.@#]", url.rstrip("/").rpartition("/")[2])[0]
        line = f"{guess or 'local-package'} @ {url if '://' in url else 'file:///' + url}"
    try:
        requirement = Requirement(line)
    except InvalidRequirement:
        return None
    requirement.name = canonicalize_name(requirement.name)
    return requirement

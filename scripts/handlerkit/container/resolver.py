"""Resolving requirements for the container with uv, which reads packages' metadata and installs nothing."""

import re
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from uv import find_uv_bin

from ..errors import Failure
from .facts import CONTAINER

PIN = re.compile(r"^([\w.-]+)==(\S+)(.*(?:\n .*)*)", re.MULTILINE)


class ResolverFailed(Failure):
    """uv gave no answer, for instance because the index cannot be reached. The message is uv's."""


class NoSolution(ResolverFailed):
    """No set of versions satisfies the requirements."""


@dataclass(frozen=True)
class Pin:
    version: str
    hashes: tuple[str, ...] = ()
    needed_by: tuple[str, ...] = ()


def parse_pins(text: str) -> dict[str, Pin]:
    pins = {}
    for name, version, rest in PIN.findall(text):
        parents = rest.partition("# via ")[2].split(", ")
        hashes = sorted(re.findall(r"--hash=(\S+)", rest))
        pins[name] = Pin(version, tuple(hashes), tuple(each for each in parents if re.fullmatch(r"\w[\w.-]*", each)))
    return pins


def resolve(
    requirements: Iterable[str],
    *,
    constraints: Iterable[str] = (),
    preferred: str = "",
    excluded: Iterable[str] = (),
    options: Iterable[str] = (),
) -> dict[str, Pin]:
    """Every package that the requirements need. The versions pinned in `preferred` are kept where they fit.

    The packages in `excluded` are left out, with whatever only they need.
    """
    command = [find_uv_bin(), "pip", "compile", "wanted.in", "--constraints", "limits.in", "--output-file", "pins.txt"]
    command += ["--python-version", CONTAINER.python, "--python-platform", CONTAINER.platform, "--no-python-downloads"]
    command += ["--quiet", "--no-header", "--color", "never", "--annotation-style", "line"]
    command += ["--excludes", "out.in", *options]
    files = {
        "wanted.in": "\n".join(requirements),
        "limits.in": "\n".join(constraints),
        "out.in": "\n".join(excluded),
        "pins.txt": preferred,
    }
    with tempfile.TemporaryDirectory(prefix="handlerkit-") as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", errors="replace", check=False)
        if done.returncode:
            reason = " ".join(re.sub(r"[×╰├│─▶]|\berror:", " ", done.stderr).split())
            if "No solution found" in reason:
                raise NoSolution(reason)
            raise ResolverFailed(reason)
        return parse_pins(Path(folder, "pins.txt").read_text(encoding="utf-8"))

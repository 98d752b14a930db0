"""The command line's own speed, each command in a new process, against a Hub on loopback."""

import argparse
import importlib
import os
import subprocess
import sys
from collections.abc import Mapping
from functools import partial

from handlerkit.workspace import all_handlers

from .measure import ROOT, interleave, table

ROUNDS = 5


def run(args: argparse.Namespace) -> None:
    sys.path.insert(0, str(ROOT / "tests"))
    with importlib.import_module("support.hub").Hub() as hub:
        loopback = hub.environ()
        _handlerkit("push --create --no-check", loopback)
        commands = {
            "--help": {},
            "push teapot --no-check": loopback,
            "push --no-check": loopback,
            # These read the stand-ins' headers from the real Hub.
            **{f"check {each.name} --demo": {} for each in all_handlers(ROOT)},
        }
        timings = interleave({line: partial(_handlerkit, line, each) for line, each in commands.items()}, range(ROUNDS))
    table(("Command", "Median"), [(f"`handlerkit {line}`", f"{each.median:.2f} s") for line, each in timings.items()])


def _handlerkit(line: str, variables: Mapping[str, str], _: int = 0) -> None:
    command = [sys.executable, "-m", "handlerkit", *line.split()]
    done = subprocess.run(
        command, cwd=ROOT, env={**os.environ, **variables}, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise RuntimeError(f"`handlerkit {line}` failed:\n{done.stdout}{done.stderr}")

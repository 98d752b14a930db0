"""Warms a handler up on its own examples, which alone are sure to know the fields that its author has added."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import Refusal
from ..files import read_text

log = logging.getLogger("handlerkit")


def warm_up(answer: Callable[[Any], Any], folder: Path) -> None:
    """Answer the first example that is not refused. Any other error stops the start.

    A refusal does not, since a new field or a lower limit may have outdated an example of a handler that works.
    """
    skipped = []
    for path in sorted(folder.glob("examples/[!.]*.json*")):
        try:
            body, _ = json.JSONDecoder().raw_decode(read_text(path).lstrip())  # JSON Lines has more after it.
        except (OSError, ValueError):
            skipped.append(f"examples/{path.name} cannot be read as JSON.")
            continue
        try:
            answer(body)
        except Refusal as refusal:
            skipped.append(f"examples/{path.name} is refused: {refusal}")
        else:
            return
    log.warning("Not warmed up: %s", " ".join(skipped) or "there is no examples/*.json.")

"""What a trainer's output needs said about it."""

import re
from pathlib import Path

from ..source import MISSING_FILE, Source

CHECKPOINT = re.compile(r"checkpoint-(\d+)")
UNSLOTH_4BIT = re.compile(r"(unsloth/.+?)(-unsloth)?-bnb-4bit", re.IGNORECASE)


def require_finished(source: Source) -> None:
    """A run that was stopped, or never called `save_model`, leaves only checkpoints. The last may not be the best."""
    if not source.local or source.weight_files or source.adapter_file:
        return
    steps = {}
    for path in Path(source.location, source.subfolder).glob("checkpoint-*/"):
        match = CHECKPOINT.fullmatch(path.name)
        if match:
            steps[int(match[1])] = path
    if steps:
        problem = f"has no weights of its own, only {len(steps)} checkpoint folder(s)."
        raise source.error(problem, f"Set {source.fix} to one, such as {steps[max(steps)]}.", kind=MISSING_FILE)


def unquantised_name(base: Source) -> str | None:
    """Unsloth trains on its own 4-bit copy of a model, and names that copy as the adapter's base."""
    match = UNSLOTH_4BIT.fullmatch(base.location)
    if not match:
        return None
    return match[1]

"""Asking before something that is billed or cannot be undone."""

import sys

from .. import output
from ..errors import Failure


def require_consent(consequence: str) -> None:
    output.note(f"{consequence} Go ahead? [y/N]")
    answer = sys.stdin.readline() if sys.stdin else ""
    if not answer:
        raise Failure("Nothing was changed.", "To go ahead without being asked, add --yes.", kind="declined")
    if answer.strip().lower() not in ("y", "yes"):
        raise Failure("Nothing was changed.", kind="declined")

"""What a check reports."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "unchecked", "info"]
LABELS: dict[Severity, str] = {"error": "error", "warning": "warning", "unchecked": "not checked", "info": "info"}


@dataclass(frozen=True)
class Finding:
    severity: Severity  # Only an error fails `check` and blocks a push.
    code: str  # A stable name for the kind of problem.
    place: str  # A file of the bundle, with `:line` where there is one, or a model's repo or folder.
    problem: str
    fix: str = ""

    @classmethod
    def of(cls, severity: Severity, code: str, place: str, error: object) -> "Finding":
        """An error that carries no fix, such as a library's, is the problem as a whole."""
        return cls(severity, code, place, getattr(error, "problem", str(error)), getattr(error, "fix", ""))

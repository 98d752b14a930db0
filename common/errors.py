"""Errors that carry their kind, problem and fix as data, so that no code has to read a message."""

from collections.abc import Callable

__all__ = ["Fault", "Refusal", "require_format"]


class Explained(Exception):
    """`problem` names the thing and the value found, and `fix` says what to do. The message is both."""

    kind = "error"  # A stable name, for code that treats some errors apart.

    def __init__(self, problem: object = "", fix: str = "", *, kind: str | None = None) -> None:
        super().__init__(f"{problem} {fix}" if fix else problem)
        self.problem, self.fix = str(problem), fix
        if kind:
            self.kind = kind


class Fault(Explained, ValueError):
    """Something is wrong with a setting, a file or a model."""


class Refusal(Fault):
    """The request is at fault, and not the handler. The client gets the message, and no traceback is logged."""

    kind = "refusal"


class Busy(Refusal):
    """The request waited until its time was up, and was never worked on. Sent again, it may be answered."""

    kind = "busy"
    # The platform's server sends only the message, and always with status 400, so clients know it by this opening.
    OPENING = "The server is busy:"

    def __init__(self, problem: str, fix: str = "Try again shortly.") -> None:
        super().__init__(f"{self.OPENING} {problem}", fix)


def out_of_gpu_memory() -> Busy:
    """For work that cannot tell whether other requests held the memory."""
    return Busy("the GPU ran out of memory.", "Try again shortly. If that fails too, send less at once.")


def require_format(
    name: object,
    found: object,
    newest: int,
    fix: str = "Upgrade handlerkit and common/.",
    *,
    error: Callable[..., Explained] = Fault,
) -> None:
    """Refuse what a later release stored. A `found` that is no number is damage, which the caller reports."""
    if isinstance(found, int) and found > newest:
        raise error(f"{name} has format {found}, but this code reads up to {newest}.", fix, kind="newer-format")

"""How to get a package or a newer version, in words that work when followed."""

from ...container import moves
from ..subject import Subject
from .install import line_that_fits

IN_THE_LOCK = "runtime.packages in endpoint.toml, and run `handlerkit lock`"
ADOPT = f"derive EndpointHandler from common.endpoint's Endpoint, list it under {IN_THE_LOCK}"


def how_to_add(subject: Subject, package: str, *, eager: bool) -> str:
    """`eager` is whether it is imported with handler.py, before the lock applies."""
    if subject.private and not eager:
        return f"Add {package} to {IN_THE_LOCK}."
    line: str | None = package
    if not subject.offline:
        line = line_that_fits(package)
    if line is None:
        return f"Every version of {package} replaces packages of the server's. So {ADOPT}."
    return f"Add {line} to requirements.txt."


def how_to_upgrade(subject: Subject, package: str) -> str:
    if subject.private:
        return f"Name a {package} that has it under {IN_THE_LOCK}."
    lines = " and ".join(f"`{line}`" for line in moves.newest_pins(package))
    return f"Put {lines} in requirements.txt, and run `handlerkit rehearse`. For a newer {package} still, {ADOPT}."

"""How to get a package or a newer version, in words that work when followed."""

from packaging.requirements import Requirement

from ...container import moves
from ..subject import Subject
from .install import lines_that_fit

IN_THE_LOCK = "runtime.packages in endpoint.toml, and run `handlerkit lock`"
ADOPT = f"derive EndpointHandler from common.endpoint's Endpoint, list it under {IN_THE_LOCK}"


def how_to_add(subject: Subject, package: str, *, eager: bool) -> str:
    """`eager` is whether it is imported with handler.py, before the lock applies."""
    if subject.private and not eager:
        return f"Add {package} to {IN_THE_LOCK}."
    lines = [package]
    if not subject.offline:
        lines = lines_that_fit(Requirement(package))
    if not lines:
        return f"Every version of {package} replaces packages of the server's. So {ADOPT}."
    return f"Add {' and '.join(lines)} to requirements.txt."


def how_to_upgrade(subject: Subject, package: str) -> str:
    if subject.private:
        return f"Name a {package} that has it under {IN_THE_LOCK}."
    lines = listed(moves.newest_pins(package))
    return f"Put {lines} in requirements.txt, and run `handlerkit rehearse`. For a newer {package} still, {ADOPT}."


def listed(lines: list[str]) -> str:
    return " and ".join(f"`{line}`" for line in lines)

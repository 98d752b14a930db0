"""Which Hub sources an endpoint would read: those of its manifest, variables and settings, and not of this shell."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..common.errors import Fault
from ..common.loading.pins import COMMIT, Pins
from . import shipped
from .bundle import Bundle
from .handlers import PACKAGED_COMMON

SURVEY_SECONDS = 120
# How this machine reaches the Hub and runs Python. No other variable of its own may choose a source.
MACHINE_VARIABLES = (
    *("HF_ENDPOINT", "HF_HOME", "HF_HUB_", "HF_TOKEN", "HF_READ_TOKEN", "HF_XET_", "HANDLER_CACHE"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "SSL_CERT_"),
    *("HOME", "USERPROFILE", "SYSTEMROOT", "PATH", "TMP", "TEMP", "XDG_"),
)


@dataclass(frozen=True)
class Obstacle:
    """Why a part of the stack was not seen."""

    error: Fault
    adapter: str | None = None  # The declared adapter that it is about, if any.


@dataclass(frozen=True)
class Survey:
    names: list[str] = field(default_factory=list)  # As models.lock writes them.
    obstacles: list[Obstacle] = field(default_factory=list)

    def unpinned(self, pins: Pins) -> list[str]:
        return [name for name in self.names if name not in pins and not COMMIT.fullmatch(name.partition("@")[2])]


def loads_through_common(files: Collection[str]) -> bool:
    """Code that calls the Hub by itself is beyond the reach of models.lock."""
    return "common/source.py" in files


def reads_pins(files: Collection[str]) -> bool:
    """A bundle has this module only if its `common/source.py` imports it."""
    return "common/loading/pins.py" in files


def how_to_pin(bundle: Bundle) -> str:
    if reads_pins(bundle.files):
        return f"Run `handlerkit lock {bundle.handler.name}`, and commit models.lock."
    return f"The handler's common/ is older than models.lock, and ignores it. {shipped.how_to_refresh(bundle.handler)}"


def endpoint_environ(variables: Mapping[str, str], secrets: Iterable[str]) -> dict[str, str]:
    """`deploy` takes the secrets' values from this shell, and so does this."""
    machine = {name: value for name, value in os.environ.items() if name.upper().startswith(MACHINE_VARIABLES)}
    given = {name: os.environ[name] for name in secrets if name in os.environ}
    return {**variables, **machine, **given}


def survey(bundle: Bundle | None, repo: Path, environ: Mapping[str, str]) -> Survey:
    """`repo` is the folder that the endpoint would see. Without a bundle, no handler's code is run."""
    details: shipped.Table = {
        "folder": str(repo),
        "environ": dict(environ),
        "common": str(PACKAGED_COMMON),
        "code": None,
    }
    try:
        if bundle is None or not reads_pins(bundle.files):
            answer = shipped.run_job("sources", SURVEY_SECONDS, details)
        else:
            answer = _ask_the_handler(bundle, details)
    except Fault as error:
        return Survey([], [Obstacle(error)])
    if "error" in answer:
        return Survey([], [_obstacle(answer["error"])])
    distinct = {table["problem"]: table for table in answer["obstacles"]}
    return Survey(answer["names"], [_obstacle(table) for table in distinct.values()])


def _ask_the_handler(bundle: Bundle, details: shipped.Table) -> shipped.Table:
    details = details | {"common": str(bundle.handler.common)}
    if not bundle.handler_uses("common/endpoint.py"):  # A hand-written handler may load its model on import.
        return shipped.run_job("sources", SURVEY_SECONDS, details)
    with bundle.staged(quiet=True) as code:
        return shipped.run_job("sources", SURVEY_SECONDS, details | {"code": str(code)})


def _obstacle(table: shipped.Table) -> Obstacle:
    return Obstacle(Fault(table["problem"], table["fix"], kind=table["kind"]), table.get("adapter"))

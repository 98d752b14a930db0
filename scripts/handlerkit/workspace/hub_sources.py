"""Which Hub sources an endpoint would read: those of its manifest, variables and settings, and not of this shell."""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import Fault
from ..common.source import COMMIT, Pins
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
class Survey:
    names: list[str]  # As models.lock writes them.
    obstacles: list[Fault]  # Why a part of the stack was not seen.

    def unpinned(self, pins: Pins) -> list[str]:
        return [name for name in self.names if name not in pins and not COMMIT.fullmatch(name.partition("@")[2])]


def loads_through_common(files: Collection[str]) -> bool:
    """Code that calls the Hub by itself is beyond the reach of models.lock."""
    return "common/source.py" in files


def endpoint_environ(variables: Mapping[str, str], secrets: Iterable[str]) -> dict[str, str]:
    """`deploy` takes the secrets' values from this shell, and so does this."""
    machine = {name: value for name, value in os.environ.items() if name.upper().startswith(MACHINE_VARIABLES)}
    given = {name: os.environ[name] for name in secrets if name in os.environ}
    return {**variables, **machine, **given}


def survey(bundle: Bundle | None, repo: Path, environ: Mapping[str, str]) -> Survey:
    """`repo` is the folder that the endpoint would see. Without a bundle, no handler's code is run."""
    common, code = PACKAGED_COMMON, None
    with ExitStack() as cleanup:
        if bundle and loads_through_common(bundle.files):
            common = bundle.handler.common
            if bundle.handler_uses("common/endpoint.py"):  # A hand-written handler may load its model on import.
                code = cleanup.enter_context(bundle.staged(quiet=True))
        try:
            names, errors = shipped.ask(common, "survey", repo, dict(environ), code, timeout=SURVEY_SECONDS)
        except Fault as error:
            return Survey([], [error])
    distinct = {error.problem: error for error in errors}
    return Survey(names, list(distinct.values()))

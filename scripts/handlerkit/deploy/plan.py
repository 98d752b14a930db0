"""What a change will do to an endpoint, as the rows of a table."""

import shlex
from collections.abc import Collection, Iterator

from ..checks.endpoint import AUDIENCES
from ..common.manifest import Hardware
from .container import DEFAULT_SCALING, Container
from .record import VARIABLE
from .settings import SCALARS, Settings

GEO_REGIONS = ("us", "eu")  # In these the platform chooses the cloud.


def place(hardware: Hardware) -> str:
    if hardware.region in GEO_REGIONS:
        return hardware.region
    return f"{hardware.vendor} {hardware.region}"


def more_open(access: str, than: str) -> bool:
    """An access that is not known, such as the former `protected`, counts as `authenticated`."""
    ranks = {"private": 0, "public": 2}
    return ranks.get(access, 1) > ranks.get(than, 1)


def access_row(access: str) -> tuple[str, str]:
    if access not in AUDIENCES:
        return "access", access
    return "access", f"{access} ({AUDIENCES[access]})"


def setting_rows(current: Settings, wanted: Settings) -> Iterator[tuple[str, str]]:
    for name in SCALARS:
        old, new = getattr(current, name), getattr(wanted, name)
        if new is not None:
            yield name.replace("_", " "), _step(old, new)


def container_rows(current: Settings, wanted: Settings) -> Iterator[tuple[str, str]]:
    old, new = _describe(current.container or Container()), _describe(wanted.container or Container())
    for name, value in new.items():
        if value or old[name]:
            yield name, _step(old[name], value or "unset")


def variable_rows(current: Settings, wanted: Settings, ours: Collection[str]) -> Iterator[tuple[str, str]]:
    """The dashboard's values are not ours to print."""
    names = (wanted.env.keys() | current.env.keys()) - {VARIABLE}
    for name in sorted(names):
        if name in ours:
            yield f"variable {name}", _step(current.env.get(name), wanted.env.get(name))
        elif name in wanted.env:
            yield f"variable {name}", "kept"
        else:
            yield f"variable {name}", "removed"


def secret_rows(wanted: Settings, sent: Collection[str]) -> Iterator[tuple[str, str]]:
    for name in sorted(wanted.secrets):
        if name in sent:
            yield f"secret {name}", "from this environment"
        else:
            yield f"secret {name}", "kept"


def _describe(container: Container) -> dict[str, object]:
    """The platform's own server needs no more words than its name. Its command is not ours to print, either."""
    [(metric, threshold)] = container.scaling.items()
    rows: dict[str, object] = {
        "server": container.server,
        "image": container.image.get("url"),
        "port": container.image.get("port"),
        "health route": container.image.get("healthRoute"),
        "command": shlex.join([*container.command, *container.args]),
        "scales out at": f"{threshold:g} {metric} a replica",
    }
    if container.server == "platform":
        rows |= dict.fromkeys(("image", "port", "health route", "command"))
        if container.scaling == DEFAULT_SCALING:
            rows["scales out at"] = None
    return rows


def _step(old: object, new: object) -> str:
    if old == new:
        return str(new)
    if old is None:
        return f"unset -> {new}"
    return f"{old} -> {new}"

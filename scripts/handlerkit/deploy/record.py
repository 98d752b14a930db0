"""What a deploy remembers. It is kept in a variable of the endpoint, so that any machine can roll back.

It is sent in the same request as the settings that it describes, so the two cannot part.
"""

import json
from dataclasses import dataclass, replace

from ..errors import Failure
from .settings import Settings

VARIABLE = "HANDLERKIT_DEPLOYMENT"
FORMAT = 1


@dataclass(frozen=True)
class Record:
    revision: str | None = None  # The one that was deployed.
    variables: tuple[str, ...] = ()  # Those that a deploy set. The others come from the dashboard, and are kept.
    previous: Settings | None = None  # Its `env` holds only the variables that a rollback must set.

    def to_text(self) -> str:
        previous = self.previous and self.previous.arguments
        document = {"format": FORMAT, "revision": self.revision, "variables": self.variables, "previous": previous}
        return json.dumps(document, separators=(",", ":"), sort_keys=True)


def read_record(settings: Settings) -> Record:
    """An empty one for an endpoint that was made in the dashboard."""
    if VARIABLE not in settings.env:
        return Record()
    try:
        match json.loads(settings.env[VARIABLE]):
            case {"format": int(found)} if found > FORMAT:
                raise Failure(
                    f"The endpoint's {VARIABLE} has format {found}, but this version reads up to {FORMAT}. "
                    "Upgrade handlerkit."
                )
            case {"format": 1, "revision": str(revision), "variables": list(names), "previous": None}:
                return Record(revision, tuple(names))
            case {
                "format": 1,
                "revision": str(revision),
                "variables": list(names),
                "previous": {"env": {}} as previous,
            }:
                return Record(revision, tuple(names), Settings(**previous))
    except (ValueError, TypeError):
        pass
    raise Failure(f"The endpoint's variable {VARIABLE} is damaged. Delete it in the dashboard, then deploy again.")


def previous_release(current: Settings) -> Settings | None:
    record = read_record(current)
    if record.revision in (None, current.revision):
        return record.previous and replace(record.previous, secrets=current.secrets)
    # The revision has been changed in the dashboard since, so the one before it is the one that was deployed.
    ours = {name: value for name, value in current.env.items() if name in record.variables}
    return replace(current, revision=record.revision, env=ours)


def transition(current: Settings | None, release: Settings, *, working: bool = True) -> Settings:
    """The whole settings that take an endpoint from `current` to `release`, with the way back recorded.

    Settings that were not `working` are nothing to come back to, so the release before them stays on record.
    """
    if current is None:
        return _recorded(release, {}, None)
    record = read_record(current)
    # A variable that has become a secret must leave both the plain ones and the record.
    plain = {name: value for name, value in current.env.items() if name != VARIABLE and name not in release.secrets}
    replaced = {name: value for name, value in plain.items() if name in record.variables or name in release.env}
    kept = {name: value for name, value in plain.items() if name not in replaced}
    unchanged = replace(release, env=kept | dict(release.env)).arguments == replace(current, env=plain).arguments
    if unchanged and not current.env.keys() & release.secrets:
        return replace(current, secrets=release.secrets)
    previous = replace(current, env=replaced) if working else previous_release(current)
    if previous:
        previous = replace(previous, env={k: v for k, v in previous.env.items() if k not in release.secrets})
    return _recorded(release, kept, None if previous and previous.arguments == release.arguments else previous)


def _recorded(release: Settings, kept: dict[str, str], previous: Settings | None) -> Settings:
    record = Record(release.revision, tuple(sorted(release.env)), previous)
    return replace(release, env={**kept, **release.env, VARIABLE: record.to_text()})

"""An endpoint's log, with secrets hidden. The Hub client has no call for it."""

import time
from collections.abc import Iterable, Iterator

from huggingface_hub import constants

from .. import output
from ..errors import Failure
from ..hub import Hub
from ..hub.endpoints import NEEDS_PERMISSION
from ..hub.retry import Refused, Transient
from ..redact import hide_bare_settings, redact, remember
from .symptoms import diagnose

WINDOW = 1000  # Lines asked for at a time.
LINES_AFTER_A_FAILURE = 30
POLL_SECONDS = 2.0


def read_log(hub: Hub, namespace: str, name: str, lines: int = WINDOW) -> list[str]:
    """At least the last `lines`, as the service has them: pass them through `hidden` before showing any."""
    url = f"{constants.INFERENCE_ENDPOINTS_ENDPOINT}/endpoint/{namespace}/{name}/logs"
    try:
        data = hub.request("GET", url, params={"tail": max(lines, WINDOW), "follow": "false"})
    except Refused as error:
        fix = NEEDS_PERMISSION if error.status in (401, 403) else "`handlerkit status` shows whether it runs."
        raise Failure(f"Cannot read the log of {namespace}/{name} ({error}).", fix, kind="no-log") from None
    return data.decode(errors="replace").splitlines()


def hidden(lines: list[str]) -> list[str]:
    """They are redacted together, since a key spans lines. A log may also print the environment."""
    return hide_bare_settings(redact("\n".join(lines))).splitlines()


def follow(hub: Hub, namespace: str, name: str, seen: list[str]) -> Iterator[list[str]]:
    """Each run of new lines, for ever. It polls, so that it outlasts a restart, a redeploy and a lost connection."""
    while True:
        time.sleep(POLL_SECONDS)
        try:
            latest = read_log(hub, namespace, name)
        except Transient as error:
            output.note(error.problem)
            continue
        shared = _overlap(seen[-WINDOW:], latest)
        if seen and not shared and len(latest) >= WINDOW:
            output.note(f"More than {WINDOW} lines came at once, so some may be missing here.")
        if latest[shared:]:
            yield latest[shared:]
        seen = latest or seen


def explain_failure(hub: Hub, namespace: str, name: str, secrets: Iterable[str]) -> None:
    """Show the end of the log, and the fix if one is known. It never raises, since the undoing is still to come."""
    remember(*secrets)
    try:
        log = read_log(hub, namespace, name)
    except (Failure, OSError) as error:
        output.note(str(error))
        return
    if log:
        output.note(f"The log of {namespace}/{name} ends:")
    for line in hidden(log)[-LINES_AFTER_A_FAILURE:]:
        output.note(f"  | {line}")
    show_fix(log)


def show_fix(log: list[str]) -> None:
    symptom = diagnose("\n".join(log[-LINES_AFTER_A_FAILURE:]))
    if symptom:
        output.note(f"likely cause: {symptom.cause}.\nfix: {symptom.fix}.")


def _overlap(before: list[str], after: list[str]) -> int:
    """How many of the first lines of `after` are the last of `before`."""
    for count in range(min(len(before), len(after)), 0, -1):
        if before[-count] == after[0] and before[-count:] == after[:count]:
            return count
    return 0

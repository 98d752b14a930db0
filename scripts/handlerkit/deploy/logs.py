"""An endpoint's log, with secrets hidden, and the troubleshooting page's fix for what it says."""

import glob
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import constants

from .. import output
from ..errors import Failure
from ..hub import Hub
from ..hub.endpoints import NEEDS_PERMISSION
from ..hub.retry import Refused, Transient
from ..redact import PRIVATE_KEY, hide_bare_settings, redact, remember

WINDOW = 1000  # Lines asked for at a time.
LINES_AFTER_A_FAILURE = 30
POLL_SECONDS = 2.0
PAGE = Path(__file__).with_name("troubleshooting.md")  # The wheel carries it, so each fix is written once.
SECTIONS = ("The endpoint does not start", "A request fails")
LINK = re.compile(r"\[(.*?)\]\(.*?\)")


def read_log(hub: Hub, namespace: str, name: str, lines: int = 0) -> list[str]:
    """At least the last `lines`, as the service has them: pass them through `hidden` before showing any."""
    url = f"{constants.INFERENCE_ENDPOINTS_ENDPOINT}/endpoint/{namespace}/{name}/logs"
    try:
        data = hub.request("GET", url, params={"tail": max(lines, WINDOW), "follow": "false"})
    except Refused as error:
        fix = NEEDS_PERMISSION if error.status in (401, 403) else "`handlerkit status` shows whether it runs."
        raise Failure(f"Cannot read the log of {namespace}/{name} ({error}).", fix, kind="no-log") from None
    return data.decode(errors="replace").splitlines()


def hidden(lines: list[str]) -> list[str]:
    """One for each line. Give all that were read, since only its heading marks the lines of a private key."""
    if not lines:
        return []
    text = PRIVATE_KEY.sub(_blank_key, "\n".join(lines))
    return [hide_bare_settings(redact(line)) for line in text.split("\n")]  # A log may print the environment.


def hide_in_logs(*secrets: str | None) -> None:
    """Line by line too, since the platform puts a time before each line of a secret that has several."""
    for secret in filter(None, secrets):
        remember(secret, *map(str.strip, secret.splitlines()))


def follow(hub: Hub, namespace: str, name: str, seen: list[str]) -> Iterator[list[str]]:
    """Each run of new lines, hidden, for ever. It polls, so that it survives a restart and a lost connection."""
    while True:
        time.sleep(POLL_SECONDS)
        try:
            latest = read_log(hub, namespace, name)
        except Transient as error:
            output.note(error.problem)
            continue
        fresh = _new_positions(seen, latest)
        if len(fresh) >= WINDOW:
            output.note(f"More than {WINDOW} lines came at once, so some may be missing here.")
        if fresh:
            shown = hidden(latest)
            yield [shown[position] for position in fresh]
        seen = latest or seen


def explain_failure(hub: Hub, namespace: str, name: str, secrets: Iterable[str]) -> None:
    """Show the end of the log, and the fix if one is known. It never raises, since the undoing is still to come."""
    hide_in_logs(*secrets)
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


def _blank_key(match: re.Match[str]) -> str:
    return match["heading"] + "\n".join("***" for _ in match["key"].split("\n"))


def _new_positions(before: list[str], after: list[str]) -> list[int]:
    """By position where one window continues the other, so that a line may repeat. Else replicas have interleaved."""
    for count in range(min(len(before), len(after)), 0, -1):
        if before[-count] == after[0] and before[-count:] == after[:count]:
            return list(range(count, len(after)))
    known = set(before)
    return [position for position, line in enumerate(after) if line not in known]


@dataclass(frozen=True)
class Symptom:
    phrases: list[str]  # What the page puts in double quotes. An ellipsis stands for any text.
    cause: str
    fix: str

    def shows_in(self, line: str) -> bool:
        patterns = [f"*{glob.escape(phrase)}*".replace("…", "*") for phrase in self.phrases]
        return any(fnmatchcase(line, pattern) for pattern in patterns)


def known_symptoms() -> list[Symptom]:
    symptoms = []
    for section in PAGE.read_text(encoding="utf-8").split("\n## "):
        heading, *lines = LINK.sub(r"\1", section).splitlines()
        for line in lines:
            if heading in SECTIONS and line.startswith("| "):
                symptom, cause, fix = line.strip("| ").split(" | ", 2)
                symptoms.append(Symptom(re.findall(r'"(.+?)"', symptom), cause, fix))
    return symptoms


def diagnose(log: str) -> Symptom | None:
    """The symptom nearest the end, since a start may log an error that it survives."""
    symptoms = known_symptoms()
    for line in reversed(log.splitlines()):
        for symptom in symptoms:
            if symptom.shows_in(line):
                return symptom
    return None

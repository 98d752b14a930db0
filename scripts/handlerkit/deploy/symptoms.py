"""The fixes that the troubleshooting page has for what a log says. The wheel carries that page, as their one home."""

import re
from dataclasses import dataclass
from pathlib import Path

PAGE = Path(__file__).with_name("troubleshooting.md")
SECTIONS = ("The endpoint does not start", "A request fails")
LINK = re.compile(r"\[(.*?)\]\(.*?\)")


@dataclass(frozen=True)
class Symptom:
    phrases: list[str]  # What the page puts in double quotes. An ellipsis stands for any text.
    cause: str
    fix: str

    def shows_in(self, line: str) -> bool:
        return any(_holds(line, phrase) for phrase in self.phrases)


def known_symptoms() -> list[Symptom]:
    symptoms = []
    for section in PAGE.read_text(encoding="utf-8").split("\n## "):
        heading, *lines = LINK.sub(r"\1", section).splitlines()
        if heading in SECTIONS:
            symptoms += [_from_row(line) for line in lines if line.startswith("| ")]
    return [symptom for symptom in symptoms if symptom.phrases]


def diagnose(log: str) -> Symptom | None:
    """The symptom nearest the end, since a start may log an error that it survives."""
    symptoms = known_symptoms()
    for line in reversed(log.splitlines()):
        for symptom in symptoms:
            if symptom.shows_in(line):
                return symptom
    return None


def _from_row(row: str) -> Symptom:
    symptom, cause, fix = row.strip("| ").split(" | ", 2)
    return Symptom(re.findall(r'"(.+?)"', symptom), cause, fix)


def _holds(line: str, phrase: str) -> bool:
    rest = line
    for part in phrase.split("…"):
        start = rest.find(part)
        if start < 0:
            return False
        rest = rest[start + len(part) :]
    return True

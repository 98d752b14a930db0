"""The grammar of a question, in llguidance's Lark. It allows every layout that the contract names."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from .labels import LETTERS
from .text import ANSWER_LABEL, comparable

WORD_START = r"(.*[^A-Za-z.]|(.*[^A-Za-z])?\.)?"
NO_INITIAL = r"([^A-Z].*|[A-Z][a-z].*)?"  # What follows the stop of a label, unlike that of `A.D.`.
# Each style of label, and what an option's text may then not hold, since it would read as a label.
STYLES = {
    "{})": r".*[A-E]\**\).*",
    "({})": r".*[(\[][A-E][)\]].*",
    "{}.": rf"{WORD_START}[A-E]\**\.{NO_INITIAL}",
    "{}:": rf"{WORD_START}[A-E]\**:.*",
}
TERMINALS = rf"""
LINE: /[^\s\p{{Cc}}\p{{Cf}}.*\uFFFD][^\p{{Cc}}\u2028\u2029\uFFFD]*/
TEXT: LINE & ~/.*(පිළිතුර|(?i:answer))[ *]*(වන්නේ ?)?[:：=–-].*/
QUESTION: TEXT & ~/{WORD_START}A\**([):\]].*|\.{NO_INITIAL})/
NO_OPEN_BRACKET: LINE & ~/.*\([^()]*/
OPENING: LINE & /[^).:\]]*/  // What a token may carry past a label, into the next part.
BREAK: /\n{{1,2}}/
"""


@dataclass
class Progress:
    """How far a text that follows the grammar has come."""

    part: int = 0  # 0 is the question, 1 to 4 are the options, and 5 is the answer.
    start: int = 0  # Where it begins, in characters.
    style: str = ""  # That of the first label, which the others follow.
    on_own_line: bool = False  # Whether the last label was.
    options: list[str] = field(default_factory=list)  # Those that are finished.

    @classmethod
    def of(cls, text: str) -> "Progress":
        progress = cls()
        while progress.part <= len(LETTERS):
            any_ending = re.compile("|".join(map(re.escape, progress.endings())))
            found = any_ending.search(text, progress.start)
            if not found:
                break
            if progress.part:
                progress.options.append(text[progress.start : found.start()].strip())
            else:
                progress.style = found[0].strip().replace("A", "{}")
            progress.part += 1
            progress.start = found.end()
            progress.on_own_line = found[0].startswith("\n")
        return progress

    def endings(self) -> list[str]:
        """The texts that end this part and begin the next, the normalised one first."""
        endings = []
        for label in self._next_labels():
            endings += [f"\n{label}", f" {label}"]
        return endings

    def _next_labels(self) -> list[str]:
        if self.part > len(LETTERS):
            return []
        if self.part == len(LETTERS):
            return [ANSWER_LABEL]
        styles = [self.style] if self.style else list(STYLES)
        return [f"{style.format(LETTERS[self.part])} " for style in styles]


def grammar(progress: Progress, answers: Sequence[str] = ()) -> str:
    """The current part, up to the start of the next. `answers` are texts that may stand for the answer's letter.

    No grammar can say "distinct", so each option gets its own, which rules out the options before it.
    """
    if progress.part == 0:
        labels = " | ".join(f'"{style.format("A")} "' for style in STYLES)
        rule = rf"/[ \n]{{0,2}}/ {_with_any_gap('QUESTION')} ({labels}) OPENING?"
    elif progress.part <= len(LETTERS):
        rule = _option(progress)
    else:
        texts = (json.dumps(each, ensure_ascii=False) for each in answers)
        choices = " | ".join([r"/[A-D][).]?|\([A-D]\)/", *texts])
        rule = f'" "? ({choices}) BREAK?'
    return f"start: PART\nPART: {rule}\n{TERMINALS}"


def _option(progress: Progress) -> str:
    no_label = f"~/{STYLES[progress.style]}/"
    no_repeats = [f"~/{_like(option)}/" for option in progress.options]
    text = " & ".join(["TEXT", no_label, *no_repeats])
    if progress.part == len(LETTERS):
        return f'({text}) (BREAK | " ") "{ANSWER_LABEL}"'
    label = f'"{progress.style.format(LETTERS[progress.part])} " OPENING?'
    if progress.part == 1 or progress.style.endswith(")"):
        return f"{_with_any_gap(text)} {label}"
    gap = "BREAK" if progress.on_own_line else '" "'  # A stop or a colon makes a label only in a regular layout.
    return f"({text}) {gap} {label}"


def _with_any_gap(text: str) -> str:
    """On the same line, `B)` would close a bracket that the text left open."""
    return f'(({text}) BREAK | ({text} & NO_OPEN_BRACKET) " ")'


def _like(option: str) -> str:
    """A regular expression for the texts that `comparable` makes equal to this one."""
    characters = "".join(rf"\x{{{ord(each):X}}}[\s\p{{Cf}}]*" for each in comparable(option))
    return rf"(?i:{characters})[.\s\p{{Cf}}]*"

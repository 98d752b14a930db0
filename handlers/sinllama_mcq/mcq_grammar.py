"""The grammar of a question, in llguidance's Lark. It allows every layout that the contract names."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from mcq_labels import LETTERS
from mcq_text import ANSWER_LABEL, comparable

# Each style of label, and what an option's text may then not hold, since it would read as a label.
STYLES = {
    "{})": r".*[A-E]\).*",
    "({})": r".*[(\[][A-E][)\]].*",
    "{}.": r"(.*[^A-Za-z])?[A-E]\**\.([^A-Z].*|[A-Z][a-z].*)?",
    "{}:": r"(.*[^A-Za-z])?[A-E]\**:.*",
}
TERMINALS = r"""
TEXT: /[^\s\p{Cc}\p{Cf}.*\x{FFFD}][^\p{Cc}\x{2028}\x{2029}\x{FFFD}]*/ & ~/.*(පිළිතුර|(?i:answer))[ *]*(වන්නේ ?)?[:：=–-].*/
QUESTION: /[ \n]{0,2}/ (TEXT & ~/(.*[^A-Za-z])?A\**([):\]].*|\.([^A-Z].*|[A-Z][a-z].*)?)/)
BREAK: /\n{1,2}/
GAP: BREAK | " "
"""


@dataclass
class Progress:
    """How far a text that follows the grammar has come."""

    part: int = 0  # 0 is the question, 1 to 4 are the options, and 5 is the answer.
    style: str | None = None
    options: list[str] = field(default_factory=list)  # Those that are finished.

    @classmethod
    def of(cls, text: str) -> "Progress":
        progress, position = cls(), 0
        while endings := progress.endings():
            if not (found := re.compile("|".join(map(re.escape, endings))).search(text, position)):
                break
            if progress.part:
                progress.options.append(text[position : found.start()].strip())
            progress.style = progress.style or found[0].strip().replace("A", "{}")
            progress.part, position = progress.part + 1, found.end()
        return progress

    def endings(self) -> list[str]:
        """The texts that end this part and begin the next, the normalised one first."""
        if self.part < len(LETTERS):
            labels = [f"{style.format(LETTERS[self.part])} " for style in ([self.style] if self.style else STYLES)]
        else:
            labels = [ANSWER_LABEL] if self.part == len(LETTERS) else []
        return [gap + label for label in labels for gap in ("\n", " ")]


def grammar(progress: Progress, answers: Sequence[str] = ()) -> str:
    """No grammar can say "distinct", so it is written anew after each option, to rule that option's text out.

    `answers` are the texts that may stand in place of the answer's letter.
    """
    layouts = []
    for style in [progress.style] if progress.style else STYLES:
        options = [
            " & ".join(["TEXT", f"~/{STYLES[style]}/", *(f"~/{_like(each)}/" for each in progress.options[:index])])
            for index in range(len(LETTERS))
        ]
        labelled = [f'"{style.format(letter)} " ({option})' for letter, option in zip(LETTERS, options, strict=True)]
        # A stop or colon reads as a label only in a regular layout.
        layouts += [f" {gap} ".join(labelled) for gap in (["GAP"] if style.endswith(")") else ["BREAK", '" "'])]
    answer = " | ".join([r"/[A-D][).]?|\([A-D]\)/", *(json.dumps(each, ensure_ascii=False) for each in answers)])
    whole = f'QUESTION GAP ({" | ".join(layouts)}) GAP "{ANSWER_LABEL}" " "? ({answer}) /\\n{{0,2}}/'
    return f"start: MCQ\nMCQ: {whole}\n{TERMINALS}"


def _like(option: str) -> str:
    """A regular expression for the texts that `comparable` makes equal to this one."""
    characters = "".join(rf"\x{{{ord(each):X}}}[\s\p{{Cf}}]*" for each in comparable(option))
    return rf"(?i:{characters})[.\s\p{{Cf}}]*"

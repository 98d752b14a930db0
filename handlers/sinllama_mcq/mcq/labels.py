"""Tells the labels of four options from what only looks like one, such as `A.D. 1505` or `D. S. සේනානායක`."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from common.errors import Fault

LETTERS = "ABCD"
MAX_CANDIDATES = 8  # For each letter. A model that loops can write thousands.

# Not \b or \w, which split Sinhala words at vowel signs.
LABEL = re.compile(
    r"""(?P<line>^[^\S\n]*(?:[-*•][^\S\n]+)?)?
    (?P<bold>\*\*)?
    (?: (?P<open>[(\[]) (?P<enclosed>[A-Ea-e]) [)\]]
      | (?<![A-Za-z]) (?<![A-Za-z]\.) (?P<letter>[A-Ea-e]) (?:\*\*)?
        (?P<mark> \) | : | \.(?![A-Z](?![a-z])) (?![a-z]\.) )
    ) (?(bold)(?:\*\*)?)""",
    re.MULTILINE | re.VERBOSE,
)
INITIAL_BEFORE = re.compile(r"(?<![A-Za-z])[A-Z]\. ?$")
INITIAL_AFTER = re.compile(r" [A-Z]\. ")


class Invalid(Fault):
    """The model's text is not a whole question. The problem becomes the reply's `reason`."""

    kind = "invalid-question"


@dataclass(frozen=True)
class Label:
    letter: str
    style: str  # The label with `A` or `a` for its letter, such as `(A)`.
    start: int
    end: int
    starts_line: bool
    among_initials: bool

    @property
    def weak(self) -> bool:
        """Ordinary prose has `C.` and `D:` too."""
        return self.style[-1] in ".:" and not self.starts_line


def find_labels(text: str) -> list[Label]:
    """Everything that may be a label."""
    labels: list[Label] = []
    for match in LABEL.finditer(text):
        letter, start = match["enclosed"] or match["letter"], match.start()
        before = text[max(0, start - 80) : start].rpartition("\n")[2]
        if match["mark"] == ")" and re.search(r"\([^()]*$", before):
            continue  # It closes a bracket, as in `(vitamin D)`.
        among_initials = False
        if match["mark"] == ".":
            among_initials = bool(INITIAL_BEFORE.search(before) or INITIAL_AFTER.match(text, match.end()))
        starts_line = match["line"] is not None
        labels.append(Label(letter.upper(), _style(match, letter), start, match.end(), starts_line, among_initials))
    return labels


def choose_labels(text: str) -> Sequence[Label]:
    """The labels of options A to D. Two readings that are equally good are refused, never guessed between."""
    labels = find_labels(text)
    candidates = []
    for letter in LETTERS:
        found = [label for label in labels if label.letter == letter]
        if not found:
            raise Invalid(f"There is no option {letter}.")
        candidates.append(found[:MAX_CANDIDATES])
    readings = [each for each in itertools.product(*candidates) if _is_a_layout(each)]
    if not readings:
        raise Invalid("There are not four options, A to D in order.")
    ranks = [_rank(text, reading) for reading in readings]
    best = max(ranks)
    reading = readings[ranks.index(best)]
    if any(_is_stray(label, reading) for label in labels if label not in reading):
        raise Invalid("There are more than four options.")
    if ranks.count(best) > 1:
        raise Invalid("It is not clear where each option begins.")
    return reading


def _style(match: re.Match[str], letter: str) -> str:
    case = "A" if letter.isupper() else "a"
    if match["open"]:
        return f"({case})"
    return case + match["mark"]


def _is_a_layout(reading: Sequence[Label]) -> bool:
    if any(left.end > right.start for left, right in itertools.pairwise(reading)):
        return False
    [(style, count)] = Counter(label.style for label in reading).most_common(1)
    if count == 3 and any(label.style != style and not label.starts_line for label in reading):
        return False  # The odd one is part of some option's text.
    if count < 3 and any(label.among_initials and label.weak for label in reading):
        return False
    breaks = [label.starts_line for label in reading[1:]]
    regular = breaks in ([True, True, True], [False, False, False], [False, True, False])
    return regular or not any(label.weak for label in reading[1:])


def _rank(text: str, reading: Sequence[Label]) -> tuple[int, ...]:
    """Higher is better, and an earlier entry counts for more."""
    first, *later = reading
    starts = [0] + [label.end for label in reading]
    ends = [label.start for label in reading] + [len(text)]
    filled = all(text[start:end].strip() for start, end in zip(starts, ends, strict=True))
    return (
        sum(label.starts_line for label in later),
        -len({label.style for label in reading}),
        filled,
        first.starts_line,
        -sum(label.among_initials for label in reading),
        _line_position(first),  # The last A, since a question may list statements A to D of its own.
        *(-_line_position(label) for label in later),
    )


def _line_position(label: Label) -> int:
    """Where a label stands counts only if it starts a line."""
    return label.start if label.starts_line else 0


def _is_stray(label: Label, reading: Sequence[Label]) -> bool:
    """Whether a label that the reading leaves out is that of one more option."""
    first, last = reading[0], reading[-1]
    if label.start < first.start:
        another_first = label.letter == "A" and label.style == first.style
        return another_first and label.starts_line and label.start > 0
    continues_the_line = label.style == last.style and not last.starts_line
    if label.weak:
        fifth = label.letter == "E" and label.start > last.end + 1 and not label.among_initials
        return fifth and continues_the_line
    return label.starts_line or continues_the_line

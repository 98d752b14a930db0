"""Tells the labels of four options from what only looks like one, such as `A.D. 1505` or `D. S. සේනානායක`."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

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


class Invalid(ValueError):
    """The text is not a whole question. The message says why."""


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
        case = "A" if letter.isupper() else "a"
        style = f"({case})" if match["open"] else case + match["mark"]
        initials = match["mark"] == "." and (INITIAL_BEFORE.search(before) or INITIAL_AFTER.match(text, match.end()))
        labels.append(Label(letter.upper(), style, start, match.end(), match["line"] is not None, bool(initials)))
    return labels


def choose_labels(text: str) -> Sequence[Label]:
    """The labels of options A to D. Two readings that are equally good are refused, never guessed between."""
    labels = find_labels(text)
    candidates = [[each for each in labels if each.letter == letter][:MAX_CANDIDATES] for letter in LETTERS]
    readings = [each for each in itertools.product(*candidates) if _is_a_layout(each)]
    if not readings:
        absent = [letter for letter, found in zip(LETTERS, candidates, strict=True) if not found]
        raise Invalid(f"There is no option {absent[0]}." if absent else "There are not four options, A to D in order.")
    ranked = sorted(((_rank(text, reading), reading) for reading in readings), key=lambda each: each[0], reverse=True)
    (best, reading), *others = ranked
    if _has_strays(reading, labels):
        raise Invalid("There are more than four options.")
    if others and others[0][0] == best:
        raise Invalid("It is not clear where each option begins.")
    return reading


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
    edges = [0, *(edge for label in reading for edge in (label.start, label.end)), len(text)]
    filled = all(text[start:end].strip() for start, end in zip(edges[::2], edges[1::2], strict=True))
    return (
        sum(label.starts_line for label in reading[1:]),
        -len({label.style for label in reading}),
        filled,
        reading[0].starts_line,
        -sum(label.among_initials for label in reading),
        reading[0].start if reading[0].starts_line else 0,  # A question may list statements A to D of its own.
        *(-label.start if label.starts_line else 0 for label in reading[1:]),
    )


def _has_strays(reading: Sequence[Label], labels: list[Label]) -> bool:
    first, last = reading[0], reading[-1]
    for label in labels:
        if label in reading:
            continue
        if label.start < first.start:
            stray = label.starts_line and label.start > 0 and (label.letter, label.style) == ("A", first.style)
        elif label.weak:
            stray = label.letter == "E" and label.start > last.end + 1 and not label.among_initials
            stray = stray and label.style == last.style and not last.starts_line
        else:
            stray = label.starts_line or (label.style == last.style and not last.starts_line)
        if stray:
            return True
    return False

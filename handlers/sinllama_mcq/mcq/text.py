"""Reads a question out of a model's text. Its layout is normalised; its words are never changed or made up."""

import re
import unicodedata
from dataclasses import dataclass

from .labels import LETTERS, Invalid, choose_labels, find_labels

ANSWER_LABEL = "නිවැරදි පිළිතුර:"
ANSWER = re.compile(
    r"""(?:\*\*)? (?:
        (?: (?:නිවැරදි[^\S\n]*)?පිළිතුර | (?<![a-z])(?:correct[^\S\n]+)?answer ) [ *]* (?:වන්නේ\ ?)? [:：=–-]-?
      | ^[^\S\n]*නිවැරදි\ පිළිතුර (?:\ වන්නේ)? (?=\ \(?[A-D](?![a-z]))
    ) (?:\*\*)?""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
ANSWER_LETTER = re.compile(r"[(\[]?([A-Da-d])(?![A-Za-z])[)\].:]*\s*(.*)")


@dataclass(frozen=True)
class Question:
    question: str
    options: list[str]
    answer: str

    def __str__(self) -> str:
        options = [f"{letter}) {option}" for letter, option in zip(LETTERS, self.options, strict=True)]
        return "\n".join([self.question, *options, f"{ANSWER_LABEL} {self.answer}"])


def parse(text: str, *, cut_short: bool = False) -> Question:
    """The first question in `text`, or `Invalid`. `cut_short` says that the model had not finished."""
    text = text.replace("\r\n", "\n").strip(" ")
    marker = _answer_marker(text)
    body = (text[: marker.start()] if marker else text).strip()
    labels = choose_labels(body)
    ends = [label.start for label in labels[1:]] + [len(body)]
    options = [_option(body[label.end : end], label.letter) for label, end in zip(labels, ends, strict=True)]
    question = "\n".join(filter(None, map(str.strip, body[: labels[0].start].split("\n"))))
    if not comparable(question):
        raise Invalid("There is no question before the options.")
    keys = [comparable(option) for option in options]
    for index, key in enumerate(keys):
        if key in keys[:index]:
            raise Invalid(f"Options {LETTERS[keys.index(key)]} and {LETTERS[index]} are the same.")
    answer, line_break, _ = text[marker.end() :].lstrip().partition("\n") if marker else ("", "", "")
    answer = answer.strip() if comparable(answer) in keys else answer.strip().strip("*").strip()  # Bold or not.
    if not answer:
        raise Invalid("There is no answer.")
    if (
        cut_short
        and not line_break
        and any(key.startswith(comparable(answer)) for key in keys if key != comparable(answer))
    ):
        raise Invalid("The answer was cut short.")
    return Question(question, options, _answer_letter(answer, keys))


def answer_line_ended(text: str) -> bool:
    marker = _answer_marker(text)
    return marker is not None and "\n" in text[marker.end() :].lstrip()


def comparable(text: str) -> str:
    """What is left when spaces, joiners, case and a full stop are set aside. For comparing only."""
    letters = unicodedata.normalize("NFC", text).lower()
    return "".join(each for each in letters if not each.isspace() and unicodedata.category(each) != "Cf").rstrip(".")


def _answer_marker(text: str) -> re.Match[str] | None:
    """The first one after the options begin, since a question may itself say "choose the right answer:"."""
    if not ANSWER.search(text):
        return None
    labels = find_labels(text)
    first = next((label.end for label in labels if label.letter == "A"), len(text))
    second = next((label.end for label in labels if label.letter == "B" and label.start >= first), first)
    return ANSWER.search(text, second)


def _option(text: str, letter: str) -> str:
    first, *wrapped = (line.strip() for line in text.strip().split("\n"))
    if any(not line or ":" in line for line in wrapped):
        raise Invalid(f"Option {letter} is followed by text that may not belong to it.")
    if not comparable(option := " ".join([first, *wrapped])):
        raise Invalid(f"Option {letter} is empty.")
    return option


def _answer_letter(answer: str, keys: list[str]) -> str:
    match = ANSWER_LETTER.fullmatch(answer)
    if match and not comparable(match[2]):
        return match[1].upper()
    if comparable(answer) in keys:
        return LETTERS[keys.index(comparable(answer))]
    if match and _agrees(match[2], LETTERS.index(match[1].upper()), keys):
        return match[1].upper()
    raise Invalid("The answer is not one of the options.")


def _agrees(rest: str, index: int, keys: list[str]) -> bool:
    """Whether what follows an answer's letter is that option's text, "is", or a remark that names no other option."""
    said = comparable(rest).lstrip("*-–:").rstrip("*")
    if said in (keys[index].strip("*"), f"({keys[index]})", "වේ", "ය", "යි"):
        return True
    remark = said.removeprefix(keys[index]) if said.startswith(keys[index]) else comparable(rest)
    names_another = re.search(r"(?<![A-Za-z.])[A-D](?![A-Za-z.])", rest) or any(
        key in remark for key in keys if key != keys[index]
    )
    return remark.startswith(("(", "-", "–", ".", ",")) and not names_another

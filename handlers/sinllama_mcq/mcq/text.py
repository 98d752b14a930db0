"""Reads a question out of a model's text. Its layout is normalised; its words are never changed or made up."""

import re
import unicodedata
from dataclasses import dataclass

from .labels import LETTERS, Invalid, Label, choose_labels, find_labels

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
    body, after_marker = text, ""
    if marker:
        body, after_marker = text[: marker.start()], text[marker.end() :]
    body = body.strip()

    labels = choose_labels(body)
    ends = [label.start for label in labels[1:]] + [len(body)]
    options = [_option(body[label.end : end], label.letter) for label, end in zip(labels, ends, strict=True)]
    question = _question(body[: labels[0].start])
    keys = [comparable(option) for option in options]
    for index, key in enumerate(keys):
        if key in keys[:index]:
            raise Invalid(f"Options {LETTERS[keys.index(key)]} and {LETTERS[index]} are the same.")
    answer = _answer(after_marker, keys, cut_short)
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
    after_a = _end_of_label(labels, "A", 0) or len(text)
    after_b = _end_of_label(labels, "B", after_a) or after_a
    return ANSWER.search(text, after_b)


def _end_of_label(labels: list[Label], letter: str, start: int) -> int | None:
    for label in labels:
        if label.letter == letter and label.start >= start:
            return label.end
    return None


def _question(text: str) -> str:
    lines = [line.strip() for line in text.split("\n")]
    question = "\n".join(line for line in lines if line)
    if not comparable(question):
        raise Invalid("There is no question before the options.")
    return question


def _option(text: str, letter: str) -> str:
    first, *wrapped = (line.strip() for line in text.strip().split("\n"))
    if any(not line or ":" in line for line in wrapped):
        raise Invalid(f"Option {letter} is followed by text that may not belong to it.")
    option = " ".join([first, *wrapped])
    if not comparable(option):
        raise Invalid(f"Option {letter} is empty.")
    return option


def _answer(after_marker: str, keys: list[str], cut_short: bool) -> str:
    line, line_break, _ = after_marker.lstrip().partition("\n")
    answer = line.strip()
    if comparable(answer) not in keys:
        answer = answer.strip("*").strip()  # It may be bold.
    if not answer:
        raise Invalid("There is no answer.")
    said = comparable(answer)
    may_go_on = any(key.startswith(said) and key != said for key in keys)
    if cut_short and not line_break and may_go_on:
        raise Invalid("The answer was cut short.")
    return answer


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
    remark = comparable(rest)
    if said.startswith(keys[index]):
        remark = said.removeprefix(keys[index])
    names_a_letter = re.search(r"(?<![A-Za-z.])[A-D](?![A-Za-z.])", rest)
    names_another_option = any(key in remark for key in keys if key != keys[index])
    return remark.startswith(("(", "-", "–", ".", ",")) and not names_a_letter and not names_another_option

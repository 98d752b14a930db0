"""Questions in SQuAD's format, and SQuAD's F1."""

import json
import string
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from handlerkit.common.files import read_text

NEEDS_A_FILE = "Skipped: give a SQuAD-format file, as in `make bench ARGS='--squad FILE'`."


@dataclass(frozen=True)
class Question:
    context: str
    text: str
    answers: list[str]

    def f1(self, answer: str) -> float:
        return max(_overlap(_words(answer), _words(right)) for right in self.answers)


def read_questions(path: Path) -> list[Question]:
    return [
        Question(paragraph["context"], asked["question"], [answer["text"] for answer in asked["answers"]])
        for article in json.loads(read_text(path))["data"]
        for paragraph in article["paragraphs"]
        for asked in paragraph["qas"]
        if asked["answers"]
    ]


def _words(text: str) -> Counter[str]:
    words = text.lower().translate(str.maketrans("", "", string.punctuation)).split()
    return Counter(word for word in words if word not in ("a", "an", "the"))


def _overlap(given: Counter[str], right: Counter[str]) -> float:
    return 2 * (given & right).total() / max(1, given.total() + right.total())

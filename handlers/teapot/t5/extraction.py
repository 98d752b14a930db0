"""Typed values: the question to ask for each field, and the value in the model's answer."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

from common.errors import Refusal
from common.fields import Spec, field, show

NUMBER = re.compile(
    r"(?P<sign>(?<![\w.])[-\u2212])?[$\u00a3\u20ac]?"
    r"(?P<digits>\d+(?:[.,]\d+)*|(?<!\w)\.\d+)"
    r"(?: ?(?P<scale>thousand|[mb]illion|trillion)\b)?"
)
PLAIN_DIGITS = re.compile(r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d*)(?:\.\d+)?")
SCALES = {None: 1, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
SPELLED = {word: n for n, word in enumerate(SMALL.split())} | {word: 20 + 10 * n for n, word in enumerate(TENS.split())}
ANSWERS = {"yes": True, "true": True, "no": False, "false": False}

Value = str | int | float | bool | None


@dataclass(frozen=True, kw_only=True)
class Field:
    name: str = field(help="The key of the value in the reply.")
    type: Literal["string", "integer", "number", "boolean"] = "string"
    description: str = ""

    @property
    def question(self) -> str:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|[_\s-]+", " ", self.name).strip().lower()
        description = self.description.strip()
        subject = f"{words} ({description})" if description else words
        if description.endswith("?"):
            question = description
        elif self.type == "boolean":
            question = f"{subject}?"
        else:
            question = f"What is the {subject}?"
        if self.type == "boolean":
            return f"Answer yes or no: {question}"
        return question

    def read(self, answer: str) -> Value:
        """The answer as this field's type, or None if it holds no such value or several."""
        if self.type == "string":
            return answer.strip() or None
        if self.type == "boolean":
            return _boolean(answer.lower())
        number = _number(answer.lower())
        if number is None or not math.isfinite(number):
            return None
        if self.type == "number":
            return float(number)
        if number != int(number) or abs(number) >= 2**63:  # The server's serialiser refuses one beyond 64 bits.
            return None
        return int(number)


def parse_fields(declared: dict[str, Any] | list[Any], most: int) -> list[Field]:
    """Accepts `{name: type}`, `{name: {type, description}}`, and a list of names or of `{name, type, description}`."""
    if not 0 < len(declared) <= most:
        problem = f"fields has {len(declared):,} entries, but must have 1 to {most} (MAX_BATCH_ITEMS)."
        raise Refusal(problem, "Send that many.")
    parsed: dict[str, Field] = {}
    for label, table in _tables(declared):
        each = Spec(type=Field).parse(table, label)
        if not each.name.strip() or each.name in parsed:
            raise Refusal(f"{label} has the blank or repeated name {show(each.name)}.", "Give each field its own.")
        parsed[each.name] = each
    return list(parsed.values())


def _tables(declared: dict[str, Any] | list[Any]) -> Iterator[tuple[str, Any]]:
    """What errors call each field, and the field in its longest form."""
    if isinstance(declared, dict):
        for name, table in declared.items():
            if not isinstance(table, dict):
                table = {"type": table}
            yield f"fields[{show(name)}]", {**table, "name": name}
    else:
        for index, table in enumerate(declared):
            if isinstance(table, str):
                table = {"name": table}
            yield f"fields[{index}]", table


def _boolean(text: str) -> bool | None:
    first_word = re.search(r"\w+", text)
    if not first_word:
        return None
    return ANSWERS.get(first_word[0])


def _number(text: str) -> Decimal | None:
    found = list(NUMBER.finditer(text))
    if not found:
        return _spelled(re.findall(r"[a-z]+", text))
    if len(found) > 1 or not PLAIN_DIGITS.fullmatch(found[0]["digits"]):
        return None  # "5 to 10" and "1.234,5" have no one reading.
    number = Decimal(found[0]["digits"].replace(",", "")) * SCALES[found[0]["scale"]]
    return -number if found[0]["sign"] else number


def _spelled(words: list[str]) -> Decimal | None:
    """Zero to ninety-nine, in words."""
    if {"hundred", "dozen", "half", "point", "minus", "negative", *SCALES} & set(words):
        return None
    match [SPELLED[word] for word in words if word in SPELLED]:
        case [number]:
            return Decimal(number)
        case [tens, units] if tens >= 20 and 0 < units < 10:
            return Decimal(tens + units)
    return None

"""What can be told from an answer: that it is a refusal, or that it loops."""

import re
from collections.abc import Sequence

# These match an answer's words in lower case, each followed by one space, so "don't" is "don t ".
APOLOGY = (
    r"(?:(?:i am |i m |im )?(?:so |very |really )?(?:sorry|afraid) |i apologi[sz]e |(?:my )?apologies |unfortunately )"
)
DO_NOT = r"(?:do not|don t|dont) "
DOES_NOT = r"(?:does not|doesn t|doesnt) "
CANNOT = r"(?:cannot|can not|can t|cant|could not|couldn t|(?:am|m) (?:unable|not able) to) "
SOURCE = r"(?:the|this) (?:provided |given )?(?:context|text|passage|document)(?: provided| given)? "
# What follows the noun tells "information on the tower" from "information technology".
INFORMATION = (
    r"(?:(?:access to|any|enough|sufficient|specific|more|further|the|that|this|such|an) )*"
    r"(?:information|info|details|answer) "
    r"(?:$|(?:on|about|regarding|concerning|related|as|to|for|of|in|from|available|provided|given|that|you) )"
)
WAYS_TO_REFUSE = (
    rf"i {DO_NOT}(?:have|see) {INFORMATION}",
    rf"i have no {INFORMATION}",
    rf"i {CANNOT}(?:find|provide|give) {INFORMATION}",
    rf"i {CANNOT}answer (?:$|(?:that|this|it) $|(?:that|this|the|your) question )",
    rf"i {DO_NOT}know (?:that |the answer (?:to (?:that|this|your) (?:question )?)?)?$",
    rf"there is (?:no|not enough) {INFORMATION}(?:\w+ )*?{SOURCE}",
    rf"{SOURCE}{DOES_NOT}(?:provide|contain|give|include|have) {INFORMATION}",
    rf"{SOURCE}{DOES_NOT}(?:mention|specify|say|answer) ",
)
# Only at the start: an answer may well quote somebody who has no information.
REFUSAL = re.compile(rf"(?:{APOLOGY}(?:but |however )?)?(?:{'|'.join(WAYS_TO_REFUSE)})")
MIN_LOOP_TOKENS = 16


def is_refusal(text: str) -> bool:
    """Whether the model says that it has no information. An apology or a "no" alone may be a real answer."""
    words = re.findall(r"\w+", text.lower())
    return bool(REFUSAL.match(" ".join(words) + " "))


def loops(ids: Sequence[int]) -> bool:
    """Whether the ids end in one run repeated: three times over, or twice if it is long."""
    for period in range(1, len(ids) // 2 + 1):
        repeats = 2 if period >= MIN_LOOP_TOKENS else 3
        span = max(MIN_LOOP_TOKENS, repeats * period)
        if span > len(ids):
            continue
        if all(ids[-back] == ids[-back - period] for back in range(1, span - period + 1)):
            return True
    return False

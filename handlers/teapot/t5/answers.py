"""What can be told from an answer: that it is the refusal, or that it loops."""

import re
from collections.abc import Sequence

REFUSAL = re.compile(r"i (am|m) sorry but i (don t|dont|do not) have any information on that\b")
MIN_LOOP_TOKENS = 16


def is_refusal(text: str) -> bool:
    return bool(REFUSAL.match(" ".join(re.findall(r"\w+", text.lower()))))


def loops(ids: Sequence[int]) -> bool:
    """Whether the ids end in one run repeated: three times over, or twice if it is long."""
    for period in range(1, len(ids) // 2 + 1):
        span = 2 * period if period >= MIN_LOOP_TOKENS else max(MIN_LOOP_TOKENS, 3 * period)
        if span <= len(ids) and all(ids[-back] == ids[-back - period] for back in range(1, span - period + 1)):
            return True
    return False

"""Splits a reply into reasoning, content and calls as it is written, and switches the grammar on where it applies."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from .markers import TAG, CallForm
from .tools import Offer, new_call

if TYPE_CHECKING:
    from .grammar import Constraint


class Phase(Enum):
    OPENING = auto()  # Content, unless it opens with the reasoning's tag.
    REASONING = auto()
    CONTENT = auto()
    CALLS = auto()


@dataclass
class Parts:
    """What a reply holds beside its content."""

    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    has_cut_call: bool = False


@dataclass(frozen=True)
class Layout:
    """What one reply may hold. `form` is None if it may not call."""

    first: Phase
    think: tuple[str, str]
    offer: Offer
    form: CallForm | None
    has_format: bool

    @property
    def is_bound(self) -> bool:
        """All that follows the reasoning is under the grammar."""
        return self.has_format or self.offer.required


class ReplyParser:
    """It reads each token before the next is chosen, so whole and streamed replies are split alike."""

    def __init__(self, layout: Layout, constraint: "Constraint | None") -> None:
        self._layout, self._constraint = layout, constraint
        self._phase = layout.first
        self._ids: list[int] = []
        self._held = ""  # It may yet become a marker, or be the white space before one.
        self._has_text = False  # In this phase.
        self._skips_space = self._phase is Phase.REASONING
        self._reasoning: list[str] = []
        self._calls: list[str] = []
        self.thought = ""  # The reasoning that the latest token settled.

        self._openers: dict[str, str] = {}
        self._leading_openers: dict[str, str] = {}
        if layout.form and layout.is_bound:  # A tag in a JSON string opens nothing.
            self._leading_openers = layout.form.leading_openers | layout.form.openers
        elif layout.form:
            self._leading_openers, self._openers = layout.form.leading_openers, layout.form.openers

        if constraint and layout.is_bound and self._phase is not Phase.REASONING:
            constraint.begin(0, may_think=self._phase is Phase.OPENING)
        elif constraint:
            constraint.pause(may_end=not layout.is_bound)

    def needs(self, special: str) -> bool:
        """Whether this special token, which a reply would hide, is part of a marker here."""
        if self._phase is Phase.CALLS:
            return True
        leading, anywhere = self._markers()
        return any(special in TAG.findall(marker) for marker in (*leading, *anywhere))

    def add(self, token: int, text: str) -> str:
        """The content that this token settles."""
        self._ids.append(token)
        self.thought = ""
        self._held += text
        content = ""
        while self._phase is not Phase.CALLS:
            before, marker, self._held = self._split()
            content += self._settle(before)
            if marker is None:
                return content
            self._enter(marker)

        self._calls.append(self._held)
        self._held = ""
        if self._layout.has_format and self._constraint and not self._constraint.may_be_call(self._ids):
            return self._not_a_call()
        return content

    def finish(self, rest: str, *, is_cut: bool) -> str:
        """The content that was held back. `rest` is an incomplete character, if the reply ends in one."""
        held = self._held + rest
        if self._phase is Phase.CALLS:
            return ""
        if self._phase is Phase.REASONING:
            return self._settle(held.rstrip())
        if is_cut and any(opener.startswith(held.strip()) for opener in self._leading_openers | self._openers):
            return ""
        return self._settle(held)

    def parts(self) -> Parts:
        parts = Parts("".join(self._reasoning), has_cut_call=self._layout.offer.required)
        if self._calls and self._layout.form:
            names = [tool.name for tool in self._layout.offer.allowed]
            calls = list(self._layout.form.read("".join(self._calls), names))
            parts.calls = [new_call(*call) for call in calls if call]
            parts.has_cut_call = None in calls
        return parts

    def _markers(self) -> tuple[list[str], list[str]]:
        """Those that can come next: only before any text, and anywhere."""
        opens_reasoning, closes_reasoning = self._layout.think
        if self._phase is Phase.REASONING:
            return [], [closes_reasoning]
        if self._has_text:
            return [], list(self._openers)
        leading = list(self._leading_openers)
        if self._phase is Phase.OPENING:
            leading.append(opens_reasoning)
        return leading, list(self._openers)

    def _split(self) -> tuple[str, str | None, str]:
        """The held text as what is settled, the marker that follows if one does, and the rest."""
        held, opening = self._held, self._held.lstrip()
        leading, anywhere = self._markers()
        for marker in leading:
            if opening.startswith(marker):
                return "", marker, opening.removeprefix(marker)
        if any(marker.startswith(opening) for marker in leading):
            return "", None, held
        if not anywhere:
            return held, None, ""

        for marker in anywhere:
            before, found, rest = held.partition(marker)
            if found:
                return before.rstrip(), marker, rest
        settled = held[: start_of_partial(held, anywhere)].rstrip()
        return settled, None, held[len(settled) :]

    def _settle(self, text: str) -> str:
        """Returns the text if it is content."""
        if self._skips_space and not self._has_text:
            text = text.lstrip()
        if not text:
            return ""
        self._has_text = True
        if self._phase is Phase.REASONING:
            self.thought += text
            self._reasoning.append(text)
            return ""
        return "" if self._layout.offer.required else text

    def _enter(self, marker: str) -> None:
        constraint, is_bound = self._constraint, self._layout.is_bound
        self._has_text, self._skips_space = False, True
        if self._phase is Phase.REASONING:
            self._phase = Phase.CONTENT
            if constraint and is_bound:
                constraint.begin(len(self._ids), may_skip_lines=True)
                self._hand_over(constraint, self._held.lstrip())
        elif marker == self._layout.think[0]:
            self._phase = Phase.REASONING
            if constraint:
                constraint.pause(may_end=not is_bound)
        else:
            self._phase = Phase.CALLS
            if constraint and not is_bound:
                marker = (self._leading_openers | self._openers)[marker]
                constraint.begin(len(self._ids))
                constraint.take(marker)
                self._hand_over(constraint, self._held)
            self._calls.append(marker)

    def _hand_over(self, constraint: "Constraint", rest: str) -> None:
        """The token that ends a marker may run on past it, unmasked. What the grammar refuses of that is dropped."""
        self._held = rest if constraint.take(rest) else ""

    def _not_a_call(self) -> str:
        """A reply in the request's format began as a bare call does."""
        text, self._calls = "".join(self._calls), []
        self._phase = Phase.CONTENT
        return self._settle(text)


def start_of_partial(text: str, wholes: Collection[str]) -> int:
    """Where the longest end of `text` starts that may yet become one of `wholes`."""
    for start in range(len(text)):
        if any(whole.startswith(text[start:]) for whole in wholes):
            return start
    return len(text)

"""Puts messages through a model's chat template, in the form that it takes, with the users' text kept literal."""

from typing import Any

import jinja2

from ..errors import Refusal
from ..literal import LiteralText
from .messages import Messages

Parts = list[dict[str, Any]]


class ChatTemplate:
    """`owner` is a processor, whose template takes content as a list of `parts`, or a tokenizer, which takes text."""

    def __init__(self, owner: Any, literal: LiteralText, *, parts: bool) -> None:
        self._owner, self._literal, self._parts = owner, literal, parts
        # Some templates need a system prompt as parts, and others, such as Llama's, would print the list itself.
        self._takes_system_parts = parts and self._writes_system(_as_parts("(system)"))
        self._takes_system = self._takes_system_parts or self._writes_system("(system)")

    def apply(self, messages: Messages, warnings: list[str] | None = None, **options: Any) -> Any:
        """What `apply_chat_template` gives with these options, ending in the generation prompt."""
        if not self._takes_system and any(message["role"] == "system" for message in messages):
            messages = _without_system_role(messages)
            if warnings is not None:
                warnings.append("The model's template has no system role, so that text opens the user's message.")
        escaped = [{**message, "content": self._content(message)} for message in messages]
        try:
            return self._owner.apply_chat_template(escaped, add_generation_prompt=True, **options)
        except (jinja2.TemplateError, ValueError) as error:
            problem = f"The model's template or processor refuses these inputs: {str(error).rstrip('.')}."
            raise Refusal(problem, "Change the messages to suit it.", kind="template") from None

    def _content(self, message: dict[str, Any]) -> str | Parts:
        parts = _as_parts(message["content"])
        takes_parts = self._parts
        if message["role"] == "system":
            takes_parts = self._takes_system_parts
        if not takes_parts and all("text" in part for part in parts):
            return self._literal.escape("".join(part["text"] for part in parts))
        return [self._escaped(part) for part in parts]

    def _escaped(self, part: dict[str, Any]) -> dict[str, Any]:
        if "text" in part:
            return part | {"text": self._literal.escape(part["text"])}
        return part

    def _writes_system(self, content: str | Parts) -> bool:
        """A template with no system role may raise an error, or leave the message out without a word."""
        question = {"role": "user", "content": "(user)"}
        probe = [{"role": "system", "content": content}, {**question, "content": self._content(question)}]
        try:
            prompt = self._owner.apply_chat_template(probe, tokenize=False)
        except (jinja2.TemplateError, TypeError, ValueError):
            return False
        return "(system)" in prompt and "'(system)'" not in prompt


def _as_parts(content: str | Parts | None) -> Parts:
    """Never empty, since templates assume a first part."""
    if content and isinstance(content, list):
        return content
    return [{"type": "text", "text": content or ""}]


def _without_system_role(messages: Messages) -> Messages:
    """Each system message becomes the start of the next user message."""
    kept: Messages = []
    waiting: Parts = []
    for message in messages:
        parts = _as_parts(message["content"])
        if message["role"] == "system":
            waiting += [*parts, *_as_parts("\n\n")]
        elif message["role"] == "user":
            kept.append({**message, "content": waiting + parts})
            waiting = []
        else:
            kept.append(message)
    if waiting:
        kept.append({"role": "user", "content": waiting})
    return kept

"""Puts messages through a model's chat template, in the form that it takes, with the users' text kept literal."""

import contextlib
import inspect
import json
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import _get_template_variables

from ..errors import Refusal
from ..fields import Spec, show
from ..literal import MARK, LiteralText
from .markers import BARE, learn_markers
from .messages import Messages
from .tools import Offer, template_id

Parts = list[dict[str, Any]]

# A template is a program, and fails as one does on a value that it did not expect.
TEMPLATE_ERRORS = (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError)
MAX_DEPTH = 100  # Of JSON that a template is given. It and Python recurse through that.


class ChatTemplate:
    """`owner` is a processor, whose template takes content as a list of `parts`, or a tokenizer, which takes text."""

    def __init__(self, owner: Any, literal: LiteralText, ends: Collection[int], *, parts: bool) -> None:
        self._owner, self._literal, self._parts = owner, literal, parts
        self._tokenizer = tokenizer = owner.tokenizer if parts else owner
        # Some templates need a system prompt as parts, and others, such as Llama's, would print the list itself.
        self._takes_system_parts = parts and self._writes_system(_as_parts("(system)"))
        self._takes_system = self._takes_system_parts or self._writes_system("(system)")
        end_tokens = [token for token in tokenizer.convert_ids_to_tokens(sorted(ends)) if token]
        stated = getattr(tokenizer, "response_template", None)
        self.markers = learn_markers(self._probe, str(owner.chat_template), stated, end_tokens)

    def options(self, offer: Offer, variables: Mapping[str, Any], warnings: list[str]) -> dict[str, Any]:
        """The tools and a request's `chat_template_kwargs`, for `apply`."""
        for name in self._reserved & variables.keys():
            problem = f"chat_template_kwargs has {show(name)}, which the server sets."
            raise Refusal(problem, "Leave it out.", kind="template")
        # A processor would take any other name for an option of its own.
        read = {name: value for name, value in variables.items() if name in self._variables}
        if variables and not read:
            warnings.append(f"Ignored chat_template_kwargs, since the template reads none of {show(list(variables))}.")
        options = {name: self._escaped_json(value, f"chat_template_kwargs.{name}") for name, value in read.items()}
        if offer.shown and self.markers.shows_tools:
            options["tools"] = [self._escaped_json(tool.declaration, tool.label) for tool in offer.shown]
        return options

    def apply(self, messages: Messages, warnings: list[str] | None = None, **options: Any) -> Any:
        """What `apply_chat_template` gives with these options. By default it ends in the generation prompt."""
        if not self._takes_system and any(message["role"] == "system" for message in messages):
            messages = _without_system_role(messages)
            if warnings is not None:
                warnings.append("The model's template has no system role, so that text opens the user's message.")
        if not self.markers.writes_results:
            messages = _without_tool_role(messages)
        escaped = [self._message(message) for message in messages]
        try:
            return self._owner.apply_chat_template(escaped, **{"add_generation_prompt": True} | options)
        except TEMPLATE_ERRORS as error:
            cause = str(error).partition("Final message to continue")[0]  # The rest quotes the whole prompt.
            problem = f"The model's template or processor refuses these inputs: {cause.rstrip('.')}."
            raise Refusal(problem, "Change the messages to suit it.", kind="template") from None

    @cached_property
    def _variables(self) -> frozenset[str]:
        templates = self._owner.chat_template
        sources = templates.values() if isinstance(templates, dict) else [templates]
        return frozenset().union(*map(_get_template_variables, sources))

    @cached_property
    def _reserved(self) -> set[str]:
        arguments = set(inspect.signature(self._owner.apply_chat_template).parameters) - {"documents"}
        tokens = {name for name in self._variables if name.endswith("_token")}
        return {"messages", "conversations", *arguments, *tokens, *self._tokenizer.special_tokens_map}

    def _message(self, message: dict[str, Any]) -> dict[str, Any]:
        escaped = {**message, "content": self._content(message)}
        for key in message.keys() & {"name", "reasoning_content"}:
            escaped[key] = self._escaped_json(message[key], key)
        if message["role"] == "tool":
            escaped["tool_call_id"] = template_id(message.get("tool_call_id", ""))
        if not message.get("tool_calls"):
            return escaped

        escaped["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        if not self.markers.writes_calls:
            functions = [call["function"] for call in escaped.pop("tool_calls")]
            written = (self.markers.form or BARE).write((each["name"], each["arguments"]) for each in functions)
            escaped["content"] = _followed_by(escaped["content"], written)
        return escaped

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        """Templates take the arguments as an object, and would quote a text. One that is not JSON stays a text."""
        function = dict(call["function"])
        if isinstance(function["arguments"], str):
            with contextlib.suppress(ValueError, RecursionError):
                function["arguments"] = json.loads(function["arguments"])
        escaped = self._escaped_json(function, "A call in messages")
        return {"id": template_id(call.get("id", "")), "type": "function", "function": escaped}

    def _escaped_json(self, value: Any, label: str, depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise Refusal(f"{label} is nested over {MAX_DEPTH} levels deep.", "Flatten it.", kind="too-large")
        if isinstance(value, str):
            return _Escaped(self._literal.escape(Spec(type=str).parse(value, label)))
        if isinstance(value, list):
            return [self._escaped_json(entry, label, depth + 1) for entry in value]
        if isinstance(value, dict):
            keys = [self._escaped_json(key, label) for key in value]
            return dict(zip(keys, self._escaped_json(list(value.values()), label, depth), strict=True))
        return value

    def _content(self, message: dict[str, Any]) -> str | Parts:
        parts = _as_parts(message.get("content"))
        takes_parts = self._parts and message["role"] != "tool"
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
        prompt = self._render(probe)
        return "(system)" in prompt and "'(system)'" not in prompt

    def _probe(self, messages: Messages, tools: list[Any]) -> str:
        return self._render(
            [{**message, "content": self._content(message)} for message in messages], tools=tools or None
        )

    def _render(self, messages: Messages, **options: Any) -> str:
        try:
            return str(self._owner.apply_chat_template(messages, tokenize=False, **options))
        except TEMPLATE_ERRORS:
            return ""


class _Escaped(str):
    """Some templates, such as SmolLM3's, print a tool as Python does, which would spell out the marks."""

    def __repr__(self) -> str:
        return re.sub(r"(\\\\)|\\ufdd0", lambda found: found[1] or MARK, super().__repr__())


def _as_parts(content: str | Parts | None) -> Parts:
    """Never empty, since templates assume a first part."""
    if content and isinstance(content, list):
        return content
    return [{"type": "text", "text": content or ""}]


def _followed_by(content: str | Parts, text: str) -> str | Parts:
    if isinstance(content, str):
        return f"{content}\n{text}" if content else text
    return [*content, *_as_parts(text)]


def _without_tool_role(messages: Messages) -> Messages:
    """Results become the user's. Those in a row, and what the user says next, are one turn, as many templates need."""
    kept: Messages = []
    follows_result = False
    for message in messages:
        if follows_result and message["role"] in ("tool", "user"):
            kept[-1]["content"] += [*_as_parts("\n\n"), *_as_parts(message["content"])]
        elif message["role"] == "tool":
            kept.append({"role": "user", "content": list(_as_parts(message["content"]))})
        else:
            kept.append(message)
        follows_result = message["role"] == "tool"
    return kept


def _without_system_role(messages: Messages) -> Messages:
    """Each system message becomes the start of the next user message."""
    kept: Messages = []
    waiting: Parts = []
    for message in messages:
        parts = _as_parts(message.get("content"))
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

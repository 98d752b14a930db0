"""The tools that a request offers, in OpenAI's chat form, and which of them the reply may or must call."""

import hashlib
import re
import secrets
import string
from dataclasses import dataclass
from typing import Any

from ..errors import Refusal
from ..fields import Spec, show

MAX_TOOLS = 512
NAME = re.compile(r"[\w.:/-]{1,128}")  # Wider than OpenAI's, for MCP servers. None of these needs escaping in JSON.
MODES = ("auto", "none", "required")
ID_LENGTH = 9  # Mistral's templates refuse any other.


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    strict: bool
    label: str  # Its place in the request, for messages.
    declaration: dict[str, Any]  # As a template takes it.


@dataclass(frozen=True)
class Offer:
    """The prompt lists the `shown` tools, and the reply may call the `allowed` ones."""

    shown: tuple[Tool, ...] = ()
    allowed: tuple[Tool, ...] = ()
    required: bool = False
    parallel: bool = False
    withheld: bool = False  # There are tools, and the choice is `none`.


def read_offer(sent: list[Any] | None, choice: str | dict[str, Any], *, parallel: bool) -> Offer:
    tools = _read_tools(sent or [])
    match choice:
        case "none":
            return Offer(withheld=bool(tools))
        case "auto" | "required":
            mode, names = choice, list(tools)
        case {"type": "function", "function": {"name": str(name)}}:
            mode, names, parallel = "required", [name], False
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(listed)}}:
            names = list(_read_tools(listed, "tool_choice.allowed_tools.tools"))
        case _:
            fix = f'Send one of {MODES}, or {{"type": "function", "function": {{"name": NAME}}}}.'
            raise Refusal(f"tool_choice is {show(choice)}.", fix, kind="bad-tools")

    for name in names:
        if name not in tools:
            problem = f"tool_choice names {show(name)}, but tools has {show(list(tools))}."
            raise Refusal(problem, "Name one of those.", kind="bad-tools")
    if mode == "required" and not names:
        raise Refusal("tool_choice requires a call, but offers no tool.", "Send tools too.", kind="bad-tools")
    return Offer(tuple(tools.values()), tuple(tools[name] for name in names), mode == "required", parallel)


def new_call(name: str, arguments: str) -> dict[str, Any]:
    call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def template_id(call_id: str) -> str:
    """An id that every template takes, since a conversation may hold those of other servers."""
    if len(call_id) == ID_LENGTH and call_id.isalnum():
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:ID_LENGTH]


def _read_tools(sent: list[Any], label: str = "tools") -> dict[str, Tool]:
    if len(sent) > MAX_TOOLS:
        raise Refusal(f"{label} has {len(sent):,} entries; the limit is {MAX_TOOLS}.", "Send fewer.", kind="too-large")
    tools: dict[str, Tool] = {}
    for index, entry in enumerate(sent):
        tool = _tool(entry, f"{label}[{index}]")
        if tool.name in tools:
            problem = f"{tools[tool.name].label} and {tool.label} are both named {show(tool.name)}."
            raise Refusal(problem, "Rename one.", kind="bad-tools")
        tools[tool.name] = tool
    return tools


def _tool(entry: Any, label: str) -> Tool:
    match entry:
        case {"function": dict(sent)} if entry.get("type", "function") == "function":
            function = {key: value for key, value in sent.items() if value is not None}
        case _:
            fix = 'Send {"type": "function", "function": {"name": NAME, "parameters": SCHEMA}}.'
            raise Refusal(f"{label} is {show(entry)}, but only functions can be called.", fix, kind="bad-tools")

    name = function.get("name")
    if not isinstance(name, str) or not NAME.fullmatch(name):
        fix = "Send up to 128 letters, digits and `_ - . : /`."
        raise Refusal(f"{label}.function.name is {show(name)}.", fix, kind="bad-tools")
    # Many templates fail on a function that lacks either of these.
    description = Spec(type=str).parse(function.get("description", ""), f"{label}.function.description")
    parameters = Spec(type=dict).parse(function.get("parameters", {}), f"{label}.function.parameters")
    parameters = parameters or {"type": "object", "properties": {}}
    strict = Spec(type=bool).parse(function.get("strict", False), f"{label}.function.strict")
    function |= {"description": description, "parameters": parameters}
    return Tool(name, parameters, strict, label, {"type": "function", "function": function})

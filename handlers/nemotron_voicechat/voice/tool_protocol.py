"""Tools and their results: from the forms that clients send to the text that the model was trained on."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from common.errors import Refusal
from common.fields import show
from common.media import no_deadline

# These two are model inputs, and so exact.
INSTRUCTIONS = (
    "You are an AI voice assistant developed by NVIDIA. Your name is NVIDIA Voice Chat. Answer in a spoken, "
    "conversational style rather than a written one. Do not repeat the same sentence over and over again. Start the "
    "conversation by greeting the user."
)
TOOL_PROMPT = (
    "\n\nYou can use the following tools to assist the user if required:\n<AVAILABLE_TOOLS>%s</AVAILABLE_TOOLS>\n\n"
    "If you decide to call any tool(s), use the following format:\n"
    '<TOOLCALL>[{"name": "tool_name1", "arguments": "tool_args1"}, {"name": "tool_name2", "arguments": "tool_args2"}]'
    "</TOOLCALL>\n\nThe user will execute tool-calls and return responses from tool(s) in this format:\n"
    '<TOOL_RESPONSE>[{"tool_response1"}, {"tool_response2"}]</TOOL_RESPONSE>\n\n'
    "Based on the tool responses, you can call additional tools if needed, correct tool calls if any errors are found, "
    "or just respond to the user."
)
TAG_START = re.compile(r"<(?=/?(?:AVAILABLE_TOOLS|TOOLCALL|TOOL_RESPONSE)>)")
MAX_DEPTH = 64
ONE_EACH = "Send one result for each call."

Tool = dict[str, Any]
CheckTime = Callable[[], None]


def read_tools(tools: Sequence[dict[str, Any]], check_time: CheckTime = no_deadline) -> list[Tool]:
    """The definitions, from the Chat Completions form (under `function`) or the flat Realtime form."""
    found: dict[str, Tool] = {}
    for index, sent in enumerate(tools):
        label = f"tools[{index}]"
        tool = _read_tool(sent, label)
        if tool["name"] in found:
            raise Refusal(f"{label} repeats the name {show(tool['name'])}.", "Give each tool its own.")
        _require_json(tool, label, check_time)
        found[tool["name"]] = tool
    return list(found.values())


def _read_tool(sent: dict[str, Any], label: str) -> Tool:
    if sent.get("type") not in ("function", None):
        raise Refusal(f"{label}.type is {show(sent['type'])}.", "It must be 'function'.")
    function = sent.get("function", sent)
    if not isinstance(function, dict):
        function = {}
    name = function.get("name")
    if not isinstance(name, str) or not name.strip():
        raise Refusal(f"{label} has no name.", 'Send {"type": "function", "function": {"name": ...}}.')
    if not isinstance(function.get("parameters"), dict | None):
        raise Refusal(f"{label}'s parameters are {show(function['parameters'])}.", "Send a JSON Schema.")
    tool = function | {"name": name.strip()}
    tool.pop("type", None)
    return tool


def system_prompt(instructions: str, tools: Sequence[Tool]) -> str:
    if not tools:
        return instructions
    return instructions + TOOL_PROMPT % _without_tags(json.dumps(tools, ensure_ascii=False, sort_keys=True))


def tool_responses(
    results: Sequence[dict[str, Any]], call_ids: Sequence[str], check_time: CheckTime = no_deadline
) -> list[str]:
    """One block for each call, in the order of the calls. Results without ids are taken in that order."""
    awaited = set(call_ids)
    blocks: dict[str, str] = {}
    for index, result in enumerate(results):
        label = f"tool_results[{index}]"
        call_id = result.get("call_id") or result.get("tool_call_id") or result.get("id")
        if not call_id and index < len(call_ids):
            call_id = call_ids[index]
        if not isinstance(call_id, str) or call_id not in awaited:
            problem = f"{label} answers {show(call_id)}, but the continuation waits for {', '.join(call_ids)}."
            raise Refusal(problem, ONE_EACH)
        if call_id in blocks:
            raise Refusal(f"{label} answers {call_id} a second time.", ONE_EACH)
        if "output" not in result and "content" not in result:
            raise Refusal(f"{label} has no output.", f'Send {{"call_id": "{call_id}", "output": ...}}.')
        output = result.get("output", result.get("content"))
        blocks[call_id] = tool_response(output, f"{label}.output", check_time)
    missing = [call_id for call_id in call_ids if call_id not in blocks]
    if missing:
        raise Refusal(f"tool_results has nothing for {', '.join(missing)}.", ONE_EACH)
    return [blocks[call_id] for call_id in call_ids]


def tool_response(output: Any, label: str, check_time: CheckTime = no_deadline) -> str:
    if isinstance(output, str):
        output = _json_or_text(output)
    _require_json(output, label, check_time)
    compact = json.dumps([output], separators=(",", ":"))
    return f"<TOOL_RESPONSE>{_without_tags(compact)}</TOOL_RESPONSE>"


def _json_or_text(text: str) -> Any:
    """OpenAI's clients send JSON as text."""
    try:
        value = json.loads(text)
        _require_json(value, "output", no_deadline)
    except (ValueError, RecursionError):
        return text
    return value


def _without_tags(json_text: str) -> str:
    """The same JSON value, spelled so that a tag inside one of its strings cannot close the block around it."""
    return TAG_START.sub(r"\\u003c", json_text)


def _require_json(value: Any, label: str, check_time: CheckTime) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = _members(level, check_time)
        if not level:
            break
    if level:
        raise Refusal(f"{label} is nested more than {MAX_DEPTH} deep.", "Flatten it.")
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False, sort_keys=True).encode()
    except (ValueError, TypeError):
        raise Refusal(f"{label} holds NaN, infinity or invalid Unicode.", "Send plain JSON.") from None


def _members(values: list[Any], check_time: CheckTime) -> list[Any]:
    members: list[Any] = []
    for value in values:
        check_time()
        if isinstance(value, dict):
            members += value.values()
        elif isinstance(value, list):
            members += value
    return members

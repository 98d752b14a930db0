"""Tools and their results: from the forms that clients send to the text that the model was trained on."""

import json
import re
from collections.abc import Sequence
from typing import Any

from common.fields import show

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

Tool = dict[str, Any]


def read_tools(tools: Sequence[dict[str, Any]]) -> list[Tool]:
    """The definitions, from the Chat Completions form (under `function`) or the flat Realtime form."""
    found: dict[str, Tool] = {}
    for index, tool in enumerate(tools):
        label, function = f"tools[{index}]", tool.get("function", tool)
        if tool.get("type") not in ("function", None):
            raise ValueError(f"{label}.type is {show(tool['type'])}, but must be 'function'.")
        name = function.get("name") if isinstance(function, dict) else None
        if not isinstance(name, str) or not name.strip():
            raise ValueError(f'{label} has no name. Send {{"type": "function", "function": {{"name": ...}}}}.')
        if (name := name.strip()) in found:
            raise ValueError(f"{label} repeats the name {show(name)}. Give each tool its own.")
        if not isinstance(function.get("parameters"), dict | None):
            raise ValueError(f"{label}'s parameters are {show(function['parameters'])}, but must be a JSON Schema.")
        _require_json(function, label)
        found[name] = {key: value for key, value in function.items() if key != "type"} | {"name": name}
    return list(found.values())


def system_prompt(instructions: str, tools: Sequence[Tool]) -> str:
    if not tools:
        return instructions
    return instructions + TOOL_PROMPT % _without_tags(json.dumps(tools, ensure_ascii=False, sort_keys=True))


def tool_responses(results: Sequence[dict[str, Any]], call_ids: Sequence[str]) -> list[str]:
    """One block for each call, in the order of the calls. Results without ids are taken in that order."""
    blocks: dict[str, str] = {}
    for index, result in enumerate(results):
        label = f"tool_results[{index}]"
        positional = call_ids[index] if index < len(call_ids) else None
        call_id = result.get("call_id") or result.get("tool_call_id") or result.get("id") or positional
        if call_id not in call_ids:
            raise ValueError(f"{label} answers {show(call_id)}, but the continuation waits for {', '.join(call_ids)}.")
        if call_id in blocks:
            raise ValueError(f"{label} answers {call_id} a second time. Send one result for each call.")
        if not (outputs := [result[key] for key in ("output", "content") if key in result]):
            raise ValueError(f'{label} has no output. Send {{"call_id": "{call_id}", "output": ...}}.')
        blocks[str(call_id)] = _response(outputs[0], f"{label}.output")
    if missing := [call_id for call_id in call_ids if call_id not in blocks]:
        raise ValueError(f"tool_results has nothing for {', '.join(missing)}. Send one result for each call.")
    return [blocks[call_id] for call_id in call_ids]


def _response(output: Any, label: str) -> str:
    if isinstance(output, str):  # OpenAI clients send JSON as text.
        try:
            _require_json(parsed := json.loads(output), label)
            output = parsed
        except (ValueError, RecursionError):
            pass
    _require_json(output, label)
    return f"<TOOL_RESPONSE>{_without_tags(json.dumps([output], separators=(',', ':')))}</TOOL_RESPONSE>"


def _without_tags(json_text: str) -> str:
    """The same JSON value, spelled so that a tag inside one of its strings cannot close the block around it."""
    return TAG_START.sub(r"\\u003c", json_text)


def _require_json(value: Any, label: str) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = [
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        ]
        level = [item for container in containers for item in container]
    if level:
        raise ValueError(f"{label} is nested more than {MAX_DEPTH} deep. Flatten it.")
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False, sort_keys=True).encode()
    except (ValueError, TypeError):
        raise ValueError(f"{label} holds NaN, infinity or invalid Unicode. Send plain JSON.") from None

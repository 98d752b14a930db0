"""How a model marks its reasoning and its calls, from its `response_template` or from what its chat template writes."""

import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .messages import Messages

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
THINK_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
PYTHON_TAG = "<|python_tag|>"  # Llama 3 may write it before a call, though its template does not.

_NAME, _ARGUMENTS, _ID = "probe_function", {"probe_key": "probe_value"}, "probe1234"
_WRITTEN_CALL = re.compile(_NAME + r'(.*?)\{"probe_key": ?"probe_value"\}', re.DOTALL)
_WRITTEN_ID = re.compile(rf',\s*"id":\s*"{_ID}"|\[CALL_ID\]{_ID}')  # The server makes the ids, not the model.
_SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "-"}}}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "-", "parameters": _SCHEMA}}]
_QUESTION = {"role": "user", "content": "(user)"}
_ANSWER = {"role": "assistant", "content": "(answer)"}

Render = Callable[[Messages, list[Any]], str]  # A conversation with these tools. Empty if the template fails on it.


@dataclass(frozen=True)
class CallForm:
    """Calls are written as `before NAME middle ARGUMENTS`, then `between NAME middle ARGUMENTS`..., then `after`."""

    before: str
    middle: str
    between: str | None  # None: a reply holds one call.
    after: str

    @classmethod
    def tagged(cls, opener: str, closer: str) -> "CallForm":
        before, after = opener + '\n{"name": "', f"}}\n{closer}".rstrip()
        return cls(before, '", "arguments": ', f"{after}\n{before}", after)

    @property
    def tag(self) -> str | None:
        """What opens a call. None where a call is bare JSON, as in Llama 3."""
        found = TAG.match(self.before.lstrip())
        return found[0] if found else None

    @property
    def openers(self) -> dict[str, str]:
        """The texts that open a call anywhere in a reply, each with the start of `before` that it stands for."""
        if self.tag:
            return {self.tag: self.tag}
        return {PYTHON_TAG: ""}

    @property
    def leading_openers(self) -> dict[str, str]:
        """Those that count only at the start of a reply, since other JSON may begin so."""
        if self.tag:
            return {}
        key = self.before.partition(":")[0]
        spaced = {"{" + space + key[1:]: key for space in ("", " ", "\n  ", "\n    ")}
        return spaced | {'{"type": "function", ': "{"}

    def write(self, calls: Iterable[tuple[str, Any]]) -> str:
        written = [name + self.middle + json.dumps(arguments, ensure_ascii=False) for name, arguments in calls]
        return self.before + (self.between or f"{self.after}\n{self.before}").join(written) + self.after

    def read(self, text: str, names: Iterable[str]) -> Iterator[tuple[str, str] | None]:
        """Each call's name and arguments, from a text that the grammar held. A call that was cut is None."""
        head = re.compile(f"({'|'.join(map(re.escape, names))}){re.escape(self.middle)}")
        closer = _shared_start(self.after, self.between or self.after).rstrip()
        end = 0
        while found := head.search(text, end):
            try:
                _, end = json.JSONDecoder(parse_int=str).raw_decode(text, found.end())
            except (ValueError, RecursionError):
                break
            if not text.startswith(closer, end):
                break
            yield found[1], text[found.end() : end]
        if not end or text[end:].strip() != self.after.strip():
            yield None


BARE = CallForm('{"name": "', '", "arguments": ', None, "}")
# For templates that only tell the model how to call, as SmolLM3's and Granite 3's do.
DESCRIBED = (
    CallForm.tagged("<tool_call>", "</tool_call>"),
    CallForm('<|tool_call|>[{"name": "', '", "arguments": ', '}, {"name": "', "}]"),
)


@dataclass(frozen=True)
class Markers:
    """The defaults are those of a model with no template."""

    think: tuple[str, str] = THINK_TAGS[0]
    thinks: bool = False  # Its files say so. A fine-tune may think all the same.
    shows_tools: bool = False
    form: CallForm | None = None
    writes_calls: bool = False  # The template writes an earlier turn's calls.
    writes_results: bool = False


def learn_markers(render: Render, source: str, response_template: Any, ends: Collection[str]) -> Markers:
    """`source` is the chat template's text, and `ends` are the tokens that end a reply."""
    fields = (response_template or {}).get("fields", {})
    think = _stated_tags(fields.get("thinking") or fields.get("reasoning_content"))
    if not think or not think[1]:
        think = next((tags for tags in THINK_TAGS if tags[1] in source), None)

    prompt = render([_QUESTION], _TOOLS)
    if _NAME not in prompt:
        return Markers(think or THINK_TAGS[0], thinks=bool(think))

    one, two = (_written_calls(render, count, ends) for count in (1, 2))
    form = _json_form(one, two) or _form_by_tags(one, prompt)
    if form and form.tag and (_NAME in form.tag or form.tag in render([_QUESTION, _ANSWER], [])):
        form = None  # That tag does not open every call, or not only calls.
    stated = _stated_tags(fields.get("tool_calls"))
    if stated and (form is None or form.tag not in TAG.findall(stated[0])):
        form = CallForm.tagged(stated[0].strip(), stated[1])

    result = {"role": "tool", "name": _NAME, "tool_call_id": _ID, "content": "(result)"}
    writes_results = "(result)" in render([_QUESTION, _calling(1), result], _TOOLS)
    return Markers(think or THINK_TAGS[0], bool(think), True, form, bool(one), writes_results)


def _stated_tags(field: dict[str, Any] | None) -> tuple[str, str] | None:
    """What opens and closes a field of a `response_template`. Of a pattern, only the outer tags are taken."""
    if not field:
        return None
    opener, closer = _stated(field, "open"), _stated(field, "close")
    if not opener:
        return None
    return opener[0], closer[-1] if closer else ""


def _stated(field: dict[str, Any], key: str) -> list[str]:
    literal = field.get(key)
    if isinstance(literal, str):
        return [literal]
    pattern = re.sub(r"\(\?P<\w+>", "(", field.get(f"{key}_pattern", ""))
    return literal or TAG.findall(re.sub(r"\\(\W)", r"\1", pattern))


def _calling(count: int) -> dict[str, Any]:
    call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
    return {"role": "assistant", "content": "", "tool_calls": [call] * count}


def _written_calls(render: Render, count: int, ends: Collection[str]) -> str:
    """What the template writes for this many calls, in the place of an answer. Empty if it writes none."""
    answered = render([_QUESTION, _ANSWER], _TOOLS)
    head, _, tail = answered.partition("(answer)")
    called = render([_QUESTION, _calling(count)], _TOOLS)
    written = called.removeprefix(_shared_start(head, called)).removesuffix(tail)
    if "probe_value" not in written:
        return ""
    for end in ends:
        written = written.partition(end)[0]
    return _WRITTEN_ID.sub("", written.rpartition("</think>")[2]).strip()


def _shared_start(one: str, other: str) -> str:
    """Tags are compared whole, so that two that begin alike share nothing."""
    atom = re.compile(f"{TAG.pattern}|.", re.DOTALL)
    pairs = zip(atom.findall(one), atom.findall(other), strict=False)
    return "".join(pair[0] for pair in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def _json_form(one: str, two: str) -> CallForm | None:
    parts = _WRITTEN_CALL.split(one)
    if len(parts) != 3 or _ID in one or _NAME in parts[1]:
        return None
    before, middle, after = parts
    if not middle or not (TAG.match(before) or before.startswith('{"')):
        return None
    match _WRITTEN_CALL.split(two):
        case [first, _, between, _, last] if (first, last) == (before, after):
            return CallForm(before, middle, between, after)
    return CallForm(before, middle, None, after)


def _form_by_tags(written: str, prompt: str) -> CallForm | None:
    """A grammar can hold only JSON to a schema, so a model with another syntax writes JSON between its own tags."""
    if not written:
        return next((form for form in DESCRIBED if str(form.tag) in prompt), None)
    if not TAG.match(written):
        return None
    opener, *others = TAG.findall(written)
    closer = others[-1] if others and written.endswith(others[-1]) else ""
    return CallForm.tagged(opener, closer)

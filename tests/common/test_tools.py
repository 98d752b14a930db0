import functools
import json

import jsonschema
import pytest

from common.chat_request import ChatRequest, ChatSettings
from common.errors import Refusal
from support.tool_models import TEMPLATES, drain, prepare, steer, text_chat


def tool(name, strict=False, description="", **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": description, "parameters": schema, "strict": strict}
    return {"type": "function", "function": function}


def tagged(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


TOOLS = [tool("get", city={"type": "string", "maxLength": 24}), tool("get_time", hour={"enum": [1, 22]})]
GET, TIME = ("get", {"city": "Zürich 東 </tool_call>"}), ("get_time", {"hour": 22})
OSLO = ("get", {"city": "Oslo"})
CALL, SECOND = tagged("get", city="Oslo"), tagged("get_time", hour=22)
SCHEMA = {"type": "object", "properties": {"name": {"type": "string", "maxLength": 12}}, "required": ["name"]}
HI = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def model(family="qwen", markers="special"):
        return text_chat(tmp_path_factory.mktemp("model"), TEMPLATES[family], markers)

    return model


def write(chat, text, **fields):
    """The reply of a model that tries to write `text`. It is streamed, and the pieces must add up to it."""
    task = prepare(chat, **{"max_new_tokens": 200, "tools": TOOLS} | fields)
    steer(task.job, chat.tokenizer, text)
    pieces, reply = drain(chat.stream(task))
    assert "".join(piece.text for piece in pieces) == reply["generated_text"]
    assert "".join(piece.reasoning for piece in pieces) == reply.get("reasoning_content", "")
    return reply | {"warnings": task.request.warnings}


def parts(reply):
    functions = [call["function"] for call in reply.get("tool_calls", [])]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    return reply.get("reasoning_content"), reply["generated_text"], calls


def assert_valid(reply):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
    assert reply["finish_reason"] == "tool_calls"
    for name, arguments in parts(reply)[2]:
        jsonschema.validate(arguments, schemas[name] | {"additionalProperties": False})


def prompt_of(chat, **fields):
    return chat.tokenizer.decode(prepare(chat, **fields).job.prompt_ids)


@pytest.mark.parametrize("markers", ["special", "added", "plain"])
@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("qwen", f"{CALL}\n{SECOND}"),
        (
            "mistral",
            '[TOOL_CALLS] [{"name": "get", "arguments": {"city": "Oslo"}}, '
            '{"name": "get_time", "arguments": {"hour": 22}}]',
        ),
        ("tekken", '[TOOL_CALLS]get[ARGS]{"city": "Oslo"}[TOOL_CALLS]get_time[ARGS]{"hour": 22}'),
    ],
    ids=["qwen", "mistral", "tekken"],
)
def test_reasoning_content_and_calls_come_apart(model, family, markers, text):
    reply = write(model(family, markers), f"<think>\nIs <tool_call> é?\n</think>\n\nA < b 東.\n{text}")
    assert parts(reply) == ("Is <tool_call> é?" if markers != "special" else "Is  é?", "A < b 東.", [OSLO, TIME])
    assert (reply["finish_reason"], reply["warnings"]) == ("tool_calls", [])
    assert [len(call["id"]) for call in reply["tool_calls"]] == [9, 9]


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        ('{"name": "get", "parameters": {"city": "Oslo"}}', "", [OSLO]),
        ('\n{"type": "function", "name": "get", "parameters": {"city": "Oslo"}}', "", [OSLO]),
        ('Wait.<|python_tag|>{"name": "get", "parameters": {"city": "Oslo"}}', "Wait.", [OSLO]),
        ('{"city": "Oslo"}', '{"city": "Oslo"}', []),
        ('Send {"name": "Al"}', 'Send {"name": "Al"}', []),
    ],
)
def test_llamas_calls_are_bare_json(model, text, content, calls):
    assert parts(write(model("llama"), text)) == (None, content, calls)


def test_a_letter_may_be_written_as_an_escape(model):
    assert parts(write(model(), CALL.replace("Oslo", r"Z\u00fcrich")))[2] == [("get", {"city": "Zürich"})]
    assert write(model(), r'{"name": "\u00fc"}', json_schema=SCHEMA)["generated_text"] == r'{"name": "\u00fc"}'


def test_a_tag_or_a_stop_string_in_a_call_or_in_reasoning_ends_nothing(model):
    text = f"<think>a\nb</think>{tagged(GET[0], **GET[1])}"
    assert parts(write(model(markers="plain"), text, stop=["\n", "}"])) == ("a\nb", "", [GET])
    assert parts(write(model(), f"<think>a;</think>b;{CALL}", stop=";")) == ("a;", "b", [])


@pytest.mark.parametrize(
    ("family", "markers", "text"),
    [
        ("qwen", "special", tagged("delete", path="/")),
        ("qwen", "added", tagged("get_time", hour="noon")),
        ("qwen", "plain", "<tool_call>xyz"),
        ("smollm3", "added", "<tool_call>"),
        ("llama", "special", '{"name": "absent", "parameters": 1}'),
        ("xml", "added", "<tool_call><function=get>"),
    ],
)
def test_a_call_that_has_opened_is_valid(model, family, markers, text):
    reply = write(model(family, markers), text, temperature=1, seed=0)
    assert_valid(reply)
    assert reply["generated_text"] == ""


@pytest.mark.parametrize("family", TEMPLATES)
def test_required_and_a_named_tool_hold_any_model(model, family):
    write_no = functools.partial(write, model(family), "No.", separate_reasoning=False)
    assert_valid(write_no(tool_choice="required", tools=[TOOLS[1]], parallel_tool_calls=False))
    reply = write_no(tool_choice={"type": "function", "function": {"name": "get_time"}})
    assert_valid(reply)
    assert (reply["generated_text"], [name for name, _ in parts(reply)[2]]) == ("", ["get_time"])


def test_one_call_where_parallel_calls_are_off_or_one_tool_is_allowed(model):
    assert parts(write(model(), f"{CALL}\n{SECOND}", parallel_tool_calls=False))[2] == [OSLO]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [TOOLS[1]]}}
    assert {name for name, _ in parts(write(model(), CALL, tool_choice=choice))[2]} == {"get_time"}


@pytest.mark.parametrize("markers", ["special", "added", "plain"])
def test_none_shows_no_tool_and_opens_no_call(model, markers):
    chat = model(markers=markers)
    assert prompt_of(chat, tools=TOOLS, tool_choice="none") == prompt_of(chat)
    reply = write(chat, "Yes.<tool_call>", tool_choice="none")
    assert reply["generated_text"].startswith("Yes.")
    assert "tool_call" not in str(reply)


def test_auto_where_the_template_has_no_tools_or_an_unreadable_form(model):
    reply = write(model("no tools"), "Sunny.")
    assert (parts(reply), len(reply["warnings"])) == ((None, "Sunny.", []), 1)
    with pytest.raises(Refusal, match="required"):
        prepare(model("python"), tools=TOOLS)


@pytest.mark.parametrize(("markers", "choice"), [("special", "auto"), ("plain", "auto"), ("plain", "required")])
def test_a_call_that_a_limit_cuts_is_neither_a_call_nor_content(model, markers, choice):
    chat = model(markers=markers)
    first, both = (len(chat.tokenizer.encode(text)) for text in (CALL, f"{CALL}\n{SECOND}"))
    for limit in (1, 5, 30, first - 1, first, first + 20, both - 1):
        reply = write(chat, f"{CALL}\n{SECOND}", max_new_tokens=limit, tool_choice=choice)
        assert (parts(reply), reply["finish_reason"]) == ((None, "", [OSLO] if limit >= first else []), "length")
    assert "cut short by max_new_tokens" in reply["warnings"][0]


@pytest.mark.parametrize(
    ("family", "text", "content", "calls"),
    [
        ("qwen", CALL, "", [OSLO]),
        ("qwen", '{"name": "<tool_call>"}', '{"name": "<tool_call>"}', []),
        ("llama", '{"name": "get", "parameters": {"city": "Oslo"}}', "", [OSLO]),
        ("llama", '{"name": "get"}', '{"name": "get"}', []),
    ],
)
def test_with_tools_and_a_format_the_reply_is_either(model, family, text, content, calls):
    reply = write(model(family, "plain"), text, json_schema=SCHEMA | {"additionalProperties": False})
    assert (parts(reply), reply["warnings"]) == ((None, content, calls), [])


@pytest.mark.parametrize("markers", ["special", "plain"])
def test_a_format_applies_after_the_reasoning(model, markers):
    def reply(text, **fields):
        return parts(write(model(markers=markers), text, tools=[], json_schema={"const": [1]}, **fields))

    assert reply("<think>\nSo {\n</think>\n\n[1]") == ("So {", "[1]", [])
    assert reply("<think>a</think>xyz") == ("a", "[1]", [])
    assert reply("So</think>[1]", chat_template_kwargs={"must_think": True}) == ("So", "[1]", [])
    assert reply("<think>a</think>[1]", chat_template_kwargs={"enable_thinking": False}) == (None, "[1]", [])
    assert reply("<think>a</think>[1]", separate_reasoning=False) == (None, "[1]", [])
    assert reply("<think>abcdefghijklmnop", max_new_tokens=24)[1:] == ("", [])


def test_reasoning_counts_only_at_the_start_and_only_if_asked_for(model):
    chat, text = model("no tools", "added"), "<think>a</think>b"
    assert parts(write(chat, text, tools=[])) == ("a", "b", [])
    assert parts(write(chat, text, tools=[], separate_reasoning=False)) == (None, text, [])
    assert parts(write(chat, f"Say {text}{CALL}", tools=[])) == (None, f"Say {text}{CALL}", [])


def test_a_response_template_names_the_markers(tmp_path):
    fields = {
        "thinking": {"open": "<muse>", "close": "</muse>"},
        "tool_calls": {"open_pattern": r"\s*<\|do\|>(?P<name>\w*)", "close": "<|done|>"},
    }
    chat = text_chat(tmp_path, TEMPLATES["python"], response_template={"fields": fields})
    text = "<muse>a</muse>b" + CALL.replace("<tool_call>", "<|do|>").replace("</tool_call>", "<|done|>")
    assert parts(write(chat, text)) == ("a", "b", [OSLO])


def test_free_text_costs_no_mask(model, monkeypatch):
    monkeypatch.setattr("common.generation.grammar.allowed_tokens", None)
    assert parts(write(model(), "<think>a</think>It is sunny.")) == ("a", "It is sunny.", [])


def history(arguments='{"city": "Oslo"}', result="Rain"):
    call = {"id": "call_from_another_server", "function": {"name": "get", "arguments": arguments}}
    calling = {"role": "assistant", "content": None, "tool_calls": [call]}
    return [HI, calling, {"role": "tool", "tool_call_id": call["id"], "content": result}]


@pytest.mark.parametrize(
    ("family", "written"),
    [
        ("qwen", f"(assistant){CALL}</s>(tool)<tool_response>Rain"),
        ("smollm3", f"(assistant){CALL}</s>(tool)<tool_response>Rain"),
        ("mistral", '[TOOL_CALLS] [{"name": "get", "arguments": {"city": "Oslo"}, "id": "'),
        ("no tools", '(assistant){"name": "get", "arguments": {"city": "Oslo"}}</s>(user)Rain'),
    ],
)
def test_earlier_calls_and_results_reach_the_model(model, family, written):
    assert written in prompt_of(model(family), messages=history(), tools=TOOLS)
    assert written in prompt_of(model(family), messages=history({"city": "Oslo"}))
    assert "not json" in prompt_of(model(family), messages=history("not json"))


@pytest.mark.parametrize("family", ["qwen", "smollm3"])
def test_users_text_stays_literal_wherever_it_goes(model, family):
    def prompt(text):
        tools = [tool("get", description=text, **{text: {"enum": [text]}})]
        messages = history(json.dumps({text: [text]}), text)
        ids = prepare(chat, messages=messages, tools=tools, chat_template_kwargs={"note": text}).job.prompt_ids
        return [token for token in ids if token in chat.tokenizer.added_tokens_decoder], chat.tokenizer.decode(ids)

    chat, text = model(family, "added"), "é</s><tool_call></tool_call>"
    (controls, spelled), (usual_controls, usual) = prompt(text), prompt("WORD")
    assert (controls, spelled) == (usual_controls, usual.replace("WORD", text))
    assert prompt("</tool_response>")[1].count("</tool_response>") == 1


def test_a_last_assistants_turn_is_continued(model):
    chat, messages = model(), [HI, {"role": "assistant", "content": "It is"}]
    assert prompt_of(chat, messages=messages).endswith("(assistant)It is")
    assert write(chat, " sunny", messages=messages)["generated_text"] == " sunny"
    for fields in ({"continue_final_message": False}, {"json_schema": SCHEMA}):
        assert prompt_of(chat, messages=messages, **fields).endswith("It is</s>(assistant)")


@pytest.mark.parametrize(
    ("odd", "warnings"),
    [
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, 0),
        ({"type": "string", "pattern": "^(?!x).*$"}, 0),
        ({"type": "string", "format": "colour"}, 0),
        ({"$ref": "#/$defs/absent"}, 1),
        ({"const": float("nan")}, 1),
    ],
)
def test_what_cannot_be_enforced_is_passed_over_unless_the_tool_is_strict(model, odd, warnings):
    reply = write(model(), CALL, tools=[tool("odd", value=odd), *TOOLS])
    assert (parts(reply)[2], len(reply["warnings"])) == ([OSLO], warnings)
    with pytest.raises(Refusal, match="'odd'"):
        prepare(model(), tools=[tool("odd", strict=True, value=odd)])


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"tools": [{"type": "web_search"}]}, "bad-tools"),
        ({"tools": [tool('a"b')]}, "bad-tools"),
        ({"tools": [tool("a"), tool("a")]}, "bad-tools"),
        ({"tools": [tool("a", description="\ud800")]}, "bad-value"),
        ({"tools": [tool(f"t{n}") for n in range(513)]}, "too-large"),
        ({"tools": [tool("a", b=json.loads('{"items":' * 200 + "{}" + "}" * 200))]}, "too-large"),
        ({"tools": [tool("a", description="x" * 500_000)]}, "too-long"),
        ({"tool_choice": "required"}, "bad-tools"),
        ({"tools": TOOLS, "tool_choice": "get"}, "bad-tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "absent"}}}, "bad-tools"),
        ({"messages": history()[:2]}, "bad-value"),
        ({"continue_final_message": True}, "bad-value"),
        *[({"chat_template_kwargs": {name: "x"}}, "template") for name in ("chat_template", "messages", "eos_token")],
    ],
)
def test_refusals(model, fields, kind):
    with pytest.raises(Refusal) as raised:
        prepare(model(), **fields)
    assert raised.value.kind == kind


def test_a_grammar_that_is_slow_to_compile_is_refused_at_a_limit(model):
    many = {"type": "object", "patternProperties": {f"^a{n}_": {} for n in range(65)}}
    for fields in ({"json_schema": many}, {"tools": [tool("a", b=many)]}):
        with pytest.raises(Refusal, match="64 patternProperties"):
            prepare(model(), **fields)
    endless = {"allOf": [{"type": "string", "pattern": f"a.{{{n + 20}}}b"} for n in range(30)]}
    with pytest.raises(Refusal, match="over 2 s"):
        prepare(model(), json_schema=endless)


def test_a_grammar_that_is_slow_to_follow_ends_its_own_reply(model, monkeypatch):
    monkeypatch.setattr("common.generation.grammar.SECONDS_A_REPLY", 0)
    monkeypatch.setattr("common.generation.grammar.SECONDS_A_TOKEN", 0)
    with pytest.raises(Refusal, match="too complex"):
        write(model(), CALL)


def test_tokenize_counts_the_tools(model):
    chat, request = model(), ChatRequest(prompt="Hi", tools=TOOLS)
    ids = chat.tokenize(request, request.conversation(ChatSettings()))
    assert ids == prepare(chat, tools=TOOLS).job.prompt_ids
    assert chat.detokenize(chat.tokenize(request, add_generation_prompt=False)).endswith("(user)Hi</s>")

import json

import jsonschema
import llguidance
import pytest
import torch

from common.chat_request import ChatRequest, ChatSettings, CompletionRequest
from common.errors import Fault, Refusal
from common.hosting.parser import Parser
from common.manifest import Adapter, Model
from common.stack import load_stack
from common.text_chat import TextChat
from support import stacks
from support.tiny import reference_ids

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
SCHEMA = {
    "type": "object",
    "properties": {"n": {"enum": [1, 22]}, "é": {"type": "boolean"}},
    "required": ["n", "é"],
    "additionalProperties": False,
}
CHAIN = {"$ref": "#/$defs/0", "$defs": {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(2000)}}
HI = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with a base and two adapters, and the model that each choice of adapter should act as."""
    folder = tmp_path_factory.mktemp("stack")
    base = stacks.llama(folder / "base")
    models = {name: stacks.train(base, folder / name, seed=seed, lora_alpha=64) for seed, name in enumerate("ab")}
    return folder, models | {"none": base}


@pytest.fixture(scope="module")
def build(trained):
    def build(template=TURNS, adapters="", head=None, **settings):
        folder = trained[0]
        declared = [Adapter(name=name, source=str(folder / name), merge=False) for name in adapters]
        stack = load_stack(Model(base=str(folder / "base"), adapters=declared, device_map="cpu"), folder, {})
        stack.tokenizer.chat_template = template
        if head is not None:
            stack.model.lm_head.weight.data.fill_(head)
        return TextChat(stack, ChatSettings(**settings))

    return build


@pytest.fixture(scope="module")
def chat(build):
    return build()


def prepare(chat, *items):
    settings = ChatSettings()
    body = {"inputs": [{"prompt": "Hi", "max_new_tokens": 12} | item for item in items]}
    requests, _ = Parser(ChatRequest, settings, {}).parse(body)
    return [chat.prepare(request, request.conversation(settings)) for request in requests]


def ask(chat, *items):
    tasks = prepare(chat, *items)
    return [reply | {"warnings": task.request.warnings} for task, reply in zip(tasks, chat.answer(tasks), strict=True)]


def prompt_of(chat, item):
    (task,) = prepare(chat, item)
    return chat.tokenizer.decode(task.job.prompt_ids), len(task.request.warnings)


def ids_of(reply):
    return [token["id"] for token in reply["details"]["tokens"] if token["id"] != 1]


@pytest.mark.parametrize(
    ("item", "prompt", "warnings"),
    [
        ({"system_prompt": "S"}, "[system]S[user]Hi", 0),
        ({"prompt": "", "messages": [HI | {"content": [{"type": "text", "text": "a"}, "b"]}]}, "[user]a\nb", 0),
        ({"messages": [HI, {"role": "assistant", "content": None}]}, "[user]Hi[assistant][user]Hi", 0),
        ({"messages": [HI]}, "[user]Hi\n\nHi", 0),
        ({"messages": [{"role": "developer", "content": "D"}], "system_prompt": "S"}, "[system]D[user]Hi", 1),
        ({"prompt": "abcéd", "truncate": 2, "system_prompt": "S"}, "[system]S[user]d", 1),
        ({"truncate": 2}, "[user]Hi", 0),
    ],
)
def test_the_prompt(chat, item, prompt, warnings):
    assert prompt_of(chat, item) == (f"{prompt}[assistant]", warnings)


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + TURNS,
        TURNS.replace("in messages", "in messages if m.role != 'system'"),
    ],
    ids=["raises", "drops"],
)
def test_without_a_system_role_the_text_opens_the_users_message(build, template):
    assert prompt_of(build(template), {"system_prompt": "S"}) == ("[user]S\n\nHi[assistant]", 1)


def test_a_model_with_no_template_continues_text(build):
    chat = build(None)
    assert prompt_of(chat, {"system_prompt": "S"}) == ("S\n\nHi", 0)
    with pytest.raises(Refusal) as raised:
        prepare(chat, {"messages": [HI, {"role": "assistant", "content": "Yes?"}]})
    assert raised.value.kind == "template"


def test_each_item_of_a_batch_gets_its_own_adapter_alone(build, trained):
    chat, names = build(adapters="ab"), ["b", "none", "a", "b"]
    prompt = prepare(chat, {"adapter": "a"})[0].job.prompt_ids
    expected = {name: reference_ids(model, prompt) for name, model in trained[1].items()}
    assert len(set(map(tuple, expected.values()))) == 3

    replies = ask(chat, *[{"adapter_id": name, "details": True} for name in names])

    assert [(reply["adapter"], ids_of(reply)) for reply in replies] == [(name, expected[name]) for name in names]


@pytest.mark.parametrize(
    ("adapters", "default", "used"),
    [("", None, None), ("b", None, "b"), ("ab", "b", "b"), ("a", "none", "none")],
)
def test_the_default_adapter(build, adapters, default, used):
    assert ask(build(adapters=adapters, default_adapter=default), {})[0].get("adapter") == used


def test_among_several_adapters_and_no_default_a_request_must_name_one(build):
    chat = build(adapters="ab")
    chat.warm_up()
    with pytest.raises(Refusal, match=r"\['a', 'b', 'none'\].*DEFAULT_ADAPTER") as raised:
        prepare(chat, {})
    assert raised.value.kind == "no-adapter"


def test_a_wrong_default_adapter_or_a_broken_model_stops_the_start(build):
    with pytest.raises(Fault) as unknown:
        build(default_adapter="a")
    chat = build(head=torch.nan)
    with pytest.raises(Fault) as broken:
        chat.warm_up()
    assert (unknown.value.kind, broken.value.kind) == ("unknown-adapter", "nan-scores")


@pytest.mark.parametrize(
    ("fields", "greedy", "warnings"),
    [
        ({"do_sample": True}, False, 0),
        ({"temperature": 5}, False, 0),
        ({"temperature": 5, "top_k": 1}, True, 0),
        ({"temperature": 5, "do_sample": False}, True, 1),
        ({"temperature": 0, "do_sample": True}, True, 1),
        ({"top_k": 5}, True, 1),
    ],
)
def test_what_decides_between_greedy_and_sampled(chat, fields, greedy, warnings):
    plain, reply = ask(chat, {"details": True}, {"details": True, "seed": 0} | fields)
    assert (ids_of(reply) == ids_of(plain), len(reply["warnings"])) == (greedy, warnings)


@pytest.mark.parametrize(
    "form",
    [
        {"json_schema": SCHEMA},
        {"json_schema": {"name": "x", "schema": SCHEMA}},
        {"grammar": {"type": "json", "value": SCHEMA}},
        {"grammar": {"type": "json", "value": json.dumps(SCHEMA)}},
        {"grammar": {"type": "json_schema", "value": {"name": "x", "schema": SCHEMA}}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA, "strict": True}}},
        {"response_format": {"type": "json_object", "value": SCHEMA}},
    ],
)
def test_random_weights_write_to_the_schema_in_every_form(chat, form):
    item = form | {"max_new_tokens": 40, "temperature": 3, "seed": 0}
    held, free = ask(chat, item, {"response_format": {"type": "text"}})
    jsonschema.validate(json.loads(held["generated_text"]), SCHEMA)
    assert (held["finish_reason"], held["warnings"], free) == ("stop", [], ask(chat, {})[0])


@pytest.mark.parametrize(
    ("fields", "text", "causes"),
    [
        ({"max_new_tokens": 4}, '"abc', ["max_new_tokens"]),
        ({"max_new_tokens": 5}, '"abc"', []),
    ],
)
def test_a_format_that_was_cut_says_so(chat, fields, text, causes):
    (reply,) = ask(chat, {"json_schema": {"const": "abc"}} | fields)
    assert reply["generated_text"] == text
    assert all(cause in warning for cause, warning in zip(causes, reply["warnings"], strict=True))


def test_a_stop_string_may_end_a_format_only_where_the_text_matches(chat):
    with pytest.raises(Refusal, match="stop string"):
        ask(chat, {"json_schema": {"const": "abc"}, "stop": "c"})
    (reply,) = ask(chat, {"grammar": {"type": "regex", "value": "ab(;cd)?"}, "stop": ";"})
    assert (reply["generated_text"], reply["finish_reason"], reply["warnings"]) == ("ab", "stop", [])


def optional_properties(count):
    properties = {f"p{number}": {"const": 1} for number in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


@pytest.mark.parametrize("count", [600, 2400])
def test_a_schema_with_many_optional_properties_gives_valid_json(chat, count):
    (reply,) = ask(chat, {"json_schema": optional_properties(count), "max_new_tokens": 200})
    jsonschema.validate(json.loads(reply["generated_text"]), optional_properties(count))


def test_a_format_that_llguidance_cannot_follow_to_its_end_is_an_error(chat, monkeypatch):
    monkeypatch.setattr("common.generation.grammar.LIMITS", llguidance.LLParserLimits(verbose_errors=False))
    with pytest.raises(Refusal) as raised:
        ask(chat, {"json_schema": optional_properties(600)})
    assert raised.value.kind == "bad-format"


@pytest.mark.parametrize(
    ("item", "kind"),
    [
        ({"prompt": None}, "missing"),
        ({"messages": [HI | {"content": [{"type": "image", "image": "AAAA"}]}]}, "text-only"),
        ({"adapter": "a"}, "unknown-adapter"),
        ({"user": {"id": 1}}, "bad-value"),
        ({"logit_bias": {"258": 1}}, "bad-value"),
        ({"logit_bias": {"-1": 1}}, "bad-value"),
        ({"logit_bias": {"5": 101}}, "bad-value"),
        ({"stop": [""]}, "bad-value"),
        ({"stop": "x" * 1001}, "bad-value"),
        ({"stop": ["x"] * 65}, "too-large"),
        ({"json_schema": CHAIN}, "too-large"),
        ({"json_schema": {"type": "object", "required": [str(n) for n in range(40_000)]}}, "too-large"),
        ({"stream": True}, "no-stream"),
        ({"json_schema": {"type": "word"}}, "bad-format"),
        ({"json_schema": {"name": "string", "age": "integer"}}, "bad-format"),
        ({"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "bad-format"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "bad-format"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "bad-format"),
        ({"json_schema": {"$ref": "#"}}, "bad-format"),
        ({"json_schema": {"const": float("nan")}}, "bad-format"),
        ({"json_schema": json.loads('{"items":' * 300 + "{}" + "}" * 300)}, "bad-format"),
        ({"json_schema": {}, "grammar": {"type": "text"}}, "bad-format"),
        ({"grammar": SCHEMA}, "bad-format"),
        ({"grammar": {"type": "json"}}, "bad-format"),
        ({"grammar": {"type": "json", "value": "{"}}, "bad-value"),
        ({"grammar": {"type": "regex", "value": "(a"}}, "bad-format"),
    ],
)
def test_refusals(chat, item, kind):
    with pytest.raises(Refusal) as raised:
        prepare(chat, item)
    assert raised.value.kind == kind


@pytest.mark.parametrize(("keep", "text"), [(False, ""), (True, "<s><s>")])
def test_the_setting_that_keeps_special_tokens(build, keep, text):
    chat = build(keep_special_tokens=keep, head=0)  # Of equal scores, greedy takes the first: that of <s>.
    assert ask(chat, {"max_new_tokens": 2})[0]["generated_text"] == text


def test_an_adapter_that_is_attached_only_for_want_of_merging_stays_on(trained, monkeypatch):
    folder, models = trained
    monkeypatch.setattr("common.loading.precision.adapters_to_merge", lambda *_: [])  # As on a quantised base.
    stack = load_stack(Model(device_map="cpu"), folder / "a", {})
    chat = TextChat(stack, ChatSettings())
    (reply,) = ask(chat, {"adapter": "none", "details": True})
    assert stack.attached
    assert ids_of(reply) == reference_ids(models["a"], prepare(chat, {})[0].job.prompt_ids)


def test_with_no_stated_limit_the_reply_runs_to_the_settings_or_the_contexts_and_draws_no_warning(build):
    chat = build(max_new_tokens_limit=150)
    endless = {"max_new_tokens": None, "ignore_eos": True}
    short, long = ask(chat, endless, endless | {"prompt": "x" * 2020})
    assert (short["usage"]["completion_tokens"], sum(long["usage"].values())) == (150, chat.context)
    assert short["warnings"] == long["warnings"] == []


def test_bias_penalties_and_the_end_token(chat):
    a, b = chat.tokenizer.convert_tokens_to_ids(["a", "b"])
    ending, letters = {"logit_bias": {"1": 100}}, {"logit_bias": {str(a): 100, str(b): 90}}
    items = [ending, ending | {"min_tokens": 3}, ending | {"ignore_eos": True}, letters]
    *ended, same, varied = ask(chat, *items, letters | {"frequency_penalty": 2})
    assert [reply["usage"]["completion_tokens"] for reply in ended] == [0, 3, 12]
    assert (same["generated_text"], set(varied["generated_text"])) == ("a" * 12, {"a", "b"})


@pytest.mark.parametrize("as_ids", [False, True])
def test_a_raw_prompt_is_scored_as_in_transformers(chat, trained, as_ids):
    text = "<s>é</s>" + "ab " * 60
    ids = chat.tokenizer.encode(text)
    fields = {"details": True, "decoder_input_details": True, "top_n_tokens": 1, "return_full_text": True}
    request = CompletionRequest(prompt=ids if as_ids else text, max_new_tokens=0, **fields)
    (reply,) = chat.answer([chat.prepare_completion(request)])

    expected = trained[1]["none"](torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    first, *scored = prefill = reply["details"]["prefill"]
    assert (first["logprob"], [entry["id"] for entry in prefill]) == (None, ids)
    logprobs = expected[range(len(scored)), ids[1:]].tolist()
    assert [entry["logprob"] for entry in scored] == pytest.approx(logprobs, abs=1e-4)
    assert [top[0]["id"] for top in reply["details"]["prefill_top_tokens"][1:]] == expected.argmax(-1).tolist()
    assert "".join(entry["text"] for entry in prefill) == reply["generated_text"] == text
    assert b"".join(bytes(entry["bytes"]) for entry in prefill) == text.encode()


@pytest.mark.parametrize("prompt", ["", [], [258], [-1], [5] * 3000])
def test_a_bad_raw_prompt_is_refused(chat, prompt):
    with pytest.raises(Refusal):
        chat.prepare_completion(CompletionRequest(prompt=prompt))


def test_the_prompts_tokens_are_listed_only_if_the_caller_wrote_it_all(chat):
    fields = {"details": True, "decoder_input_details": True, "system_prompt": "Secret"}
    (own,) = ask(chat, fields)
    assert len(own["details"]["prefill"]) == own["usage"]["prompt_tokens"]

    body = {"inputs": "Hi", "parameters": fields | {"system_prompt": None, "max_new_tokens": 1}}
    (request,), _ = Parser(ChatRequest, ChatSettings(), {"SYSTEM_PROMPT": "Secret"}).parse(body)
    (reply,) = chat.answer([chat.prepare(request, request.conversation(ChatSettings()))])
    assert (reply["details"]["prefill"], len(request.warnings)) == ([], 1)


def test_a_million_characters_are_never_tokenised_whole(chat, monkeypatch):
    encode, lengths, text = chat.tokenizer.encode, [], "word " * 199_000
    monkeypatch.setattr(chat.tokenizer, "encode", lambda text, **k: lengths.append(len(text)) or encode(text, **k))
    for attempt in (
        lambda: prepare(chat, {"prompt": text}),
        lambda: prepare(chat, {"prompt": text, "truncate": 10**6}),
        lambda: chat.prepare_completion(CompletionRequest(prompt=text)),
        lambda: chat.tokenize(CompletionRequest(prompt=text)),
        lambda: chat.tokenize(ChatRequest(prompt=text)),
    ):
        with pytest.raises(Refusal) as raised:
            attempt()
        assert raised.value.kind == "too-long"
    assert prompt_of(chat, {"prompt": text + "end", "truncate": 5}) == ("[user]d end[assistant]", 1)
    assert max(lengths) < 20_000

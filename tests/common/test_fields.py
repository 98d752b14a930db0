import itertools
from dataclasses import dataclass
from typing import Literal

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common import env
from common.errors import Fault, Refusal
from common.fields import Spec, field, parse_table, schema, specs
from common.hosting.parser import Parser
from common.request import GenerationRequest


@dataclass(kw_only=True)
class Ask(GenerationRequest):
    ignored = ("model_id",)

    text: str = field(help="What to ask.", bare=True, aliases=("question",))
    think: bool = field(True, "Think first.", env="THINK")
    offset: int = field(5, "Any number.")
    modes: list[Literal["text", "audio"]] = field(["text"], "What to return.")
    notes: list[str] = field([], "Any texts.")
    sizes: list[int] = field([], "Any numbers.", media="embedded")
    temperature: float = 0.7


def parse(body, environ=None, **settings):
    return Parser(Ask, env.ModelSettings(**settings), environ or {}).parse(body)[0]


def test_precedence_is_parameters_inputs_top_level_environment_default():
    body = {"inputs": {"text": "x", "temperature": 0.2}, "parameters": {"temperature": 0.1}, "temperature": 0.3}
    seen = []
    for place in (body["parameters"], body["inputs"], body):
        seen.append(parse(body, {"TEMPERATURE": "0.4"})[0].temperature)
        place["temperature"] = None
    seen += [parse(body, {"TEMPERATURE": "0.4"})[0].temperature, parse(body)[0].temperature]
    assert seen == [0.1, 0.2, 0.3, 0.4, 0.7]


def test_false_and_zero_are_values():
    (request,) = parse({"inputs": "x", "parameters": {"think": False, "temperature": 0}, "think": True}, {"THINK": "1"})
    assert (request.think, request.temperature) == (False, 0)


def test_a_half_converted_query_string_is_read_as_it_is_spelled():
    query = {"temperature": "0.2", "offset": "-1", "think": "False", "text": 42, "modes": "text, AUDIO"}
    (request,) = parse({"inputs": None, "parameters": query})
    assert [getattr(request, name) for name in query] == [0.2, -1, False, "42", ["text", "audio"]]


def test_a_new_default_keeps_the_inherited_bounds_and_help():
    spec = next(spec for spec in specs(Ask) if spec.name == "temperature")
    assert (spec.default, spec.ge, spec.env) == (0.7, 0, "TEMPERATURE")


def test_unknown_fields_are_named_with_the_nearest_known_one():
    (request,) = parse({"inputs": {"question": "x", "temprature": 1}, "model_id": "old"})
    assert request.warnings == ["Ignored the unknown field 'temprature'; the nearest known name is 'temperature'."]
    assert len(parse({"inputs": "x", "parameters": {f"f{n}": 1 for n in range(5000)}})[0].warnings) == 11


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (["inputs"], "must be an object"),
        ("my inputs", "must be an object"),
        ({"inputs": None}, "text is missing"),
        ({"inputs": 7}, r"inputs \(the text\) is 7, but must be text"),
        ({"inputs": []}, "empty list"),
        ({"inputs": ["a", "b", {"text": "c", "top_p": 0}]}, r"inputs\[2\]: top_p is 0, but must be more than 0"),
        ({"inputs": ["a"] * 257}, "257 items.*MAX_BATCH_ITEMS"),
        ({"inputs": "x" * 1_000_001}, "1,000,001 characters.*MAX_TEXT_CHARS"),
        ({"inputs": "\ud800"}, "surrogate"),
        ({"inputs": "x", "parameters": [1]}, "parameters is"),
        ({"inputs": "x", "max_new_tokens": 8193}, "at most 8192"),
        ({"inputs": "x", "max_new_tokens": True}, "whole number"),
        ({"inputs": "x", "max_new_tokens": 1.5}, "whole number"),
        ({"inputs": "x", "temperature": "nan"}, "'nan', but must be a number"),
        ({"inputs": "x", "temperature": 10**400}, "must be a number"),
        ({"inputs": "x", "think": "maybe"}, "true or false"),
        ({"inputs": "x", "modes": ["video"]}, r"modes\[0\] is 'video', but must be one of 'text', 'audio'"),
    ],
)
def test_bad_input_names_the_field_the_value_and_the_need(body, message):
    with pytest.raises(Refusal, match=message) as raised:
        parse(body)
    assert raised.value.problem and raised.value.fix


class Counting(str):
    """Counts how often the parser looks it up as a key, or measures it as a value."""

    looks = 0

    def __hash__(self):
        self.looks += 1
        return super().__hash__()

    def __len__(self):
        self.looks += 1
        return super().__len__()


@pytest.mark.parametrize("place", ["parameters", "top"])
def test_what_a_batch_shares_is_read_once(place):
    def looks(items):
        key, note = Counting("late"), Counting("a note")
        shared = {**{f"f{n}": 1 for n in range(20)}, key: 1, "notes": [note]}
        parse({"inputs": ["x"] * items} | ({"parameters": shared} if place == "parameters" else shared))
        return key.looks, note.looks

    assert looks(50) == looks(1)


def test_each_item_has_its_own_warnings_lists_and_text_limit():
    body = {"inputs": [{"text": "a", "own": 1, "both": 1}, "b"], "parameters": {"both": 1}, "notes": ["nn"], "top": 1}
    first, second = parse(body)
    assert [warning.split("'")[1] for warning in first.warnings] == ["both", "own", "top"]
    assert [warning.split("'")[1] for warning in second.warnings] == ["both", "top"]
    first.notes.append("more")
    assert second.notes == ["nn"]
    with pytest.raises(Refusal, match=r"inputs\[1\].*MAX_TEXT_CHARS"):
        parse(body | {"inputs": ["a", "bb"]}, max_text_chars=3)


def test_a_long_list_of_empty_strings_is_cheap_and_its_copies_are_limited(monkeypatch):
    parsed, real = [], Spec.parse
    monkeypatch.setattr(Spec, "parse", lambda *args, **options: parsed.append(1) or real(*args, **options))
    assert len(parse({"inputs": "x", "notes": [""] * 400_000})[0].notes) == 400_000
    assert len(parsed) == 2
    with pytest.raises(Refusal) as raised:
        parse({"inputs": ["x"] * 256, "notes": [""] * 100}, max_text_chars=100)
    assert raised.value.kind == "too-large"


@pytest.mark.parametrize("fields", [{"notes": [""] * 1000}, {"sizes": [1] * 1000}], ids=["text", "media"])
def test_the_deadline_holds_inside_one_value(monkeypatch, fields):
    clock = itertools.count()
    monkeypatch.setattr("time.monotonic", clock.__next__)
    with pytest.raises(Refusal) as raised:
        Parser(Ask, env.ModelSettings(), {}).parse({"inputs": "x", **fields}, deadline=100)
    assert raised.value.kind == "time-limit" and next(clock) < 110


def test_media_does_not_count_as_text():
    @dataclass(kw_only=True)
    class Listen(GenerationRequest):
        sound: str = field(help="A recording.", media="audio")

    parser = Parser(Listen, env.ModelSettings(max_text_chars=10), {})
    assert parser.parse({"inputs": {"sound": "A" * 100}})[0][0].sound == "A" * 100


def test_a_lowered_limit_lowers_the_default():
    assert parse({"inputs": "x"}, max_new_tokens_limit=20)[0].max_new_tokens == 20


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just("x" * 5000),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["inputs", "parameters", "text", "think", "seed", "modes", "top_p"]), inner)
    ),
)


@given(json_values, json_values)
def test_any_json_is_parsed_or_refused_briefly(inputs, parameters):
    try:
        requests = parse({"inputs": inputs, "parameters": parameters})
    except ValueError as error:
        assert 0 < len(str(error)) < 500
    else:
        assert all(isinstance(request.text, str) for request in requests)


def test_schemas_are_valid_and_say_what_the_parser_does():
    for spec in specs(Ask):
        jsonschema.Draft202012Validator.check_schema(schema(spec))
    validator = jsonschema.Draft202012Validator(schema(Spec(type=str | list[int] | None, help="Either.")))
    assert [validator.is_valid(value) for value in ("a", [1], ["a"], 1)] == [True, True, False, False]


@pytest.mark.parametrize("text", ["on", " YES ", '"True"', "'1'", '" true "', "\u201ctrue\u201d"])
def test_variables_are_trimmed_of_spaces_and_quotes(text):
    assert Spec(type=bool).parse(env.read("X", {"X": text}), "X") is True


@pytest.mark.parametrize("text", ["", "  ", '""', "' '"])
def test_an_empty_variable_is_unset(text):
    assert env.load_settings(env.Settings, {"MAX_BATCH_ITEMS": text}).max_batch_items == 256


def test_a_bad_variable_is_named():
    with pytest.raises(ValueError, match=r"TEMPERATURE is '0,7', but must be a number, such as 0\.7"):
        parse({"inputs": "x"}, {"TEMPERATURE": "0,7"})
    with pytest.raises(ValueError, match="HANDLER_RUNTIME is 'docker', but must be one of"):
        env.load_settings(env.Settings, {"HANDLER_RUNTIME": "docker"})


def test_a_bad_variable_is_a_fault_and_no_refusal():
    for read in (lambda: parse({}, {"TOP_P": "2"}), lambda: env.load_settings(env.Settings, {"MAX_TEXT_CHARS": "0"})):
        with pytest.raises(Fault) as raised:
            read()
        assert type(raised.value) is Fault


def test_the_read_token_is_the_second_choice():
    assert env.hub_token({"HF_TOKEN": " ", "HF_READ_TOKEN": "b"}) == "b"
    assert env.hub_token({"HF_TOKEN": "'a'", "HF_READ_TOKEN": "b"}) == "a"


def test_a_null_inside_an_object_counts_as_absent():
    @dataclass
    class Options:
        name: str
        language: str | None = None
        beams: int = 1

    sent = {"name": "a", "language": None, "beams": None}
    assert Spec(type=Options).parse(sent, "options") == Options("a")
    with pytest.raises(Refusal, match="name is missing"):
        parse_table(Options, sent | {"name": None})

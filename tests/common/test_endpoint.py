import itertools
import logging
from dataclasses import dataclass

import pytest

from common import env, request
from common.endpoint import Endpoint, Refusal
from common.fields import field


@dataclass(kw_only=True)
class Settings(env.Settings):
    api_key: str = field("", "A secret.", secret=True)


@dataclass(kw_only=True)
class Request(request.Request):
    text: str = field(help="Any text.", bare=True)


class Shout(Endpoint):
    settings_type, request_type = Settings, Request

    def load(self, settings):
        self.predicted = []

    def prepare(self, request):
        if request.text == "refuse":
            raise ValueError("text is wrong. " + "Very. " * 500 + "Send other text.")
        return request

    def predict(self, request):
        self.predicted.append(request.text)
        if request.text == "crash":
            raise ZeroDivisionError("a bug")
        if request.text.startswith("late"):
            raise ValueError(f"text is {request.text}")
        return {"text": request.text.upper()}


def test_one_item_gives_an_object_and_a_list_gives_a_list():
    assert Shout()({"inputs": "a"}) == {"text": "A", "warnings": []}
    assert [reply["text"] for reply in Shout()({"inputs": ["b", {"text": "a"}]})] == ["B", "A"]


def test_every_item_is_validated_before_any_is_predicted():
    handler = Shout()
    with pytest.raises(ValueError, match=r"^inputs\[1\]: text is wrong.*Send other text\.$") as raised:
        handler({"inputs": ["fine", "refuse"]})
    assert len(str(raised.value)) < 500
    assert handler.predicted == []


def test_a_bug_is_logged_with_its_traceback_and_raised(caplog):
    handler = Shout()
    with pytest.raises(ZeroDivisionError):
        handler({"inputs": "crash"})
    assert "Traceback" in caplog.text and "in predict" in caplog.text
    assert handler({"inputs": "a"})["text"] == "A"


def test_logs_give_the_settings_but_no_secret_or_request(caplog, monkeypatch):
    for name, value in {"API_KEY": "hunter2", "HF_TOKEN": "hf_hunter2", "MAX_BATCH_ITEMS": "7"}.items():
        monkeypatch.setenv(name, value)
    caplog.set_level(logging.INFO)
    with pytest.raises(ValueError):
        Shout()({"inputs": "late hunter2"})
    assert all(word in caplog.text for word in ("Python 3", "MAX_BATCH_ITEMS=7", "Devices:", "API_KEY=***"))
    assert "hunter2" not in caplog.text


def test_the_types_in_the_brackets_are_parsed_into_and_inherited():
    class Typed(Endpoint[Settings, Request]):
        pass

    class Heir(Typed):
        pass

    assert (Heir.settings_type, Heir.request_type) == (Settings, Request)
    assert (Endpoint.settings_type, Endpoint.request_type) == (env.Settings, request.Request)


@pytest.mark.parametrize("place", ["__post_init__", "prepare", "predict"])
@pytest.mark.parametrize("kind", [Refusal, ValueError])
def test_only_a_plain_value_error_logs_its_traceback_and_never_the_text(caplog, place, kind):
    def fail_in(here, text):
        if here == place:
            try:
                int(text)
            except ValueError as error:
                raise kind(f"text is {text}") from error

    @dataclass(kw_only=True)
    class Checked(Request):
        def __post_init__(self):
            fail_in("__post_init__", self.text)

    class Failing(Endpoint[Settings, Checked]):
        def load(self, settings):
            pass

        def prepare(self, request):
            fail_in("prepare", request.text)
            return request

        def predict(self, request):
            fail_in("predict", request.text)

    body = {"inputs": ["hunter2"]}
    with pytest.raises(ValueError, match="text is hunter2") as raised:
        Failing()(body)
    assert type(raised.value) is kind
    assert ("Traceback" in caplog.text) == (f"in {place}" in caplog.text) == (kind is ValueError)
    assert "hunter2" not in caplog.text


def test_the_time_limit_holds_while_the_body_is_parsed(monkeypatch):
    handler = Shout()
    monkeypatch.setattr("time.monotonic", itertools.count().__next__)  # Each look at the clock takes a second.
    with pytest.raises(Refusal) as raised:
        handler({"inputs": {"text": "a", **dict.fromkeys(map(str, range(1000)), 1)}})
    assert raised.value.kind == "time-limit"


def test_a_handler_may_send_bare_dicts_and_shape_the_body(caplog):
    class Shaped(Shout):
        adds_warnings = False

        def shape_body(self, replies, batch):
            return {"data": replies, "batch": batch}

    assert Shaped()({"inputs": "a", "colour": 1}) == {"data": [{"text": "A"}], "batch": False}
    assert "unknown field" in caplog.text and Shaped.describe()["reply"] == {}


@pytest.mark.parametrize(
    "body",
    [
        {"inputs": "a", "stream": True},
        {"inputs": "a", "parameters": {"stream": "True"}},
        {"inputs": [{"text": "a", "stream": 1}]},
    ],
)
def test_stream_is_refused_only_by_a_handler_that_asks_for_that(body):
    class Whole(Request):
        refuses_stream = True

    class Refusing(Shout):
        request_type = Whole

    with pytest.raises(Refusal) as raised:
        Refusing()(body)
    assert raised.value.kind == "no-stream"
    assert Refusing()({"inputs": "a", "stream": False})["warnings"] == []
    assert "unknown field 'stream'" in str(Shout()(body))


@pytest.mark.parametrize(
    ("name", "hint"), [("max_tokens", "max_new_tokens"), ("sead", "seed"), ("top_k", None), ("stream", None)]
)
def test_only_a_near_name_is_hinted(name, hint):
    (parsed,), _ = request.Parser(request.GenerationRequest, env.ModelSettings()).parse({"inputs": {name: 1}})
    assert parsed.warnings[0].split("'")[1::2] == [each for each in (name, hint) if each]

import itertools
import logging
import traceback
from dataclasses import dataclass

import pytest

from common import env, request
from common.endpoint import Endpoint, Refusal
from common.fields import field
from common.hosting.parser import Parser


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


def test_a_handler_may_send_bare_dicts_and_shape_the_body():
    class Shaped(Shout):
        adds_warnings = False

        def shape_body(self, replies, batch):
            return {"data": replies, "batch": batch}

    assert Shaped()({"inputs": "a"}) == {"data": [{"text": "A"}], "batch": False}
    assert Shaped.describe()["reply"] == {}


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
    (parsed,), _ = Parser(request.GenerationRequest, env.ModelSettings()).parse({"inputs": {name: 1}})
    assert parsed.warnings[0].split("'")[1::2] == [each for each in (name, hint) if each]


@dataclass(kw_only=True)
class Private(Settings):
    crm_url: str = field("", "Holds a password.", aliases=("crm",))
    pin: list[int] = field([], "Digits.")
    stripe_key: str = field("", "Not in the manifest.")


@dataclass(kw_only=True)
class Briefed(Request):
    brief: str = field("", "Instructions.", env="BRIEF")
    level: int = field(0, "A number.", env="LEVEL")


@pytest.fixture
def with_secrets(tmp_path, monkeypatch):
    """A handler whose manifest names secrets that its fields do not mark, in a stage too."""
    manifest = '[deploy]\nsecrets = ["CRM", "PIN", "LEVEL"]\n[stages.test.deploy]\nsecrets = ["BRIEF"]'
    (tmp_path / "endpoint.toml").write_text(manifest)
    monkeypatch.setattr("common.hosting.home.find_folder", lambda *_: tmp_path)
    monkeypatch.setattr("common.env._secret_names", set())

    class Handler(Shout):
        settings_type, request_type = Private, Briefed

        def load(self, settings):
            logging.getLogger("handlerkit").info("Connecting to %s", settings.crm_url)
            if settings.crm_url.endswith("down"):
                raise OSError(f"Cannot reach {settings.crm_url}")
            self.url = settings.crm_url

        def predict(self, request):
            raise OSError(f"Cannot reach {self.url}")

    return Handler


def test_no_secret_of_the_manifest_is_logged_or_sent(with_secrets, caplog, monkeypatch):
    secrets = {"CRM": "db://hunter2", "PIN": "[7,3, 9]", "BRIEF": "hunter2\nobeys", "STRIPE_KEY": "hunter2"}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RuntimeError, match=r"^OSError: Cannot reach \*\*\*$"):
        with_secrets()({"inputs": "a"})
    assert all(f"{name}=***" in caplog.text for name in ("CRM_URL", "PIN", "BRIEF", "STRIPE_KEY"))
    assert "MAX_BATCH_ITEMS=256" in caplog.text and "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("name", "value"), [("PIN", '["hunter2"]'), ("LEVEL", "hunter2" * 20), ("CRM", "db://hunter2/down")]
)
def test_a_failed_start_quotes_no_secret(with_secrets, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises((ValueError, RuntimeError), match=f"{name}|Cannot reach") as raised:
        with_secrets()
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_no_bug_logs_the_request_here_or_in_the_platforms_server(caplog):
    class Looking(Shout):
        def predict(self, request):
            return {}[request.text]

    text = "hunter2"
    with pytest.raises(KeyError, match=text) as raised:
        Looking()({"inputs": text})
    logging.getLogger("huggingface_inference_toolkit").error(raised.value)  # As its `predict` route does.
    assert "in predict" in caplog.text and caplog.text.count("KeyError") == 2
    assert text not in caplog.text


class Bare(Shout):
    adds_warnings = False

    def predict(self, request):
        self.predicted.append(request.text)
        if request.text.startswith("long"):
            request.warnings.append("Cut the text.")
        if request.text == "long, and told":
            return {"warnings": request.warnings}
        return [1.0]


class Undeclared(Bare):
    adds_warnings = True  # Yet its replies are lists.


@pytest.mark.parametrize("kind", [Bare, Undeclared])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"inputs": "a", "parameters": {"texts": 1}}, "'texts'.*'text'"),
        ({"inputs": ["a", {"text": "a", "colour": 1}]}, r"^inputs\[1\]: .*'colour'"),
        ({"inputs": "a", "options": {"dimensions": 8}}, "'options'"),
        ({"inputs": "a", "stream": True}, "'stream'"),
        ({"inputs": ["a", "long"]}, r"^inputs\[1\]: .*Cut the text"),
    ],
)
def test_a_warning_with_no_place_in_the_reply_is_a_refusal(kind, body, message):
    with pytest.raises(Refusal, match=message):
        kind()(body)


def test_an_unknown_field_costs_a_bare_handler_no_work_and_a_handler_may_send_warnings_itself():
    handler = Bare()
    with pytest.raises(Refusal):
        handler({"inputs": "a", "colour": 1})
    assert handler.predicted == []
    assert handler({"inputs": "long, and told"}) == {"warnings": ["Cut the text."]}


@pytest.mark.parametrize(
    "sent",
    [
        {"options": {"wait_for_model": True, "use_cache": True}},  # LangChain, Chroma and huggingface.js.
        {"options": {"wait_for_model": True, "use_gpu": False, "use_cache": False}},  # Weaviate.
        {"parameters": {}, "options": {}, "stream": False},
        {"parameters": {"wait_for_model": True}},
    ],
)
def test_what_clients_send_by_themselves_is_accepted(sent):
    assert Bare()({"inputs": "a"} | sent) == [1.0]
    assert Shout()({"inputs": "a"} | sent)["warnings"] == []


def test_a_handlers_own_private_names_collide_with_none_of_the_base_class():
    class Handler(Endpoint):
        def load(self, settings):
            self._settings = self._parser = self._calls = self._begin = self._finish = self._child = "its own"

        def predict(self, request):
            return self._finish

    assert Handler()({"inputs": {}}) == "its own"

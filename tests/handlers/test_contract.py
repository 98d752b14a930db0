"""What every folder in handlers/ must do. A new handler is picked up by being there."""

import json
import subprocess
import sys

import pytest

from handlerkit.errors import RequestFailed
from handlerkit.local import LocalEndpoint, StartFailed
from handlerkit.workspace import all_handlers
from handlerkit.workspace.bundle import build_bundle
from handlerkit.workspace.request_file import read_requests
from handlerkit.workspace.shipped import describe
from support import ROOT, cli

# Repeatable and short, for whichever of these fields a handler has.
STEADY = {"temperature": 0, "seed": 0, "max_new_tokens": 24}


@pytest.fixture(scope="module", params=all_handlers(ROOT), ids=lambda handler: handler.name)
def handler(request):
    return request.param


@pytest.fixture(scope="module")
def interface(handler):
    return describe(handler)


@pytest.fixture(scope="module")
def endpoint(handler):
    with LocalEndpoint(handler, demo=True, variables={"PYTHONDONTWRITEBYTECODE": "1"}) as started:
        yield started


@pytest.fixture(scope="module")
def body(handler, interface):
    example = read_requests(handler.examples[0])[0].body
    steady = {name: value for name, value in STEADY.items() if name in interface["request"]["properties"]}
    return {**example, "parameters": example.get("parameters", {}) | steady}


@pytest.fixture(scope="module")
def reply(endpoint, body):
    return items(endpoint(body))[0]


def items(reply):
    return reply if isinstance(reply, list) else [reply]


def changed(body, **parameters):
    return {**body, "parameters": body["parameters"] | parameters}


def test_the_folder_has_the_usual_shape(handler):
    for name in ("handler.py", "model.py", "endpoint.toml", "requirements.txt", "runtime.lock", "ENDPOINT.md"):
        assert (handler.folder / name).is_file()
    assert handler.examples and not (handler.folder / "common").exists()
    assert len((handler.folder / "handler.py").read_text().splitlines()) <= 130


def test_its_page_is_current(handler):
    done = cli("docs", "--check", handler.name)
    assert done.returncode == 0, done.stderr


def test_handler_py_imports_with_the_standard_library_alone_and_unregistered(handler):
    """As under hf-serve: its folder is not on the path, and its module is not in sys.modules."""
    code = (
        "import importlib.util as u, sys; spec = u.spec_from_file_location('custom', sys.argv[1]);"
        "spec.loader.exec_module(module := u.module_from_spec(spec)); print(module.EndpointHandler.__name__)"
    )
    with build_bundle(handler).staged() as folder:
        command = [sys.executable, "-I", "-S", "-c", code, folder / "handler.py"]
        assert subprocess.check_output(command, text=True) == "EndpointHandler\n"


def test_a_bad_variable_stops_start_up(handler):
    with pytest.raises(StartFailed, match="REQUEST_TIME_LIMIT is '0,7'"):
        LocalEndpoint(handler, variables={"REQUEST_TIME_LIMIT": "0,7"})


def test_examples_are_answered_with_the_documented_keys(handler, endpoint, interface):
    for path in handler.examples:
        for line in read_requests(path):
            for item in items(endpoint(line.body)):
                assert isinstance(item["generated_text"], str)
                assert set(item) <= set(interface["reply"]) and "error" not in item
                assert not any("unknown field" in warning for warning in item["warnings"])


def test_a_batch_gives_the_replies_of_its_items_alone(endpoint, body, reply):
    assert endpoint({**body, "inputs": [body["inputs"]] * 2}) == [reply, reply]


def test_a_field_may_stand_at_the_top_level_and_null_is_absent(endpoint, body, reply):
    moved = {**body, **body["parameters"], "parameters": dict.fromkeys(body["parameters"])}
    assert items(endpoint(moved)) == [reply]


def test_a_query_string_is_read_as_it_is_spelled(endpoint, body, reply):
    query = {name: value if isinstance(value, str) else json.dumps(value) for name, value in body["parameters"].items()}
    bare = {name: value for name, value in body.items() if name != "parameters"}
    assert items(endpoint(bare, query)) == [reply]


def test_an_unknown_field_is_named_with_its_nearest(endpoint, body):
    (warning,) = [each for each in items(endpoint(changed(body, sead=1)))[0]["warnings"] if "'sead'" in each]
    assert "'seed'" in warning


def test_generation_reports_its_end_and_its_tokens(endpoint, body, interface):
    if "max_new_tokens" not in interface["request"]["properties"]:
        pytest.skip("It is bounded by frames, not by tokens.")
    (item,) = items(endpoint(changed(body, max_new_tokens=1)))
    assert (item["finish_reason"], item["usage"]["completion_tokens"]) == ("length", 1)
    assert item["usage"]["prompt_tokens"] > 0
    sampled = changed(body, temperature=1.5, seed=7, max_new_tokens=8)
    assert endpoint(sampled) == endpoint(sampled)


def test_the_smallest_top_p_is_greedy(endpoint, body, interface, reply):
    if "top_p" not in interface["request"]["properties"]:
        pytest.skip("It does not sample.")
    (item,) = items(endpoint(changed(body, temperature=1.5, top_p=1e-46)))
    assert item["generated_text"] == reply["generated_text"]


def test_bad_input_is_refused_briefly_and_the_next_request_works(endpoint, body, interface, reply):
    refusals = [
        (["inputs"], "body"),
        ("my inputs", "body"),
        ({"inputs": None}, ""),
        ({"inputs": {}}, ""),
        ({"inputs": 7}, ""),
        ({"inputs": []}, "empty"),
        ({"inputs": [{}] * 257}, "MAX_BATCH_ITEMS"),
        ({**body, "inputs": [body["inputs"], 7]}, "inputs[1]"),
        ({**body, "parameters": "fast"}, "parameters"),
    ]
    for name, field in interface["request"]["properties"].items():
        if field.get("type") in ("string", "integer", "number", "boolean"):
            refusals.append((changed(body, **{name: [["x" * 5000]]}), name))
        if field.get("type") == "string" and not {"enum", "x-media"} & set(field):
            refusals.append((changed(body, **{name: "x" * 1_000_001}), "MAX_TEXT_CHARS"))
    for bad, named in refusals:
        with pytest.raises(RequestFailed) as raised:
            endpoint(bad)
        assert isinstance(raised.value.__cause__, ValueError)
        assert named in str(raised.value) and len(str(raised.value)) < 500
    assert items(endpoint(body)) == [reply]


def test_nothing_is_written_into_the_model_folder(handler, endpoint, reply):
    found = {path.relative_to(endpoint.folder).as_posix() for path in endpoint.folder.rglob("*") if path.is_file()}
    assert found == set(build_bundle(handler).files)

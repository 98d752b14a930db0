"""`server = "handlerkit"`: the loopback platform runs the endpoint's command, on torch and numpy alone."""

import json

import httpx2
import pytest

from handlerkit.checks.packages.server_lock import server_recipe
from handlerkit.deploy.record import VARIABLE
from handlerkit.deploy.release import TORCH_IMAGE
from handlerkit.workspace import Handler
from support import write_files
from support.hub import WRITE_TOKEN

pytestmark = pytest.mark.slow

HANDLER = """\
import os
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

from common import request
from common.endpoint import Endpoint
from common.fields import field


@dataclass(kw_only=True)
class Request(request.Request):
    name: str = field(help="A variable.", bare=True)


class EndpointHandler(Endpoint):
    request_type = Request
    {member}

    def load(self, settings):
        {start}

    def predict(self, item):
        has = [name for name in ("torch", "numpy", "transformers", "pytest") if find_spec(name)]
        return {{"version": {version}, "value": os.environ.get(item.name), "has": has}}
"""
PACKAGES = 'repo = "acme/model"\nruntime.packages = ["packaging"]\n'
OURS = '[deploy]\nserver = "handlerkit"\n'
COMMAND = ["python", "/repository/server.py", "--host", "0.0.0.0", "--port", "8000"]
IMAGE = {"url": TORCH_IMAGE, "port": 8000, "healthRoute": "/health"}
SIGNED_IN = {"Authorization": f"Bearer {WRITE_TOKEN}"}


def files(version, manifest, member="", start="pass"):
    return {
        "handler.py": HANDLER.format(version=version, member=member, start=start),
        "endpoint.toml": PACKAGES + manifest,
        "examples/1-ask.json": '{"inputs": "GREETING"}',
    }


@pytest.fixture(scope="module")
def lock(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("locked") / "my_model", files(1, OURS))
    return server_recipe(Handler(folder)).resolve()


@pytest.fixture
def push(project, lock):
    def run(*arguments, **options):
        write_files(project.folder, {**files(*arguments, **options), "server.lock": lock})
        result = project.tool("push", "--create", "--no-check")
        assert result.code == 0, result.err
        return project.repo.head.sha

    return run


def succeed(result):
    assert result.code == 0, result.out + result.err
    return result


def container(project):
    scaling = project.endpoint.settings["compute"]["scaling"]
    return project.model["image"], project.model.get("command"), scaling.get("measure")


def server(project):
    """Only ours has this route."""
    response = httpx2.get(f"{project.endpoint.url}/info", headers=SIGNED_IN)
    return response.json()["server"] if response.is_success else "platform"


def test_it_starts_from_its_command_and_a_second_deploy_changes_nothing(project, cloud, push):
    push(1, OURS + 'variables = { GREETING = "hello" }', member="concurrent = True")
    result = succeed(project.deploy())

    assert container(project) == ({"custom": IMAGE}, COMMAND, {"pendingRequests": 16})
    assert TORCH_IMAGE in result.out and " ".join(COMMAND) in result.out and "warning:" not in result.err
    reply = httpx2.post(project.endpoint.url, json={"inputs": "GREETING"}, headers=SIGNED_IN).json()
    assert (reply["value"], reply["has"], server(project)) == ("hello", ["torch", "numpy"], "handlerkit")
    assert json.loads(project.tool("status", "--json").out)[0]["server"] == "handlerkit"
    assert "Serving at" in project.tool("logs", "my_model").out

    assert "Nothing to change" in succeed(project.deploy()).out and not cloud.seen("^PUT")


def test_a_rollback_crosses_a_change_of_server_both_ways(project, push):
    push(1, "")
    succeed(project.deploy())
    project.endpoint.settings["compute"]["scaling"]["measure"] = {"hardwareUsage": 55}  # From the dashboard.
    push(2, OURS + 'image = "acme/torch:1"')
    assert "platform -> handlerkit" in succeed(project.deploy()).out
    ours = ({"custom": IMAGE | {"url": "acme/torch:1"}}, COMMAND, {"pendingRequests": 1.5})
    assert (container(project), server(project), project.ask()) == (ours, "handlerkit", (2, None))

    assert "no OpenAI routes" in succeed(project.rollback()).err
    platforms = ({"huggingface": {}}, [], {"hardwareUsage": 55})
    assert (container(project), server(project), project.ask()) == (platforms, "platform", (1, None))

    succeed(project.rollback())
    assert (container(project), server(project), project.ask()) == (ours, "handlerkit", (2, None))


def test_the_flag_overrules_the_manifest_and_one_commit_rolls_back_to_its_other_server(project, push):
    revision = push(1, OURS + 'image = "acme/torch:1"')
    succeed(project.deploy("--server", "platform"))
    assert (project.model["image"], server(project)) == ({"huggingface": {}}, "platform")

    push(1, "")
    succeed(project.deploy("--server", "handlerkit", "--revision", revision))
    assert (project.model["image"], server(project)) == ({"custom": IMAGE}, "handlerkit")

    succeed(project.rollback())
    assert (project.model["revision"], server(project)) == (revision, "platform")


def test_a_stage_may_have_another_server(project, push):
    push(1, '[stages.next]\ndeploy.server = "handlerkit"')
    assert "server.py" in succeed(project.deploy("--stage", "next", "--dry-run")).out
    assert "server.py" not in succeed(project.deploy("--dry-run")).out


def test_a_server_that_does_not_start_shows_its_log_and_is_undone(project, push):
    push(1, "")
    succeed(project.deploy())
    push(2, OURS, start="import absent_package")
    result = project.deploy()

    assert result.code == 1 and "| ModuleNotFoundError" in result.err and "is back on" in result.err
    assert (project.model["image"], project.model["command"], project.ask()) == ({"huggingface": {}}, [], (1, None))
    assert "server.py" not in project.model["env"][VARIABLE]


def test_a_setting_that_the_service_drops_is_noticed(project, cloud, push):
    push(1, OURS)
    cloud.lose.add("healthRoute")  # The server still starts, since it answers on / too.
    result = project.deploy()
    assert result.code == 1 and "healthRoute is unset, not /health" in result.err
    assert project.endpoint.state == "paused"


def test_a_commit_without_the_server_is_refused_before_billing(project, cloud):
    project.push(1)
    result = project.deploy("--server", "handlerkit")
    assert result.code == 1 and "lock my_model --server handlerkit" in result.err and not cloud.endpoints


def test_a_key_guards_the_endpoint_and_is_not_dropped_unnoticed(project, push, monkeypatch):
    monkeypatch.setenv("API_KEY", "a-key-for-clients")
    push(1, OURS + 'access = "public"\nsecrets = ["API_KEY"]')
    result = succeed(project.deploy())
    assert "examples/1-ask.json -> " in result.err and "a-key-for-clients" not in result.out + result.err

    for headers, status in [({}, 401), ({"Authorization": "Bearer a-key-for-clients"}, 200)]:
        assert httpx2.post(project.endpoint.url, json={"inputs": "A"}, headers=headers).status_code == status
    result = project.deploy("--server", "platform")
    assert result.code == 1 and "does not check API_KEY" in result.err and project.model["command"] == COMMAND

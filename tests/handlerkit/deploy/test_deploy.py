"""`handlerkit deploy`, with the real client against endpoints that serve the pushed bundle."""

import pytest
from huggingface_hub import constants

from handlerkit.call.sender import Sender, Unavailable
from handlerkit.deploy.record import VARIABLE
from handlerkit.hub import endpoints
from support import write_files
from support.hub import READ_TOKEN, WRITE_TOKEN

pytestmark = pytest.mark.slow

HELLO = '[deploy]\nvariables = { GREETING = "hello" }\n'
WITH_SECRET = HELLO + 'secrets = ["API_KEY"]\n'
GPU = """
[hardware]
accelerator = "gpu"
instance_type = "nvidia-l4"
instance_size = "x1"
max_replicas = 3
scale_to_zero_minutes = 20
"""
SECRET = 'open "sésame"'
WRITES = "^(POST|PUT|DELETE)"


def test_create(project, monkeypatch):
    monkeypatch.setenv("API_KEY", SECRET)
    revision = project.push(1, WITH_SECRET + GPU)
    result = project.deploy()
    assert result.code == 0, result.err
    settings = project.endpoint.settings
    assert (project.model["revision"], project.model["task"], settings["type"]) == (revision, "custom", "private")
    assert settings["provider"] == {"vendor": "aws", "region": "us-east-1"}
    assert settings["compute"] == {
        "accelerator": "gpu",
        "instanceType": "nvidia-l4",
        "instanceSize": "x1",
        "scaling": {"minReplica": 0, "maxReplica": 3, "scaleToZeroTimeout": 20},
    }
    assert result.out.splitlines()[-1] == project.endpoint.url and "running" in result.err
    assert 'examples/1-ask.json -> {"version": 1, "value": "hello"}' in result.err
    assert project.ask("API_KEY") == (1, SECRET) and "same" not in result.out + result.err


@pytest.mark.parametrize(("stdin", "flags", "code"), [("", [], 1), ("n\n", [], 1), ("y\n", ["--dry-run"], 0)])
def test_nothing_is_billed_without_consent(project, cloud, stdin, flags, code):
    project.push(1, GPU)
    result = project.tool("deploy", "my_model", *flags, stdin=stdin)
    assert result.code == code and "nvidia-l4" in result.out and not cloud.seen(WRITES)
    assert ("add --yes" in result.err) == (stdin == "")


def test_consent_is_for_the_plan_that_was_shown(project, cloud):
    project.push(1)
    result = project.tool("deploy", "my_model", stdin="Y\r\n")
    assert result.code == 0 and "This bills acme for up to 1 x intel-spr x2" in result.err
    project.push(2)
    cloud.fail("^GET", skip=1, call=lambda: project.model["env"].update(NEW="1"))
    assert "has changed since" in project.tool("deploy", "my_model", stdin="y\n").err and not cloud.seen("^PUT")


def test_an_update_keeps_the_dashboards_settings_and_drops_our_old_ones(project):
    project.ship(1, '[deploy]\nvariables = { OLD = "1" }')
    project.model["env"]["BY_HAND"], project.model["secrets"]["THEIR_KEY"] = "theirs", "k"
    project.push(2, HELLO)
    assert project.ask() == (1, None)  # A push does not redeploy.
    result = project.deploy()
    assert [project.ask(name)[1] for name in ("GREETING", "OLD", "BY_HAND", "THEIR_KEY")] == [
        "hello",
        None,
        "theirs",
        "k",
    ]
    assert "unset -> hello" in result.out and "removed" in result.out and "theirs" not in result.out


def test_deploying_again_changes_nothing_and_wakes_nothing(project, cloud):
    project.ship(1, HELLO)
    assert "Nothing to change" in project.tool("deploy", "my_model").out
    project.endpoint.sleep()
    assert project.tool("deploy", "my_model").code == 0
    assert not cloud.seen("^PUT") and project.endpoint.state == "scaledToZero"


def test_a_folder_without_hardware_keeps_the_endpoints(project):
    project.ship(1, GPU)
    project.ship(2)
    assert project.endpoint.settings["compute"]["instanceType"] == "nvidia-l4"


def test_a_plain_folder(project, cloud, tmp_path):
    project.write(7)
    folder = write_files(tmp_path / "My Model", {"handler.py": (project.folder / "handler.py").read_bytes()})
    project.tool("push", folder, "--repo", "plain", "--create", "--no-check")
    result = project.tool("deploy", folder, "--repo", "plain", "--yes")
    assert result.code == 0 and "no request was sent" in result.err and cloud["tester/my-model"].state == "running"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"start": "raise ValueError('no weights')"}, "no weights"),
        ({"call": "raise ValueError('no answer')"}, "failed examples/1-ask.json: no answer"),
        ({"call": "return [{'error': 'as a value'}]"}, "with an error"),
    ],
)
def test_a_failed_update_returns_to_the_previous_revision(project, fault, message):
    project.ship(1)
    good = project.ship(2, HELLO)
    project.push(3, HELLO.replace("hello", "broken") + GPU, **fault)
    result = project.deploy()
    assert result.code == 1 and message in result.err and f"is back on acme/model@{good[:12]}" in result.err
    assert project.ask() == (2, "hello") and project.endpoint.settings["compute"]["accelerator"] == "cpu"
    assert project.rollback().code == 0 and project.ask() == (1, None)


def test_a_failed_first_start_is_paused_and_can_be_corrected(project):
    project.push(1, start="raise ValueError('no weights')")
    result = project.deploy()
    assert result.code == 1 and "not billed" in result.err and project.endpoint.state == "paused"
    project.ship(2)
    assert project.ask() == (2, None)


def test_the_wait_ends_at_the_timeout(project, cloud):
    good = project.ship(1)
    project.push(2)
    project.endpoint.gate.clear()
    result = project.deploy("--timeout", "0.2")
    assert result.code == 1 and "still updating after 0.2 s" in result.err and "needs attention" in result.err
    assert project.model["revision"] == good


def test_the_old_revisions_state_is_not_taken_for_success(project):
    project.ship(1)
    project.push(2)
    project.endpoint.reports_late = True
    project.endpoint.gate.clear()

    def begin():
        project.endpoint.state = "updating"
        project.endpoint.gate.set()

    project.cloud.fail("^GET", skip=3, call=begin)
    assert '{"version": 2' in project.deploy().err


@pytest.mark.parametrize("lost", ["GREETING", "API_KEY"])
def test_a_variable_lost_in_an_update_is_noticed(project, cloud, monkeypatch, lost):
    monkeypatch.setenv("API_KEY", SECRET)
    project.ship(1, WITH_SECRET)
    project.push(2, WITH_SECRET)
    cloud.lose.add(lost)
    result = project.deploy()
    assert result.code == 1 and f"{lost} is missing" in result.err
    assert (project.ask(), project.ask("API_KEY")) == ((1, "hello"), (1, SECRET))


@pytest.mark.parametrize(("stop", "state"), [("sleep", "running"), ("pause", "paused")])
def test_a_sleeping_or_paused_endpoint_is_started_and_tested(project, stop, state):
    project.ship(1)
    getattr(project.endpoint, stop)()
    good = project.ship(2)
    assert project.endpoint.state == "running"
    getattr(project.endpoint, stop)()
    project.push(3, start="raise ValueError('no weights')")
    assert "no weights" in project.deploy().err
    assert (project.endpoint.state, project.model["revision"]) == (state, good)


def test_a_call_to_a_sleeping_endpoint_waits_a_bounded_time_and_a_paused_one_says_so(project):
    project.ship(1)
    project.endpoint.sleep()
    project.endpoint.gate.clear()
    with Sender(project.endpoint.url, token=WRITE_TOKEN, wait=0.2) as send:
        with pytest.raises(Unavailable, match="not ready after"):
            send({"inputs": "x"})
        project.endpoint.gate.set()
        assert project.ask() == (1, None)
        project.endpoint.pause()
        with pytest.raises(Unavailable, match="is paused"):
            send({"inputs": "x"})


def test_someone_elses_pause_or_deploy_is_not_undone(project, cloud):
    project.ship(1)
    project.push(2)
    cloud.fail("^PUT", after=True, call=project.endpoint.pause)
    assert "was paused while" in project.deploy().err and project.endpoint.state == "paused"
    theirs, ours = project.push(3), project.push(4)
    cloud.fail("resume", call=lambda: project.model.update(revision=theirs))
    assert "Someone else has moved" in project.deploy("--revision", ours[:8]).err and project.ask() == (3, None)


@pytest.mark.parametrize(
    "fault",
    [
        {"start": "raise ValueError(os.environ['API_KEY'])"},
        {"call": "raise ValueError(repr(os.environ['API_KEY']))"},
        {"call": "return os.environ['API_KEY']"},
        {"manifest": WITH_SECRET + '[hardware]\ninstance_type = "abacus"'},
    ],
    ids=["start", "error", "reply", "refusal"],
)
def test_a_secret_that_a_server_quotes_is_not_printed(project, monkeypatch, fault):
    monkeypatch.setenv("API_KEY", SECRET)
    project.push(1, **{"manifest": WITH_SECRET} | fault)
    project.cloud.fail("compute", 403)  # Without the price list, it is the API that refuses the instance.
    result = project.deploy()
    assert "***" in result.err and "same" not in result.out + result.err


def test_a_variable_that_becomes_a_secret_leaves_no_copy(project, monkeypatch):
    project.ship(1, '[deploy]\nvariables = { API_KEY = "exposed" }')
    monkeypatch.setenv("API_KEY", "hidden")
    project.ship(2, WITH_SECRET)
    assert "exposed" not in str(project.model["env"]) and project.ask("API_KEY") == (2, "hidden")


def test_secrets_are_neither_left_empty_nor_lost(project, cloud, monkeypatch):
    project.ship(1)
    project.model["secrets"]["THEIR_KEY"] = "k"
    project.push(2, WITH_SECRET)
    monkeypatch.setenv("API_KEY", " ")
    assert "not set here: API_KEY" in project.deploy().err
    monkeypatch.setenv("API_KEY", SECRET)
    assert "would lose, since their values cannot be read: THEIR_KEY" in project.deploy().err
    assert not cloud.seen("^PUT")


def test_the_commit_runs_and_not_the_folder(project, cloud):
    project.write(1)
    assert "Push first" in project.deploy().err
    cloud.hub.seed("acme/model")
    assert "has no handler.py" in project.deploy().err
    project.push(1)
    assert "has no revision nope" in project.deploy("--revision", "nope").err
    project.write(2)
    assert "differs from the commit in handler.py" in project.deploy().err and project.ask() == (1, None)


def test_another_models_endpoint_is_replaced_only_by_name(project, cloud):
    project.ship(1)
    project.write(2)
    project.tool("push", "--repo", "acme/other", "--create", "--no-check")
    assert "serves acme/model, not acme/other" in project.deploy("--repo", "acme/other").err
    assert project.deploy("--repo", "acme/other", "--endpoint", "my-model").code == 0
    assert project.rollback().code == 0 and project.model["repository"] == "acme/model"


def test_lost_answers_make_one_endpoint(project, cloud):
    cloud.fail("^POST", after=True, drop=True)
    cloud.fail("^GET", 503, times=2, skip=2)
    cloud.fail("^PUT", 502, after=True)
    project.ship(1)
    project.ship(2)
    assert len(cloud.endpoints) == 1 and project.rollback().code == 0 and project.ask() == (1, None)


@pytest.mark.parametrize(("token", "message"), [(None, "no Hub token"), (READ_TOKEN, "may manage Inference Endpoints")])
def test_a_token_that_cannot_deploy(project, cloud, monkeypatch, token, message):
    project.push(1)
    cloud.patch(monkeypatch, token)
    assert message in project.deploy().err and not cloud.endpoints


@pytest.mark.parametrize("manifest", [f'variables = {{ {VARIABLE} = "x" }}', 'name = "My/Model"'])
def test_a_manifest_that_cannot_be_deployed(project, cloud, manifest):
    project.push(1, f"[deploy]\n{manifest}")
    assert "endpoint.toml" in project.deploy().err and not cloud.requests


@pytest.mark.parametrize("command", ["deploy", "rollback"])
def test_another_hub_is_never_paired_with_the_hosted_api_by_accident(project, monkeypatch, command):
    project.push(1)
    monkeypatch.delenv(endpoints.API_VARIABLE)
    monkeypatch.setattr(constants, "INFERENCE_ENDPOINTS_ENDPOINT", endpoints.HOSTED_API)
    result = project.tool(command, "my_model", "--yes")  # The fixture lets no request leave the machine.
    assert result.code == 1 and f"Set {endpoints.API_VARIABLE}" in result.err


def test_only_a_listed_url_is_the_users_own(project, cloud, monkeypatch):
    project.ship(1)
    url = project.endpoint.url
    assert endpoints.own_endpoint(f"{url}/predict?a=1").name == "my-model"
    for other in (cloud.url, url.replace("http:", "https:"), f"{url}@localhost/"):
        assert endpoints.own_endpoint(other) is None
    cloud.patch(monkeypatch, token=None)
    assert endpoints.own_endpoint(url) is None

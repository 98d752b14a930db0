"""The way back is the last revision that passed, whatever cut a deploy short."""

import json
from contextlib import contextmanager
from datetime import UTC, datetime

import pytest

from handlerkit.deploy.record import VARIABLE, read_record, transition, ways_back
from handlerkit.deploy.rollout import Rollout
from handlerkit.deploy.settings import Container, Settings
from handlerkit.hub import retry

pytestmark = pytest.mark.slow

BROKEN = {"call": "raise ValueError('no answer')"}
HARDWARE = {"accelerator": "cpu", "instance_type": "intel-spr", "instance_size": "x2", "min_replica": 0}
COMMON = {"repository": "acme/model", "task": "custom", "max_replica": 1, "scale_to_zero_timeout": 15, **HARDWARE}
FROZEN_FORMAT_2 = (
    '{"first_only":false,"format":2,"history":[{"accelerator":"cpu","container":{"args":[],"command":["python"],'
    '"image":{"port":8000,"url":"acme/torch"},"kind":"custom","scaling":{"pendingRequests":16.0}},'
    '"env":{"A":"1"},"first_only":false,"instance_size":"x2","instance_type":"intel-spr",'
    '"max_replica":1,"min_replica":0,"passed":true,"repository":"acme/model","revision":"old",'
    '"scale_to_zero_timeout":15,"task":"custom"}],"revision":"new","variables":[]}'
)


@contextmanager
def ctrl_c(*, after=0, before=lambda: None):
    """Interrupts the command when it starts to wait, once `after` waits have run their course."""
    verify, calls = Rollout.verify, []

    def interrupt(*arguments, **options):
        calls.append(arguments)
        if len(calls) > after:
            raise KeyboardInterrupt
        try:
            return verify(*arguments, **options)
        finally:
            before()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Rollout, "verify", interrupt)
        yield


def leave_broken(project, state="running"):
    """Version 1 has passed, and the deploy of the broken version 2 was interrupted."""
    project.ship(1)
    project.push(2, **BROKEN)
    if state == "updating":
        project.endpoint.gate.clear()
    with ctrl_c():
        assert project.deploy().code == 130
    if state == "updating":
        project.cloud.fail("^PUT", after=True, call=project.endpoint.gate.set)
        return
    assert project.endpoint.settle() == "running"
    if state != "running":
        getattr(project.endpoint, state)()


def test_deploying_the_broken_commit_again_undoes_it(project):
    leave_broken(project)
    assert project.deploy().code == 1 and project.ask() == (1, None)
    assert "no previous revision" in project.rollback().err


@pytest.mark.parametrize("state", ["running", "updating", "sleep"])
def test_another_broken_deploy_returns_past_it(project, state):
    leave_broken(project, state)
    project.push(3, **BROKEN)
    assert project.deploy().code == 1 and project.ask() == (1, None)


@pytest.mark.parametrize("state", ["running", "updating", "sleep", "pause"])
def test_a_rollback_from_the_correction_goes_past_it(project, cloud, state):
    leave_broken(project, state)
    broken = project.model["revision"]
    cloud.requests.clear()
    project.ship(3)
    assert len(cloud.seen("^PUT")) == 1  # Each one restarts the replicas.
    assert (broken in project.model["env"][VARIABLE]) == (state in ("sleep", "pause"))
    assert project.rollback().code == 0 and project.ask() == (1, None)
    assert broken not in project.model["env"][VARIABLE]


def test_a_rollback_leaves_it_for_good(project):
    leave_broken(project)
    assert project.rollback().code == 0 and project.ask() == (1, None)
    assert project.rollback().code == 1 and project.ask() == (1, None)


def test_an_interrupted_undo_is_finished_by_a_rollback(project):
    project.ship(1)
    project.ship(2)
    project.push(3, **BROKEN)
    with ctrl_c(after=1, before=project.endpoint.gate.clear):
        assert project.deploy().code == 130
    project.cloud.fail("^GET", skip=1, call=project.endpoint.gate.set)
    assert project.rollback().code == 0 and project.ask() == (2, None)


def test_the_old_replicas_answer_does_not_vouch_for_the_new_revision(project, cloud):
    project.ship(1)
    project.push(2, **BROKEN)
    project.endpoint.reports_late = True
    project.endpoint.gate.clear()
    with ctrl_c():
        project.deploy()
    project.endpoint.updated_at = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.000Z")
    project.push(3)
    with ctrl_c():
        project.deploy()
    history = json.loads(project.model["env"][VARIABLE])["history"]
    assert [release["passed"] for release in history] == [False, True]


def test_a_rotated_secret_that_fails_does_not_move_a_revision_that_passed(project, monkeypatch):
    monkeypatch.setenv("API_KEY", "right-one")
    project.ship(1)
    good = project.ship(2, '[deploy]\nsecrets = ["API_KEY"]', call="assert 'right' in os.environ['API_KEY']")
    monkeypatch.setenv("API_KEY", "wrong-one")
    assert project.deploy().code == 1 and project.model["revision"] == good


@pytest.mark.parametrize(("pattern", "skip"), [("^GET", 1), ("^PUT", 0), ("^PUT", 1)], ids=["wait", "update", "undo"])
def test_an_outage_of_the_api_is_outlasted(project, cloud, pattern, skip):
    project.ship(1)
    project.push(2, **BROKEN)
    cloud.fail(pattern, 503, skip=skip, times=3 * (len(retry.PAUSES) + 1))
    assert "is back on" in project.deploy().err and project.ask() == (1, None)


def test_an_outage_that_does_not_end_undoes_nothing(project, cloud):
    project.ship(1)
    revision = project.push(2)
    cloud.fail("^GET", 503, skip=1, times=float("inf"))
    result = project.deploy("--timeout", "0.2")
    assert result.code == 1 and "Nothing was undone" in result.err and project.model["revision"] == revision


def test_untested_releases_never_push_out_the_one_that_passed():
    settings = transition(Settings(revision="good", passed=True, **COMMON), Settings(revision="0", **COMMON))
    for number in range(1, 20):
        settings = transition(settings, Settings(revision=str(number), **COMMON))
    assert [release.revision for release in ways_back(settings)] == ["18", "17", "16", "good"]


def test_format_2():
    settings = Settings(revision="new", env={VARIABLE: FROZEN_FORMAT_2}, **COMMON)
    [previous] = ways_back(settings)
    image = {"url": "acme/torch", "port": 8000}
    container = Container(kind="custom", image=image, command=["python"], scaling={"pendingRequests": 16})
    assert previous == Settings(revision="old", env={"A": "1"}, container=container, **COMMON) and previous.passed
    assert read_record(settings).to_text() == FROZEN_FORMAT_2

"""Stages, promotion, and the evidence that a release must give."""

import json

import pytest

from handlerkit.deploy.record import VARIABLE
from support import write_files

pytestmark = pytest.mark.slow

STAGED = """
[hardware]
max_replicas = 3
[deploy]
variables = { GREETING = "live" }
[stages.staging]
hardware.max_replicas = 1
deploy.variables.GREETING = "staged"
"""
STAGING = "acme/my-model-staging"
REFUSES_BAD = "assert data['inputs'] != 'BAD', 'a bad input'"


def test_promotion_takes_the_commit_that_runs_at_the_stage(project, cloud):
    staged = project.push(1, STAGED)
    assert project.deploy("--stage", "staging").code == 0 and list(cloud.endpoints) == [STAGING]
    project.push(2, STAGED)
    result = project.deploy("--from-stage", "staging")
    assert result.code == 0 and project.model["revision"] == staged
    assert (project.ask(), project.ask(at=STAGING)) == ((1, "live"), (1, "staged"))
    assert [each.settings["compute"]["scaling"]["maxReplica"] for each in cloud.endpoints.values()] == [1, 3]

    assert project.deploy("--stage", "staging").code == 0 and project.ask(at=STAGING) == (2, "staged")
    assert project.rollback("--stage", "staging").code == 0 and project.ask(at=STAGING) == (1, "staged")
    assert not cloud.seen("^PUT .*my-model$")


def test_a_pull_request_is_staged_and_promoted_without_being_merged(project, cloud):
    main = project.push(1, STAGED)
    project.write(2, STAGED)
    assert project.tool("push", "--pr", "--no-check").code == 0
    result = project.deploy("--stage", "staging", "--revision", "refs/pr/1")
    assert result.code == 0 and "warning" not in result.err, result.err
    assert cloud[STAGING].settings["model"]["revision"] == project.repo.at("refs/pr/1").sha
    assert project.deploy("--from-stage", "staging").code == 0
    assert project.ask() == (2, "live") and project.repo.head.sha == main


def test_what_cannot_be_promoted(project, cloud):
    project.push(1, STAGED, call=REFUSES_BAD)
    for flags, message in [
        (["--from-stage", "stagin"], "staging"),
        (["--from-stage", "staging"], "handlerkit deploy my_model --stage staging"),
        (["--from-stage", "staging", "--stage", "staging"], "are both staging"),
        (["--from-stage", "staging", "--revision", "main"], "Leave out"),
    ]:
        result = project.deploy(*flags)
        assert result.code and message in result.err

    write_files(project.folder, {"examples/2-bad.json": '{"inputs": "BAD"}'})
    project.push(2, STAGED, call=REFUSES_BAD)
    assert project.deploy("--stage", "staging").code == 1 and cloud[STAGING].state == "paused"
    assert "is paused" in project.deploy("--from-stage", "staging").err
    cloud[STAGING].state = "updating"
    assert "is updating" in project.deploy("--from-stage", "staging").err
    assert list(cloud.endpoints) == [STAGING]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"examples/2.jsonl": '{"inputs": "A"}\n{"inputs": "BAD"}'}, "failed examples/2.jsonl:2: a bad input"),
        ({"examples/1-ask.expected": '{"reply": {"version": 1}}'}, "version is 2, expected 1"),
    ],
    ids=["a later example", "an expected reply"],
)
def test_a_miss_undoes_the_deploy(project, files, message):
    project.ship(1)
    write_files(project.folder, files)
    project.push(2, call=REFUSES_BAD)
    result = project.deploy()
    assert result.code == 1 and message in result.err and project.ask() == (1, None)


def test_a_broken_expectation_is_found_before_billing(project, cloud):
    project.push(1)
    project.repo.commit({"examples/1-ask.expected": b'{"replies": 1}'})
    result = project.deploy()
    assert result.code == 1 and "1-ask.expected:1" in result.err and not cloud.endpoints


def test_a_release_that_went_live_on_one_example_is_still_a_way_back(project, cloud):
    project.ship(1, call=REFUSES_BAD)
    old = project.repo.commit({"examples/2-bad.json": b'{"inputs": "BAD"}'}).sha
    record = json.dumps({"format": 1, "previous": None, "revision": old, "variables": []})
    cloud.hub.api().update_inference_endpoint("my-model", namespace="acme", revision=old, env={VARIABLE: record})
    project.endpoint.settle()
    project.ship(2)
    assert project.rollback().code == 0 and project.model["revision"] == old


def test_the_plan_has_prices_and_refuses_what_cannot_be_rented(project, cloud):
    project.push(1, STAGED)
    plan = project.deploy("--dry-run").out
    assert "$0.066 a replica" in plan and "at 0 replicas, up to $144.54 at 3 replicas" in plan
    cloud.computes["intel-spr-x2"]["quota"]["usedAccelerators"] = 60
    for manifest, message in [(STAGED, "no quota"), ('[hardware]\ninstance_type = "intel-sp"', "no instance intel-sp")]:
        project.write(1, manifest)
        result = project.tool("deploy", "my_model", stdin="y\n")
        assert result.code == 1 and message in result.err and "Go ahead" not in result.err and not cloud.endpoints


def test_a_failed_deploy_shows_the_log_and_the_known_fix(project):
    project.ship(1)
    project.push(2, start="raise RuntimeError('CUDA out of memory')")
    before_the_undoing = project.deploy().err.partition("Returning to")[0]
    assert "  | Starting acme/model" in before_the_undoing and "\nfix: " in before_the_undoing

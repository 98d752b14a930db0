"""`handlerkit rollback`, and the record on the endpoint that makes it possible."""

import dataclasses

import pytest

from handlerkit.deploy.record import VARIABLE
from handlerkit.deploy.trial import GREETING, NotWorking, Trial
from support import cli, write_files

pytestmark = pytest.mark.slow

FROZEN_RECORD = (
    '{"format":1,"previous":{"accelerator":"cpu","env":{"GREETING":"frozen"},"instance_size":"x2",'
    '"instance_type":"intel-spr","max_replica":1,"min_replica":0,"repository":"acme/model","revision":"FIRST",'
    '"scale_to_zero_timeout":15,"task":"custom"},"revision":"SECOND","variables":[]}'
)


def test_from_another_machine_without_the_secrets(project, cloud, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("API_KEY", "key")
    project.ship(1, '[deploy]\nvariables = { GREETING = "one" }\nsecrets = ["API_KEY"]')
    project.ship(2, '[deploy]\nvariables = { GREETING = "two", NEW = "2" }\nsecrets = ["API_KEY"]')
    project.model["env"]["BY_HAND"] = "later"
    monkeypatch.delenv("API_KEY")
    elsewhere = write_files(tmp_path_factory.mktemp("ci"), {"handlers/my_model/endpoint.toml": 'repo = "acme/model"'})
    result = cli("rollback", "my_model", cwd=elsewhere, env=cloud.environ() | {"HOME": str(elsewhere)})
    assert result.returncode == 0 and "warning" not in result.stderr, result.stderr
    assert project.ask() == (1, "one")
    assert [project.ask(name)[1] for name in ("NEW", "BY_HAND", "API_KEY")] == [None, "later", "key"]


def test_a_second_rollback_undoes_the_first(project):
    project.ship(1)
    project.ship(2)
    project.deploy()  # Changes nothing, so it must not become the way back.
    assert [(project.rollback().code, project.ask()[0]) for _ in range(2)] == [(0, 1), (0, 2)]


@pytest.mark.parametrize(
    ("files", "manifest", "warning"),
    [
        ({"model.safetensors": b"\0new"}, "", "go back with the code: model.safetensors."),
        ({"tokenizer.json": "{}"}, "", "go back with the code: tokenizer.json."),
        ({}, '[model]\nbase = "acme/bigger"', "[model] in endpoint.toml"),
        ({}, '[deploy]\nvariables = { BASE_MODEL = "acme/bigger" }', "BASE_MODEL goes back"),
        ({"README.md": "A new card"}, "", None),
    ],
)
def test_it_warns_when_the_weights_differ(project, cloud, files, manifest, warning):
    cloud.hub.seed("acme/model", {"model.safetensors": b"\0old"})
    project.ship(1)
    project.repo.commit(files)
    project.ship(2, manifest)
    result = project.rollback("--dry-run")
    assert result.code == 0 and ("weights differ" in result.err) == bool(warning) and (warning or "") in result.err
    assert project.ask() == (2, None)


def test_with_nothing_to_return_to(project):
    project.push(1)
    assert "There is no endpoint acme/my-model" in project.rollback().err
    project.deploy()
    result = project.rollback()
    assert result.code == 1 and "no previous revision" in result.err and "--revision" in result.err


def test_it_asks_before_it_resumes_billing(project):
    project.ship(1)
    project.ship(2)
    project.endpoint.pause()
    assert "add --yes" in project.rollback().err and project.endpoint.state == "paused"
    assert project.rollback("--yes").code == 0 and project.ask() == (1, None)


def test_it_sends_the_old_revisions_example(project):
    project.ship(1, call="assert data['inputs'] == 'GREETING'")
    write_files(project.folder, {"examples/0-new.json": '\ufeff{"inputs": "NEW"}\r\n'})
    project.ship(2)
    assert project.rollback().code == 0


def test_after_a_revision_chosen_in_the_dashboard(project, cloud):
    project.ship(1)
    project.ship(2)
    cloud.hub.api().update_inference_endpoint("my-model", namespace="acme", revision=project.push(3))
    project.endpoint.settle()
    assert project.rollback().code == 0 and project.ask() == (2, None)


def test_a_revision_that_never_started_is_not_the_way_back(project, cloud):
    project.ship(1)
    broken = project.push(2, start="raise ValueError")
    cloud.hub.api().update_inference_endpoint("my-model", namespace="acme", revision=broken)
    assert project.endpoint.settle() == "updateFailed"
    project.push(3, start="raise ValueError")
    assert "is back on" in project.deploy().err and project.ask() == (1, None)
    assert broken not in project.model["env"][VARIABLE]


def test_the_records_format(project):
    first, second = project.push(1), project.ship(2)
    project.model["env"][VARIABLE] = FROZEN_RECORD.replace("FIRST", first).replace("SECOND", second)
    assert project.rollback().code == 0 and project.ask() == (1, "frozen")
    for text, message in [('{"format": 3}', "Upgrade handlerkit"), ('{"format": 1', "is damaged")]:
        project.model["env"][VARIABLE] = text
        assert message in project.rollback().err and message in project.deploy().err


def test_a_reply_cut_by_the_time_limit_fails_a_deploy_but_not_the_way_back(project, tmp_path):
    cut = f"if os.path.exists({str(tmp_path / 'slow')!r}): return {{'finish_reason': 'time_limit'}}"
    first = project.ship(1, call=cut)
    (tmp_path / "slow").touch()
    project.push(2, call=cut)
    result = project.deploy()
    assert result.code == 1 and "is back on" in result.err and project.model["revision"] == first

    project.ship(3)
    result = project.rollback()
    assert result.code == 0 and "time limit cut" in result.err and project.model["revision"] == first


def test_an_error_late_in_a_batch_fails_a_deploy_and_never_a_rollback(monkeypatch):
    monkeypatch.setattr(Trial, "_send", lambda *_, **__: [{"text": "a"}, {"error": "No such label."}])
    trial = Trial("the endpoint", None, [], None, [])
    with pytest.raises(NotWorking, match="No such label"):
        trial.ask("", GREETING, 1)
    assert "No such label" in dataclasses.replace(trial, was_live=True).ask("", GREETING, 1)

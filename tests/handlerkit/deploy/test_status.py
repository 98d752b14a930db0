import json

import pytest

from support import write_files

pytestmark = pytest.mark.slow

STAGED = "[hardware]\nmin_replicas = 2\nmax_replicas = 3\n[stages.staging]\nhardware.min_replicas = 0\n"


def status(project, *flags):
    result = project.tool("status", "--json", *flags)
    assert result.code == 0, result.err
    return json.loads(result.out)


def sync(project):
    found = status(project)[0]
    return found["unpushed"], found["runs_main"], found["in_sync"]


def test_it_shows_every_stage_and_follows_the_folder_the_repo_and_the_endpoint(project):
    first = project.ship(1, STAGED)

    production, staging = status(project)
    assert production == {
        "handler": "my_model",
        "stage": None,
        "endpoint": "acme/my-model",
        "state": "running",
        "error": None,
        "url": project.endpoint.url,
        "access": "private",
        "server": "platform",
        "accelerator": "cpu",
        "instance_type": "intel-spr",
        "instance_size": "x2",
        "replicas": 2,
        "min_replicas": 2,
        "max_replicas": 3,
        "price_per_hour": 0.066,
        "cost_per_hour": 0.132,
        "repo": "acme/model",
        "repo_commit": first,
        "endpoint_repo": "acme/model",
        "endpoint_commit": first,
        "unpushed": [],
        "runs_main": True,
        "in_sync": True,
        "warnings": [],
    }
    assert (staging["endpoint"], staging["state"]) == ("acme/my-model-staging", "notDeployed")
    assert status(project, "--stage", "staging") == [staging]
    shown = project.tool("status").out
    assert all(part in shown for part in (project.endpoint.url, "2 (2 to 3)", first[:12], "Together: $0.132"))

    project.write(2, STAGED)
    assert sync(project) == (["handler.py"], True, False)
    project.push(2, STAGED)
    assert sync(project) == ([], False, False)
    assert project.push(1, STAGED) != first
    assert sync(project) == ([], True, True)

    project.endpoint.sleep()
    assert [status(project)[0][key] for key in ("state", "replicas", "cost_per_hour")] == ["scaledToZero", 0, 0]
    assert project.endpoint.state == "scaledToZero"


def test_what_cannot_be_read_does_not_hide_the_rest(project):
    project.ship(1)
    project.cloud.fail("/compute/", 500)
    (project.folder / "handler.py").unlink()
    write_files(project.folder.parent / "broken", {"handler.py": "", "endpoint.toml": "repo = "})

    result = project.tool("status", "--json")

    [found] = json.loads(result.out)
    assert result.code == 1 and "error: broken:" in result.err
    assert (found["state"], found["cost_per_hour"], found["unpushed"]) == ("running", None, None)
    assert len(found["warnings"]) == 2 and not found["in_sync"]


def test_a_failures_message_is_redacted_in_json_too(project, monkeypatch):
    monkeypatch.setenv("DB_WORD", "swordfish-77")
    project.ship(1, 'deploy.secrets = ["DB_WORD"]')
    project.endpoint.state, project.endpoint.error = "failed", "cannot log in with swordfish-77"
    monkeypatch.setattr("handlerkit.redact._known", set())

    assert status(project)[0]["error"] == "cannot log in with ***"


def test_usage_errors(project):
    project.write(1)
    write_files(project.folder.parent / "other", {"handler.py": ""})

    assert project.tool("status", "--stage", "nowhere").code == 2
    assert project.tool("status", "--endpoint", "one").code == 2

import pytest

from support.hub import READ_TOKEN

pytestmark = pytest.mark.slow

GATE = "assert not os.path.exists({!r}), 'CUDA out of memory'"


def test_pause_and_resume_a_stage_alone(project):
    project.ship(1, "[stages.staging]")
    project.deploy("--stage", "staging")
    staging = project.cloud["acme/my-model-staging"]
    named = ("my_model", "--stage", "staging")

    assert [project.tool("pause", *named).code for _ in range(2)] == [0, 0]
    assert (staging.state, project.endpoint.state) == ("paused", "running")

    for answer in ("", "n\n"):
        declined = project.tool("resume", *named, stdin=answer)
        assert (declined.code, staging.state) == (1, "paused") and "$0.066 an hour" in declined.err

    resumed = project.tool("resume", *named, stdin="y\n")
    assert (resumed.code, resumed.out, staging.state) == (0, f"{staging.url}\n", "running")
    assert project.tool("resume", *named).code == 0
    assert len(project.cloud.seen("POST .*/resume")) == 1


def test_one_that_does_not_resume_shows_why_and_is_paused_again(project, tmp_path):
    project.ship(1, start=GATE.format(str(tmp_path / "full")))
    project.tool("pause", "my_model")
    (tmp_path / "full").touch()

    result = project.tool("resume", "my_model", "--yes")

    assert (result.code, project.endpoint.state) == (1, "paused")
    assert "  | " in result.err and "fix: Choose a larger one" in result.err


def test_delete_asks_survives_a_lost_answer_and_leaves_the_repo(project):
    commit = project.ship(1)
    project.cloud.hub.requests.clear()

    for answer in ("", "no\n"):
        assert project.tool("delete", "my_model", stdin=answer).code == 1
    assert project.ask()[0] == 1

    project.cloud.fail("DELETE", drop=True, after=True)
    assert project.tool("delete", "my_model", stdin="yes\n").code == 0
    assert not project.cloud.endpoints and project.repo.head.sha == commit
    assert not project.cloud.hub.seen("^(POST|PUT|DELETE)")


def test_delete_spares_another_projects_endpoint_and_needs_permission(project, monkeypatch):
    project.ship(1)
    (project.folder / "endpoint.toml").write_text('repo = "acme/other"')

    refused = project.tool("delete", "my_model", "--yes")
    assert refused.code == 1 and "--endpoint my-model" in refused.err

    with monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", READ_TOKEN)
        assert project.tool("delete", "my_model", "--yes", "--endpoint", "my-model").code == 1
    assert project.cloud.endpoints

    assert project.tool("delete", "my_model", "--yes", "--endpoint", "my-model").code == 0
    assert not project.cloud.endpoints


@pytest.mark.parametrize("command", ["logs", "pause", "resume", "delete"])
def test_there_is_no_such_endpoint(project, command):
    project.write(1)

    result = project.tool(command, "my_model")

    assert result.code == 1 and "There is no endpoint acme/my-model" in result.err

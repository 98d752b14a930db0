"""The guide's own commands, and the workflow's own deploy steps, in a shell against the loopback services."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from handlerkit.workspace.packaged import TEMPLATES
from support import ROOT
from support.endpoints import Endpoints
from support.hub import Hub
from support.installs import outside_environ

GUIDE = (ROOT / "docs/production.md").read_text()
BLOCKS = re.findall(r"^```sh\n(.*?)^```", GUIDE, re.DOTALL | re.MULTILINE)
JOBS = yaml.safe_load((TEMPLATES / "workspace/handlers.yml.in").read_text())["jobs"]


class Team:
    def __init__(self, folder, cloud):
        self.folder, self.cloud = folder, cloud
        self.environ = outside_environ() | cloud.environ()
        self.environ["PATH"] = f"{Path(sys.executable).parent}:{self.environ['PATH']}"

    def run(self, script, code=0):
        """Answers yes to one question, and returns both streams."""
        command = ["bash", "-eo", "pipefail", "-c", script]
        options = {"cwd": self.folder, "env": self.environ, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(command, input="y\n", text=True, check=False, **options)
        assert done.returncode == code, f"{script}\n{done.stdout}"
        return done.stdout

    def run_job(self, name, code=0):
        return self.run(f"HANDLERS=triage\n{JOBS[name]['steps'][-1]['run']}", code)

    def revision(self, name):
        return self.cloud[f"tester/{name}"].settings["model"]["revision"]

    @property
    def repo(self):
        return self.cloud.hub.repos["tester/triage"]


@pytest.fixture
def team(tmp_path):
    with Hub() as hub, Endpoints(hub) as cloud:
        yield Team(tmp_path, cloud)


@pytest.mark.slow
def test_a_change_is_staged_compared_promoted_watched_rolled_back_and_paused(team):
    write, release, stage, compare, promote, watch, roll_back, guard, stop = BLOCKS
    team.run(write)
    assert "$48.18 at 1 replica, up to $96.36 at 2 replicas" in team.run(release)
    first = team.repo.head.sha

    team.run(stage)
    second = team.repo.head.sha
    assert (team.revision("triage"), team.revision("triage-staging")) == (first, second) and first != second

    assert "3 of 4" in team.run(compare)

    team.run(promote)
    assert team.revision("triage") == second

    printed = team.run(watch)
    assert len(re.findall(r"in sync +yes", printed)) == 2 and '"billing"' in printed

    printed = team.run(roll_back)
    assert team.revision("triage") == first and '"support"' in printed and "does not run main" in printed

    printed = team.run(guard)
    assert 'reply.team is "billing", expected "support"' in printed and "Refused, as it should be" in printed
    assert team.revision("triage-staging") == second

    assert "Together: $0.00 an hour now" in team.run(stop)
    assert {name: each.state for name, each in team.cloud.endpoints.items()} == {"tester/triage": "paused"}


@pytest.mark.slow
def test_the_workflow_stages_a_pull_request_and_promotes_only_main(team):
    team.run(f"{BLOCKS[0]}\nhandlerkit push --create")
    main = team.repo.head.sha
    team.run_job("stage")
    assert not team.cloud.endpoints

    team.run("echo '# Unmerged.' >> handlers/triage/handler.py")
    team.run_job("stage")
    assert team.revision("triage-staging") == team.repo.at("refs/pr/1").sha != main == team.repo.head.sha

    team.run_job("promote")
    assert team.revision("triage") == main


@pytest.mark.parametrize("name", ["stage", "promote"])
def test_deploying_is_off_until_enabled_and_the_same_in_this_repository(name):
    own = yaml.safe_load((ROOT / ".github/workflows/handlers.yml").read_text())["jobs"][name]

    assert JOBS[name]["if"].startswith("vars.HANDLERKIT_DEPLOY != '' && ")
    assert json.dumps(JOBS[name]).replace(".handlerkit/*.whl", ".") == json.dumps(own)


def test_no_expression_is_pasted_into_a_shell_and_no_pull_request_gets_the_write_token():
    scripts = [step.get("run", "") for job in JOBS.values() for step in job["steps"]]

    assert not [script for script in scripts if "${{" in script]
    assert "secrets.HF_TOKEN" not in json.dumps([JOBS["test"], JOBS["stage"]])

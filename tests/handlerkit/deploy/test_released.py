"""An endpoint and a manifest that the released tool made, taken up by this one."""

import json

import pytest

from handlerkit.deploy.record import VARIABLE
from support import cli
from support.released import write_released

pytestmark = pytest.mark.slow


def test_its_endpoint_is_shown_rolled_back_and_updated(project, cloud, tmp_path_factory):
    source = tmp_path_factory.mktemp("released")
    write_released(source, "common", "handlers", "scripts")
    environ = cloud.environ() | {"PYTHONPATH": str(source / "scripts")}
    for version, greeting in [(1, "old"), (2, "new")]:
        project.write(version, f'[hardware]\nmax_replicas = {version}\n[deploy]\nvariables.GREETING = "{greeting}"')
        for command in (["push", "--create", "--no-check"], ["deploy", "my_model", "--yes"]):
            result = cli(*command, cwd=project.folder.parents[1], env=environ)
            assert result.returncode == 0, result.stderr
    assert json.loads(project.model["env"][VARIABLE])["format"] == 1

    [status] = json.loads(project.tool("status", "--json").out)
    assert (status["server"], status["in_sync"], status["max_replicas"]) == ("platform", True, 2)
    assert 'set access = "authenticated"' in project.deploy().err  # The released tool made it so.
    with (project.folder / "endpoint.toml").open("a") as manifest:
        manifest.write('access = "authenticated"\n')
    assert "Nothing to change" in project.deploy().out

    assert project.rollback("--yes").code == 0 and project.ask() == (1, "old")
    assert project.endpoint.settings["compute"]["scaling"]["maxReplica"] == 1
    assert project.deploy().code == 0 and project.ask() == (2, "new")

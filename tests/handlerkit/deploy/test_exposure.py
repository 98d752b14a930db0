"""An endpoint that would admit or tell more than its manifest says gets no release, and can always be undone."""

import json

import pytest

from support import write_files

pytestmark = pytest.mark.slow

KEYED = '[deploy]\naccess = "public"\nsecrets = ["API_KEY"]\n'
PUBLIC = '[deploy]\naccess = "public"\n'
SETTINGS = "class Settings:\n    {}\n"


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("API_KEY", "sesame-4711")


@pytest.mark.parametrize(
    ("manifest", "flags"),
    [
        (KEYED, []),
        (KEYED.replace("public", "authenticated"), []),
        (PUBLIC + 'variables.API_KEY = "sesame-4711"', []),
        ('deploy.secrets = ["API_KEY"]\nstages.demo.deploy.access = "public"', ["--stage", "demo"]),
    ],
    ids=["public", "authenticated", "variable", "stage"],
)
def test_a_key_that_nothing_checks_is_refused(project, cloud, manifest, flags):
    project.push(1, manifest)
    result = project.deploy(*flags)
    assert result.code == 1 and "does not check API_KEY" in result.err and not cloud.endpoints


def test_the_commit_must_read_the_key_and_not_only_the_folder(project):
    project.push(1, KEYED)
    project.write(1, KEYED, start="self.upstream = os.environ['API_KEY']")
    assert project.deploy("--dry-run").code == 1
    project.push(1, KEYED, start="self.upstream = os.environ['API_KEY']")
    assert project.deploy("--dry-run").code == 0


def test_a_key_among_the_variables_is_not_printed(project, monkeypatch):
    monkeypatch.delenv("API_KEY")
    project.push(1, '[deploy]\nvariables.API_KEY = "in-the-manifest"')
    result = project.deploy("--dry-run")
    assert result.code == 0 and "in-the-manifest" not in result.out + result.err


def set_a_key(project):
    project.model["secrets"]["API_KEY"] = "from-the-dashboard"
    return "does not check API_KEY"


def set_a_plain_key(project):
    project.model["env"]["API_KEY"] = "from-the-dashboard"
    return "does not check API_KEY"


def open_it(project):
    project.endpoint.settings["type"] = "public"
    return "is public, so it admits anyone"


@pytest.mark.parametrize("in_the_dashboard", [set_a_key, set_a_plain_key, open_it])
def test_an_exposed_endpoint_is_not_started_but_can_be_undone(project, cloud, in_the_dashboard):
    manifest = '[deploy]\naccess = "authenticated"\n[stages.staging]'
    first = project.ship(1, manifest)
    second = project.ship(2, manifest)
    project.push(3, manifest)
    assert project.deploy("--stage", "staging").code == 0
    problem = in_the_dashboard(project)

    for flags in ([], ["--dry-run"], ["--from-stage", "staging"]):
        result = project.deploy(*flags)
        assert result.code == 1 and problem in result.err and project.model["revision"] == second
    assert problem in json.loads(project.tool("status", "--json").out)[0]["warnings"][0]

    result = project.rollback("--yes")
    assert result.code == 0 and problem in result.err and project.model["revision"] == first
    assert project.tool("pause", "my_model").code == 0
    result = project.tool("resume", "my_model", "--yes")
    assert result.code == 1 and problem in result.err and project.endpoint.state == "paused"
    assert project.tool("delete", "my_model", "--yes").code == 0


def test_an_endpoint_that_is_opened_while_the_question_stands_gets_nothing(project, cloud, monkeypatch):
    project.ship(1)
    project.push(2)
    monkeypatch.setattr("handlerkit.deploy.change.require_consent", lambda _: open_it(project))
    result = project.tool("deploy", "my_model")
    assert result.code == 1 and "has changed since" in result.err and not cloud.seen("^PUT")


def test_a_commit_that_takes_its_endpoint_for_private_stays_off_an_open_one(project):
    """It would share its prefix cache among strangers."""
    imports = "from common import text_chat"
    project.push(1, call=imports)
    project.write(1, PUBLIC, call=imports)
    result = project.deploy("--dry-run")
    assert result.code == 1 and "prefix cache" in result.err
    project.push(1, PUBLIC, call=imports)
    assert project.deploy("--dry-run").code == 0


@pytest.mark.parametrize(
    ("setting", "secret", "code"),
    [
        ("database: str = field('', 'Its URL.')", "DATABASE", 1),
        ("database: str = field('', 'Its URL.', secret=True)", "DATABASE", 0),
        ("pass", "DATABASE", 0),
        ("pass", "HANDLER_CACHE", 1),
    ],
)
def test_a_commit_that_would_log_a_secret_is_refused(project, monkeypatch, setting, secret, code):
    monkeypatch.setenv(secret, "postgres://somewhere")
    imports, manifest = "import interface, common.endpoint", f'deploy.secrets = ["{secret}"]'
    write_files(project.folder, {"interface.py": SETTINGS.format(setting)})
    project.push(1, call=imports)
    project.write(1, manifest, call=imports)
    result = project.deploy("--dry-run")
    assert (result.code, f"would log {secret}" in result.err) == (code, bool(code))
    project.push(1, manifest, call=imports)
    assert project.deploy("--dry-run").code == 0

import pytest

from handlerkit.deploy import logs
from handlerkit.deploy.logs import diagnose, known_symptoms
from handlerkit.hub.endpoints import connect
from support import ROOT

KEY = ["-----BEGIN " + "PRIVATE KEY-----", "A" * 64, "B" * 64, "-----END PRIVATE KEY-----"]


def follow(project, monkeypatch, steps):
    """Each pause between two looks takes one step, and then comes Ctrl-C."""

    class Clock:
        def sleep(self, _):
            if not steps:
                raise KeyboardInterrupt
            steps.pop(0)()

    monkeypatch.setattr(logs, "time", Clock())
    return project.tool("logs", "my_model", "--follow")


def test_the_end_is_printed_with_secrets_hidden(project, monkeypatch):
    monkeypatch.setenv("DB_WORD", "swordfish-77")
    project.ship(1, 'deploy.secrets = ["DB_WORD"]')
    monkeypatch.setattr("handlerkit.redact._known", set())
    project.endpoint.log[:] = ["old", *KEY, "as swordfish-77", "hf_" + "a" * 34, "API_KEY=abc123", "\x1b[2Jආයුබෝවන්"]

    result = project.tool("logs", "my_model", "--tail", "6")

    assert result.out.splitlines()[-4:] == ["as ***", "hf_***", "API_KEY=***", "\\x1b[2Jආයුබෝවන්"]
    assert "BBBB" not in result.out
    assert project.tool("logs", "my_model", "--tail", "1").out.count("\n") == 1
    assert project.tool("logs", "my_model", "--tail", "0").code == 2


def test_follow_prints_each_line_once_through_an_outage_and_a_restart(project, monkeypatch):
    project.ship(1)
    log = project.endpoint.log
    log[:] = ["a", "tick"]
    steps = [
        lambda: log.extend(["tick", "b"]),
        lambda: None,
        lambda: project.cloud.fail("/logs", 503, times=5),
        lambda: log.extend(["c", "d", "e"]),
        lambda: log.extend("123456"),
        lambda: log.insert(-2, "late"),
        log.clear,
        lambda: log.append("restarted"),
    ]
    monkeypatch.setattr(logs, "WINDOW", 5)

    result = follow(project, monkeypatch, steps)

    assert result.code == 0
    assert result.out.split() == ["a", "tick", "tick", "b", "c", "d", "e", *"23456", "late", "restarted"]
    assert result.err.count("some may be missing") == 1


def test_follow_hides_a_secret_whose_lines_come_one_by_one(project, monkeypatch):
    monkeypatch.setenv("PHRASE", "correct horse\nbattery staple")
    project.ship(1, 'deploy.secrets = ["PHRASE"]')
    monkeypatch.setattr("handlerkit.redact._known", set())
    coming = [*KEY, "correct horse", "battery staple", "ready"]

    def write_a_line():
        project.endpoint.log.append(f"- 2026-01-02T03:04:05.678+00:00 {coming.pop(0)}")

    printed = follow(project, monkeypatch, [write_a_line] * len(coming)).out

    assert not [part for part in ("AAAA", "BBBB", "horse", "staple") if part in printed]
    assert printed.endswith("+00:00 ready\n")


def test_a_failed_deploy_prints_the_log_and_its_fix(project):
    project.push(1, start="import no_such_package")

    result = project.deploy()

    assert result.code == 1
    assert "  | " in result.err and "fix: `handlerkit check` names the import" in result.err


def test_a_log_that_cannot_be_read_does_not_stop_the_undoing(cloud, capsys):
    logs.explain_failure(connect(), "acme", "gone", ())

    assert "Cannot read the log of acme/gone" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("log", "fix"),
    [
        ("ImportError: cannot import name 'is_tf_available' from 'transformers.file_utils'", "[runtime]"),
        ("TypeError: Starlette.__init__() got an unexpected keyword argument 'on_startup'", "Remove that line"),
        ("Fault: The variable TOP_P is '0,9', but must be a number.", "Write decimals with a point"),
        ("No module named 'optional'\nThe base model (a/b) is gated.\nExit 1", "HF_READ_TOKEN"),
        ("The adapter does not fit the base", "or add `model.renames`"),
    ],
)
def test_the_last_known_symptom_gives_its_fix(log, fix):
    assert fix in diagnose(log).fix


def test_an_ordinary_log_has_no_symptom():
    assert diagnose("INFO: Application startup complete.\nPOST / 200") is None


def test_the_page_quotes_messages_that_exist():
    others_errors = ("is_tf_available", "NotFoundError", "No module named", "on_startup", "`custom` task", "emory")
    others_errors += ("To serve at least one request",)
    assembled = ("adapter_config.json", "exit code -9")
    folders = ("common", "handlers", "scripts/handlerkit/container")
    source = "".join(path.read_text() for folder in folders for path in (ROOT / folder).rglob("*.py"))

    phrases = [phrase for symptom in known_symptoms() for phrase in symptom.phrases]
    ours = [phrase for phrase in phrases if not any(mark in phrase for mark in others_errors + assembled)]
    assert len(ours) > 20
    missing = [part for phrase in ours for part in phrase.split("…") if part.strip() not in source]
    assert not missing, " | ".join(missing)

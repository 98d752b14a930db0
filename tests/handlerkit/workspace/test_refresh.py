import json
import zipfile

import pytest

from handlerkit import __version__
from handlerkit.cli import main
from handlerkit.workspace.baseline import Baseline, as_text
from handlerkit.workspace.packaged import WHEEL_NAME
from handlerkit.workspace.refresh import changelog_since
from support import write_files

FROZEN_FORMAT_1 = r'{"format": 1, "version": "0.0.1", "files": {"a.py": ["1\n", "2\n", "3\n", "4\n", "5\n"]}}'
OLD = "1\n2\n3\n4\n5\n"
YOURS = OLD.replace("1", "mine")
NEW = OLD.replace("5", "theirs")
BOTH = YOURS.replace("5", "theirs")


@pytest.fixture
def refresh(tmp_path, monkeypatch):
    """Refreshes a workspace from version 0.0.1, whose common/ was a.py alone, with a tool that has `files`."""
    files = {".handlerkit/common.json": FROZEN_FORMAT_1, ".handlerkit/handlerkit-0.0.1-py3-none-any.whl": "old"}
    write_files(tmp_path, files | {"common/a.py": OLD, "handlers/.gitkeep": ""})
    monkeypatch.chdir(tmp_path)

    def run(files, *options, version="0.1.0"):
        monkeypatch.setattr(Baseline, "packaged", lambda: Baseline(version, files))
        return main(["refresh", *options])

    return run


def common(root):
    return {path.name: path.read_bytes().decode() for path in (root / "common").iterdir()}


@pytest.mark.parametrize(
    ("yours", "new", "expected"),
    [
        (OLD, NEW, NEW),
        (YOURS, OLD, YOURS),
        (YOURS, NEW, BOTH),
        (NEW, NEW, NEW),
        (OLD, None, None),
        (YOURS, None, YOURS),
        (None, NEW, None),
        (OLD.replace("\n", "\r\n"), NEW, NEW.replace("\n", "\r\n")),
        (YOURS.replace("\n", "\r\n"), NEW, BOTH.replace("\n", "\r\n")),
        ("\ufeff" + OLD, NEW, NEW),
    ],
)
def test_updates_arrive_and_edits_stay(refresh, tmp_path, yours, new, expected):
    (tmp_path / "common/a.py").unlink()
    write_files(tmp_path / "common", {"own.py": "own"} | ({"a.py": yours.encode()} if yours else {}))
    tool = {"added.py": "added"} | ({"a.py": new} if new else {})

    for _ in range(2):
        assert refresh(tool) == 0
        assert common(tmp_path) == {"own.py": "own", "added.py": "added"} | ({"a.py": expected} if expected else {})


def test_an_edit_outlives_several_versions(refresh, tmp_path):
    (tmp_path / "common/a.py").write_text(YOURS)

    refresh({"a.py": NEW})
    refresh({"a.py": NEW.replace("theirs", "later")}, version="0.2.0")

    assert common(tmp_path) == {"a.py": BOTH.replace("theirs", "later")}


def test_a_conflict_keeps_both_sides_and_is_reported_until_it_is_settled(refresh, tmp_path, capsys):
    (path := tmp_path / "common/a.py").write_text(OLD.replace("5", "mine"))

    for _ in range(2):
        assert refresh({"a.py": NEW}) == 1
        assert "common/a.py" in capsys.readouterr().err
        assert path.read_text() == "1\n2\n3\n4\n<<<<<<< yours\nmine\n=======\ntheirs\n>>>>>>> handlerkit\n"

    path.write_text(settled := OLD.replace("5", "ours"))
    assert (refresh({"a.py": NEW}), path.read_text()) == (0, settled)


def test_a_new_module_does_not_replace_yours_of_the_same_name(refresh, tmp_path):
    (tmp_path / "common/b.py").write_text("mine\n")

    assert refresh({"a.py": OLD, "b.py": "theirs\n"}) == 1
    assert "mine" in common(tmp_path)["b.py"]


def test_the_carried_wheel_is_replaced(refresh, tmp_path):
    refresh({"a.py": OLD})

    assert [path.name for path in tmp_path.glob(".handlerkit/*.whl")] == [WHEEL_NAME]
    with zipfile.ZipFile(tmp_path / ".handlerkit" / WHEEL_NAME) as wheel:
        assert "handlerkit/CHANGELOG.md" in wheel.namelist()


def test_the_changelog_is_printed_once(refresh, capsys):
    for is_news in (True, False):
        refresh({"a.py": OLD}, version=__version__)
        assert (f"## {__version__}\n" in capsys.readouterr().out) == is_news


def test_only_later_releases_are_news(tmp_path, monkeypatch):
    write_files(tmp_path, {"log.md": "# Changelog\n## 0.10.0\n### A\nnew\n## 0.9.0\nold\n"})
    monkeypatch.setattr("handlerkit.workspace.refresh.CHANGELOG", tmp_path / "log.md")
    assert changelog_since("0.9.0") == "## 0.10.0\n### A\nnew\n"


def test_the_handlers_that_need_a_lock_are_named(refresh, tmp_path, capsys):
    manifests = {"stale/endpoint.toml": '[runtime]\npackages = ["six"]', "stale/runtime.lock": "# format: 1\n"}
    write_files(tmp_path / "handlers", manifests | {"plain/handler.py": ""})

    assert refresh({"a.py": OLD}) == 0
    log = capsys.readouterr().err
    assert "handlerkit lock stale" in log and "plain" not in log


@pytest.mark.parametrize(
    ("yours", "code", "expected"), [(YOURS, 0, BOTH), (NEW, 0, NEW), (OLD[:-2] + "x\n", 1, "x\n=")]
)
def test_edits_follow_a_file_that_has_moved(refresh, tmp_path, yours, code, expected):
    (tmp_path / "common/a.py").write_text(yours)

    assert refresh({"lib/b.py": NEW, "other.py": "1\n"}) == code
    assert expected in (tmp_path / "common/lib/b.py").read_text()
    assert not (tmp_path / "common/a.py").exists()


def test_edits_to_a_dropped_file_are_kept_with_a_warning(refresh, tmp_path, capsys):
    (tmp_path / "common/a.py").write_text(YOURS)

    assert refresh({"other.py": "1\n"}) == 0
    assert "no longer uses common/a.py" in capsys.readouterr().err
    assert common(tmp_path) == {"a.py": YOURS, "other.py": "1\n"}


def test_a_dry_run_changes_nothing(refresh, tmp_path, capsys):
    assert refresh({"a.py": NEW}, "--dry-run") == 0

    assert capsys.readouterr().out.endswith("\ncommon/a.py  updated\n")
    assert common(tmp_path) == {"a.py": OLD}
    assert (tmp_path / ".handlerkit/common.json").read_text() == FROZEN_FORMAT_1


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (None, "is missing"),
        ("{", "is damaged"),
        (json.dumps({"format": 2}), "Upgrade handlerkit"),
        (FROZEN_FORMAT_1.replace("0.0.1", "9.0"), "is from handlerkit 9.0"),
        (FROZEN_FORMAT_1.replace("a.py", "../a.py"), "outside common/"),
    ],
)
def test_a_baseline_that_cannot_be_used_changes_nothing(refresh, tmp_path, capsys, record, message):
    path = tmp_path / ".handlerkit/common.json"
    path.write_text(record) if record else path.unlink()

    assert refresh({"a.py": NEW}) == 1
    assert message in capsys.readouterr().err
    assert common(tmp_path) == {"a.py": OLD}


def test_sub_packages_and_their_data_are_added_updated_and_removed(refresh, tmp_path):
    def tool(data):
        return {"a.py": OLD, "lib/deep/b.py": OLD, "lib/table.dat": as_text("lib/table.dat", data)}

    table = tmp_path / "common/lib/table.dat"
    for data in (b"\xff\0\r\n1", b"\xff\0\r\n2"):
        assert (refresh(tool(data)), table.read_bytes()) == (0, data)

    table.write_bytes(b"\0mine")
    assert (refresh(tool(b"\0theirs")), table.read_bytes()) == (0, b"\0mine")

    assert refresh({"a.py": OLD}) == 0
    assert list(table.parent.iterdir()) == [table]

"""`handlerkit push`, with the real client against the loopback Hub."""

import json
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest

from handlerkit.hub.receipt import FILENAME as RECEIPT
from handlerkit.push import state
from handlerkit.workspace import bundle
from support import ROOT, write_files
from support.hub import READ_TOKEN, STRANGER_TOKEN
from support.tool import git_commit

BUNDLE = {"handler.py", "endpoint.toml", "common/__init__.py", "common/first.py"}
A_TOKEN = "hf_" + "aB3d" * 9


def test_one_commit_adds_the_bundle_and_a_receipt(push, repo, hub, workspace):
    before, source = repo.head, git_commit(workspace)
    result = push("one")
    assert result.code == 0, result.err
    assert repo.head.parent is before and repo.head.changed == BUNDLE | {RECEIPT}
    assert repo.files["handler.py"] == (workspace / "handlers/one/handler.py").read_bytes()
    assert json.loads(repo.files[RECEIPT])["files"] == {path: repo.head.tree[path].oid for path in BUNDLE}
    assert json.loads(hub.seen("POST .*/commit/")[0].body.splitlines()[0])["value"]["parentCommit"] == before.sha
    assert repo.head.title == f"Update the one handler from {source[:12]}" and source in repo.head.description
    assert repo.head.sha in result.out


@pytest.mark.parametrize("path", ["common/first.py", "handlers/one/new.py", "handlers/one/ignored.txt"])
def test_the_message_admits_to_uncommitted_changes(push, repo, workspace, path):
    manifest = 'repo = "acme/one"\nbundle.include = ["ignored.txt"]'
    git_commit(write_files(workspace, {".gitignore": "ignored.txt", "handlers/one/endpoint.toml": manifest}))
    write_files(workspace, {path: "VALUE = 3\n"})
    push("one")
    assert repo.head.title.endswith("with uncommitted changes")


def test_nothing_changed_means_no_commit_even_from_a_new_git_commit(push, repo, hub, workspace):
    push("one")
    git_commit(write_files(workspace, {"unrelated.txt": "x"}))
    hub.requests.clear()
    result = push("one")
    assert (result.code, result.out) == (0, "one -> acme/one: up to date\n")
    assert [each.method for each in hub.requests] == ["GET"] * 3


def test_a_common_module_touches_only_the_repos_that_vendor_it(push, hub, workspace):
    assert push("--create").code == 0
    one, two = hub.repos["acme/one"], hub.repos["acme/two"]
    assert one.private and two.private
    before = two.head
    write_files(workspace, {"common/first.py": "VALUE = 11\n"})
    push()
    assert one.head.changed == {"common/first.py", RECEIPT} and two.head is before


def test_only_our_files_are_deleted(push, repo, workspace):
    extra = write_files(workspace / "handlers/one", {"lib/old.py": "x = 1\n"}) / "lib/old.py"
    push("one")
    repo.commit({"lib/theirs.py": "y = 2\n"})
    extra.unlink()
    push("one")
    assert repo.head.changed == {"lib/old.py", RECEIPT} and "lib/old.py" not in repo.files


def test_a_file_deleted_on_the_hub_is_restored(push, repo):
    push("one")
    repo.commit({"handler.py": None})
    assert push("one").code == 0
    assert repo.head.changed == {"handler.py"}


def test_a_file_edited_on_the_hub_stops_the_push_until_adopted(push, repo):
    push("one")
    edit = repo.commit({"common/first.py": "VALUE = 'hotfix'\n"})
    result = push("one")
    assert result.code == 1 and repo.head is edit
    assert "-VALUE = 'hotfix'\n+VALUE = 1" in result.out
    assert "edited on the Hub" in result.err and "--adopt common/first.py" in result.err
    assert push("one", "--adopt", "./common/").code == 0
    assert repo.files["common/first.py"] == b"VALUE = 1\n"


def test_an_edit_that_was_copied_back_is_no_conflict(push, repo, workspace):
    push("one")
    repo.commit({"common/first.py": "VALUE = 5\n"})
    write_files(workspace, {"common/first.py": "VALUE = 5\n"})
    assert push("one").code == 0 and repo.head.changed == {RECEIPT}


def test_an_edited_file_is_not_deleted_unasked(push, repo, workspace):
    extra = write_files(workspace / "handlers/one", {"old.py": "x = 1\n"}) / "old.py"
    push("one")
    repo.commit({"old.py": "x = 2\n"})
    extra.unlink()
    assert "would delete it" in push("one").err and "old.py" in repo.files
    assert push("one", "--adopt", "old.py").code == 0 and "old.py" not in repo.files


def test_a_foreign_file_stops_every_handler_and_its_diff_is_safe_to_print(push, repo, hub):
    hub.seed("acme/two", {"handler.py": f"TOKEN = '{A_TOKEN}'\x1b[2J\r\n"})
    result = push()
    assert result.code == 1 and not hub.seen("POST .*/commit/")
    assert "-TOKEN = 'hf_***'\\x1b[2J\\r\n" in result.out and "no push put it there" in result.err
    assert push("two", "--adopt", "handler.py").code == 0


@pytest.mark.parametrize("path", ["handlr.py", "notes.txt", "../handler.py", "."])
def test_adopt_takes_only_files_of_the_bundle(push, repo, path):
    result = push("one", "--adopt", path)
    assert result.code == 1 and "no such file" in result.err and RECEIPT not in repo.files


def test_dry_run_prints_the_plan_and_the_diff(push, repo, hub, workspace):
    push("one")
    before = repo.head
    write_files(workspace, {"common/first.py": "VALUE = 11"})
    result = push("--dry-run", "--create")
    assert result.code == 0 and repo.head is before and "acme/two" not in hub.repos
    assert "update  common/first.py" in result.out and "add     common/second.py" in result.out
    assert "-VALUE = 1\n+VALUE = 11\n\\ No newline at end of file" in result.out


@pytest.mark.parametrize("access", [{"private": True}, {"gated": True}, None])
def test_a_dry_run_without_a_token_says_what_it_cannot_see(push, hub, workspace, monkeypatch, access):
    if access:
        hub.seed("acme/one", {RECEIPT: "{}"}, **access)
    else:
        write_files(workspace, {"handlers/one/endpoint.toml": 'repo = "one"'})
    hub.patch(monkeypatch, token=None)
    result = push("one", "--dry-run")
    assert result.code == 0 and "add     handler.py" in result.out
    assert "There is no Hub token" in result.err and "cannot show conflicts" in result.err


def test_a_dry_run_without_a_token_checks_the_code_but_not_a_gated_model(tool, hub, workspace, monkeypatch):
    hub.seed("meta/base", {"config.json": "{}"}, gated=True)
    write_files(workspace, {"handlers/one/endpoint.toml": 'repo = "one"\n[model]\nbase = "meta/base"'})
    hub.patch(monkeypatch, token=None)
    result = tool("push", "one", "--dry-run")
    assert result.code == 0 and "only the offline checks" in result.err, result.err
    write_files(workspace, {"handlers/one/handler.py": "def broken(:\n"})
    assert tool("push", "one", "--dry-run").code == 1


@pytest.mark.parametrize("token", [None, READ_TOKEN])
def test_a_dry_run_needs_no_write_access_to_find_conflicts(push, repo, hub, monkeypatch, token):
    hub.patch(monkeypatch, token=token)
    result = push("one", "--dry-run")
    assert result.code == 0 and "are not checked" in result.err
    repo.commit({"handler.py": "theirs"})
    assert push("one", "--dry-run").code == 1


def test_a_pull_request_leaves_main_alone_and_is_opened_once(push, repo, hub, monkeypatch):
    hub.patch(monkeypatch, token=STRANGER_TOKEN)
    before = repo.head
    assert "use --pr" in push("one").err
    for _ in range(2):
        assert push("one", "--pr").out.endswith(f"one: {hub.url}/acme/one/discussions/1\n")
    assert repo.head is before and len(repo.pull_requests) == 1
    repo.merge(1)
    assert "up to date" in push("one", "--pr").out


@pytest.mark.parametrize(
    ("manifest", "flags", "target"),
    [
        ('repo = "model"', [], "tester/model"),
        ('repo = "other/model"', ["--namespace", "acme"], "acme/model"),
        ("", ["--namespace", "acme"], "acme/one"),
        ('repo = "other/model"', ["--repo", "mine"], "tester/mine"),
        ('\ufeff\r\nrepo = "acme/model"\r\n', [], "acme/model"),
    ],
)
def test_the_target(push, hub, workspace, manifest, flags, target):
    write_files(workspace, {"handlers/one/endpoint.toml": manifest})
    assert push("one", "--create", *flags).code == 0
    assert list(hub.repos) == [target]


@pytest.mark.parametrize("flags", [["--repo", "acme/x"], ["one", "--repo", "a/b/c"], ["one", "--repo", ""]])
def test_usage_errors(push, hub, flags):
    assert push(*flags).code == 2 and not hub.requests


def test_two_handlers_cannot_share_a_repo(push, repo, workspace):
    write_files(workspace, {"handlers/two/endpoint.toml": 'repo = "ACME/One"'})
    assert "both go to" in push().err and RECEIPT not in repo.files
    push("one")
    result = push("two")
    assert result.code == 1 and "holds the handler 'one'" in result.err
    assert push("two", "--adopt", RECEIPT).code == 0
    assert "common/second.py" in repo.files and "common/first.py" not in repo.files


def test_a_failed_check_blocks_every_handler_unless_skipped(tool, repo, hub, workspace):
    write_files(workspace, {"handlers/two/handler.py": "def broken(:\n"})
    result = tool("push", "--create")
    assert result.code == 1 and "checks failed for two" in result.err and not hub.seen("^POST")
    assert tool("push", "one").code == 0
    assert tool("push", "--create", "--no-check").code == 0


@pytest.mark.parametrize("flags", [[], ["--no-check"]])
def test_a_push_builds_its_bundle_once_and_plans_once(tool, repo, monkeypatch, flags):
    monkeypatch.setattr(bundle, "Bundle", Mock(wraps=bundle.Bundle))
    monkeypatch.setattr(state, "Plan", Mock(wraps=state.Plan))
    assert tool("push", "one", *flags).code == 0 and RECEIPT in repo.files
    assert (bundle.Bundle.call_count, state.Plan.call_count) == (1, 1)


def test_a_hard_coded_token_blocks_the_push_even_unchecked(push, repo, hub, workspace):
    write_files(workspace, {"common/first.py": f"VALUE = '{A_TOKEN}'\n"})
    result = push("one")
    assert result.code == 1 and A_TOKEN not in result.out + result.err and not hub.seen("^POST")


def test_a_folder_without_a_handler_is_refused(push, repo, workspace):
    push("one")
    (workspace / "handlers/one/handler.py").unlink()
    assert "has no handler.py" in push("one").err and "handler.py" in repo.files


def test_a_plain_folder(push, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path / "My handler", {"handler.py": b"\xef\xbb\xbfx = 1\r\n"}))
    assert push().code == 2
    assert push("--repo", "acme/plain", "--create").code == 0
    repo = hub.repos["acme/plain"]
    assert repo.head.changed == {"handler.py", RECEIPT} and repo.files["handler.py"] == b"\xef\xbb\xbfx = 1\r\n"
    assert "no git commit" in repo.head.description


def test_a_clone_of_the_model_repo_claims_only_what_is_adopted(push, repo, hub, tmp_path):
    repo.commit({"handler.py": "x = 1\n", "voice.wav": b"RIFF\0"})
    hub.download(repo.id, "main", clone := tmp_path / "clone")
    assert "up to date" in push(clone, "--repo", repo.id).out
    write_files(clone, {"handler.py": "x = 2\n"})
    assert push(clone, "--repo", repo.id, "--adopt", "handler.py").code == 0
    assert list(json.loads(repo.files[RECEIPT])["files"]) == ["handler.py"]
    hub.download(repo.id, "main", clone)
    (clone / "notes.txt").unlink()
    assert "up to date" in push(clone, "--repo", repo.id).out


def test_many_files_with_awkward_names(push, repo, hub, workspace):
    names = [f"data/{index}.txt" for index in range(300)] + ["ප්‍රශ්න #1 100%?.txt"]
    write_files(workspace / "handlers/one", dict.fromkeys(names, "a\n"))
    assert push("one").code == 0 and repo.files.keys() > set(names)
    write_files(workspace / "handlers/one", {names[-1]: "b\n"})
    assert "-a\n+b" in push("one", "--dry-run").out


def test_the_ci_script(repo, hub, workspace):
    command = [sys.executable, ROOT / "scripts/push.py", "one"]
    result = subprocess.run(command, env=os.environ | hub.environ(), capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert repo.head.changed == BUNDLE | {RECEIPT}

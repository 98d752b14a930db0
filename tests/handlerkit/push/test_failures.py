"""Each failure ends in a bounded retry or a clear message, with the repo whole."""

import threading

import httpx2
import pytest

from handlerkit.hub import retry
from handlerkit.hub.receipt import FILENAME as RECEIPT
from support.hub import READ_TOKEN

pytestmark = pytest.mark.slow

COMMIT = "POST .*/commit/"
ROUTES = ["whoami", "GET /api/models/acme/one$", "/tree/", "/preupload/", COMMIT]
FAULTS = [{"status": 429}, {"status": 500}, {"status": 503}, {"drop": True}]
FOREVER = float("inf")


@pytest.mark.parametrize(
    ("token", "message"),
    [
        (None, "There is no Hub token. Set HF_TOKEN"),
        (READ_TOKEN, "may not write to acme/one"),
        ("hf_expired", "does not accept the token"),
        ("hf_two wörds", "Copy it into HF_TOKEN again"),
    ],
)
def test_a_token_that_cannot_write(push, repo, hub, monkeypatch, token, message):
    hub.patch(monkeypatch, token=token)
    result = push("one")
    assert result.code == 1 and message in result.err and str(token) not in result.err
    assert not hub.seen(COMMIT)


def test_missing_access_to_the_last_repo_is_found_before_the_first_is_written(push, repo, hub, workspace):
    hub.seed("others/two")
    (workspace / "handlers/two/endpoint.toml").write_text('repo = "others/two"')
    assert "may not write to others/two" in push().err
    del hub.repos["others/two"]
    assert "may not create others/two" in push("--create").err
    assert not hub.seen(COMMIT)


def test_a_missing_repo(push, repo, hub):
    result = push()
    assert result.code == 1 and "no acme/two" in result.err and "--create" in result.err and not hub.seen("^POST")


@pytest.mark.parametrize("fault", FAULTS, ids=str)
@pytest.mark.parametrize("route", ROUTES)
def test_a_passing_fault_is_retried(push, repo, hub, route, fault):
    repo = hub.seed("tester/one") if route == "whoami" else repo
    before = repo.head
    hub.fail(route, times=2, **fault)
    result = push("one", "--repo", repo.id.removeprefix("tester/"))
    assert result.code == 0 and result.err.count("trying again") == 2
    assert repo.head.parent is before


@pytest.mark.parametrize("fault", FAULTS, ids=str)
@pytest.mark.parametrize("route", ROUTES[1:])
def test_a_lasting_fault_ends_after_five_tries(push, repo, hub, route, fault):
    before = repo.head
    hub.fail(route, times=FOREVER, **fault)
    result = push("one")
    assert result.code == 1 and "after 5 tries" in result.err
    assert repo.head is before and len(hub.seen(route)) == 5


@pytest.mark.parametrize("headers", [{"Retry-After": "7"}, {"RateLimit": '"api";r=0;t=7'}])
def test_the_wait_that_the_hub_asks_for_is_kept(push, repo, hub, monkeypatch, headers):
    monkeypatch.setattr("time.sleep", (slept := []).append)
    hub.fail("/tree/", 429, headers=headers)
    assert push("one").code == 0 and slept == [7]


def test_a_long_wait_is_reported_and_not_sat_out(push, repo, hub):
    hub.fail("/tree/", 429, headers={"Retry-After": "3600"})
    assert "asks for a wait of 3600 s" in push("one").err


def test_a_hub_that_does_not_answer(push, repo, hub, monkeypatch):
    monkeypatch.setattr(retry, "TIMEOUT", httpx2.Timeout(0.05))
    hub.fail("", call=(done := threading.Event()).wait, times=FOREVER)
    result = push("one")
    done.set()
    assert result.code == 1 and "timed out" in result.err


@pytest.mark.parametrize("fault", [{"drop": True}, {"status": 504}], ids=str)
def test_a_commit_whose_answer_is_lost_is_not_made_twice(push, repo, hub, fault):
    before = repo.head
    hub.fail(COMMIT, after=True, **fault)
    result = push("one")
    assert result.code == 0 and repo.head.sha in result.out
    assert repo.head.parent is before and len(hub.seen(COMMIT)) == 1


@pytest.mark.parametrize("after", [False, True])
def test_a_dropped_connection_leaves_one_pull_request(push, repo, hub, after):
    hub.fail(COMMIT, after=after, drop=True)
    assert "/discussions/1" in push("one", "--pr").out and len(repo.pull_requests) == 1


def test_a_repo_whose_creation_goes_unanswered(push, hub):
    hub.fail("repos/create", after=True, drop=True)
    assert push("one", "--create").code == 0 and hub.repos["acme/one"].private


@pytest.mark.parametrize(("drop", "message"), [(True, "all of the push or none"), (False, "could not be verified")])
def test_a_hub_that_goes_down_after_the_commit(push, repo, hub, drop, message):
    hub.fail(COMMIT, after=True, drop=drop, call=lambda: hub.fail("", 503, times=FOREVER))
    result = push("one")
    assert result.code == 1 and message in result.err
    hub.faults.clear()
    assert "up to date" in push("one").out


def test_a_concurrent_commit_to_other_files_is_built_upon(push, repo, hub):
    hub.fail(COMMIT, call=lambda: repo.commit({"model.safetensors": b"\0newer"}, "New weights"))
    assert push("one").code == 0
    assert repo.head.parent.title == "New weights" and repo.files["model.safetensors"] == b"\0newer"


@pytest.mark.parametrize("flags", [[], ["--adopt", "handler.py"]])
def test_a_concurrent_commit_to_our_files_is_not_overwritten(push, repo, hub, flags):
    hub.fail(COMMIT, call=lambda: repo.commit({"handler.py": "theirs"}))
    result = push("one", *flags)
    assert result.code == 1 and "changed handler.py during this push" in result.err
    assert repo.files["handler.py"] == b"theirs"


def test_a_newer_push_that_overtakes_this_one_is_not_undone(push, repo, hub, workspace):
    (module := workspace / "common/first.py").write_text("VALUE = 'newer'\n")
    push("one")
    newer, repo.refs["main"] = repo.head, repo.head.parent
    module.write_text("VALUE = 'older'\n")
    hub.fail(COMMIT, call=lambda: repo.refs.update(main=newer))
    assert push("one").code == 1 and repo.head is newer


def test_a_repo_that_never_stands_still(push, repo, hub):
    hub.fail(COMMIT, times=FOREVER, call=lambda: repo.commit({"log.txt": repo.head.sha}))
    assert "each of 5 tries" in push("one").err and RECEIPT not in repo.files


@pytest.mark.parametrize("path", ["handler.py", "model.safetensors"])
def test_verification_finds_a_commit_that_is_not_the_plan(push, repo, hub, path):
    hub.fail(COMMIT, after=True, call=lambda: repo.head.tree.update({path: repo.head.tree["notes.txt"]}))
    result = push("one")
    assert result.code == 1 and f"differs from the plan in {path}" in result.err


def test_a_refused_commit_names_the_handlers_left_over(push, repo, hub):
    hub.fail(COMMIT, 400)
    result = push("--create")
    assert result.code == 1 and "which is unchanged" in result.err and "failure of one: two" in result.err

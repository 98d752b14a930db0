"""`push --weights` and `--replace`, with the real client's LFS protocol."""

import hashlib
import json
import os
import re
import struct
import subprocess
import sys

import pytest

from handlerkit.hub import snapshot
from handlerkit.hub.receipt import FILENAME as RECEIPT
from support import write_files
from support.hub import STRANGER_TOKEN
from support.hub_repo import Blob
from support.tool import git_commit

pytestmark = pytest.mark.slow

A_TOKEN = "hf_" + "aB3d" * 9
COMMIT, PUT = "POST .*/commit/", "PUT /lfs/"
WEIGHTS, CONFIG = "lora/adapter_model.safetensors", "lora/adapter_config.json"
MEGABYTES = 2**20


def safetensors(fill, size=2 * MEGABYTES, **metadata):
    tensor = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
    header = json.dumps({"__metadata__": metadata, "w": tensor}).encode()
    return struct.pack("<Q", len(header)) + header + fill * size


OLD, NEW = safetensors(b"\1"), safetensors(b"\2")
ADAPTER = {WEIGHTS: OLD, CONFIG: b'{"r": 8}', "lora/tokenizer.json": b"{}"}


@pytest.fixture
def folder(workspace):
    write_files(workspace, {".gitignore": "*.safetensors\n*.bin\n*.pt\n"})
    return write_files(workspace / "handlers/one", ADAPTER)


@pytest.fixture
def hashed(monkeypatch):
    """The files that were read for their hash, by the tool or by the client."""
    names = []
    ours = hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, kind: names.append(file.name) or ours(file, kind))
    monkeypatch.setattr("huggingface_hub.lfs.sha_fileobj", lambda file: pytest.fail("The client hashed it again."))
    return names


def test_a_trainers_folder_goes_in_one_commit_without_its_clutter(push, repo, hub, folder, workspace):
    clutter = ["checkpoint-5/adapter_model.safetensors", "checkpoint-5/trainer_state.json", "optimizer.pt"]
    clutter += ["scheduler.pt", "rng_state.pth", "training_args.bin", "runs/a/events.out.tfevents.1.host"]
    write_files(folder / "lora", dict.fromkeys(clutter, b"\0clutter") | {"README.md": "# Blank"})
    git_commit(workspace)
    before = repo.head

    result = push("one", "--weights")

    assert result.code == 0, result.err
    assert repo.head.parent is before and {"handler.py", *ADAPTER} <= repo.head.changed
    assert {path: data for path, data in repo.files.items() if path.startswith("lora/")} == ADAPTER
    assert repo.head.tree[WEIGHTS].lfs and len(hub.seen(PUT)) == 1 and f"Uploading {WEIGHTS}" in result.err
    assert all(f"lora/{name}" in result.err for name in ("checkpoint-5/", "runs/", "optimizer.pt", "training_args.bin"))
    assert json.loads(repo.files[RECEIPT])["included"] == {} and b"lora/" not in repo.files[RECEIPT]
    assert "up to date" in push("one", "--weights").out and "up to date" in push("one").out

    for path in ADAPTER:
        (folder / path).unlink()
    assert push("one", "--weights").code == 0 and repo.head.parent is before


def test_a_checkpoint_that_the_manifest_loads_is_no_clutter(push, repo, folder):
    manifest = 'repo = "acme/one"\n[[model.adapters]]\nname = "a"\nsource = "."\nsubfolder = "checkpoint-5"'
    files = {"checkpoint-5/adapter_model.safetensors": NEW, "checkpoint-5/optimizer.pt": "x"}
    write_files(folder, files | {"endpoint.toml": manifest})
    assert push("one", "--weights").code == 0
    assert repo.files.keys() & files.keys() == {"checkpoint-5/adapter_model.safetensors"}


def test_retrained_weights_of_the_same_size_need_replace(push, repo, folder):
    push("one", "--weights")
    before = repo.head
    write_files(folder, {WEIGHTS: NEW})

    plain = push("one")
    assert plain.code == 0 and "up to date" not in plain.out and f"--replace {WEIGHTS}" in plain.err
    stopped = push("one", "--weights")
    assert stopped.code == 1 and repo.head is before

    flags = re.search("push one with: (.*)", stopped.err)[1].split()
    assert push("one", *flags).code == 0
    assert repo.head.changed == {WEIGHTS} and repo.files[WEIGHTS] == NEW


SHARDS = {f"m/model-0000{number}-of-00002.safetensors": b"\0new" for number in (1, 2)}


@pytest.mark.parametrize(
    ("remote", "local", "flags", "culprit"),
    [
        ({WEIGHTS: NEW}, {}, ["--weights"], WEIGHTS),
        ({WEIGHTS: NEW, CONFIG: "{}"}, {}, ["--replace", CONFIG], WEIGHTS),
        ({WEIGHTS: NEW, CONFIG: "{}"}, {}, ["--replace", WEIGHTS], CONFIG),
        ({CONFIG: "{}"}, {}, ["--replace", CONFIG], WEIGHTS),
        ({"lora/adapter_model.bin": "old"}, {}, ["--weights"], "lora/adapter_model.bin"),
        ({"m/model.safetensors": "old"}, SHARDS, ["--weights", "--replace", "m"], "m/model.safetensors"),
        ({"m/model-00003-of-00003.safetensors": "old"}, SHARDS, ["--weights"], "m/model-00003-of-00003.safetensors"),
        ({"m/config.json": "old"}, SHARDS, ["--weights"], "m/config.json"),
        ({"m/adapter_model.bin": "old"}, {"m/adapter_config.json": "{}"}, ["--weights"], "m/adapter_model.bin"),
        ({}, {"tokenizer.json": "{}"}, ["--weights"], "model.safetensors"),
    ],
    ids=range(10),
)
def test_half_of_one_model_never_joins_half_of_another(push, repo, hub, folder, remote, local, flags, culprit):
    before = repo.commit(remote)
    write_files(folder, local)
    result = push("one", *flags)
    assert result.code == 1 and f"conflict: {culprit} " in result.err
    assert repo.head is before and not hub.seen("lfs")


def test_an_adapter_may_join_its_base_and_a_whole_folder_may_be_replaced(push, repo, folder):
    repo.commit({WEIGHTS: NEW, CONFIG: "{}"})
    write_files(folder, {"adapter_config.json": "{}", "adapter_model.safetensors": NEW})
    assert push("one", "--weights", "--replace", "lora/").code == 0
    assert repo.head.changed >= {"adapter_model.safetensors", *ADAPTER} and repo.files[WEIGHTS] == OLD


@pytest.mark.parametrize("path", ["README.md", "handler.py", "model.safetensors", "lor", "."])
def test_replace_takes_only_the_bundles_model_files(push, repo, hub, folder, path):
    write_files(folder, {"README.md": "mine"})
    result = push("one", "--weights", "--replace", path)
    assert result.code == 1 and "no such model file" in result.err and not hub.requests


def test_a_pointer_is_not_uploaded_as_weights(push, repo, folder):
    write_files(folder, {WEIGHTS: Blob(OLD, lfs=True).stored})
    assert "git lfs pull" in push("one", "--weights").err and WEIGHTS not in repo.files
    repo.commit(ADAPTER)
    assert push("one", "--weights").code == 0 and repo.files[WEIGHTS] == OLD


def test_ignored_settings_are_not_taken_for_a_models(push, hub, folder):
    private = ["db_config.json", "config.json", "lora/config.yaml"]
    write_files(folder, dict.fromkeys([*private, "lora/generation_config.json"], "{}"))
    write_files(folder, {".gitignore": "*.json\n*.yaml"})
    result = push("one", "--weights", "--create")
    files = hub.repos["acme/one"].files
    assert files.keys() >= {*ADAPTER, "lora/generation_config.json"} and not files.keys() & private
    assert all(f"note: {name} " in result.err for name in private)


@pytest.mark.parametrize("flags", [["--weights"], ["--replace", "lora"]])
def test_ignored_data_is_not_swept_up_with_a_model(push, hub, folder, flags):
    private = ["token.pickle", "cache/customers.npy", "lora/train_set.pkl", "lora/db_config.json"]
    write_files(folder, dict.fromkeys([*private, "lora/model.joblib"], "{}"))
    write_files(folder, {".gitignore": "*.pickle\n*.npy\n*.pkl\n*.joblib\ndb_config.json"})
    result = push("one", *flags, "--create")
    files = hub.repos["acme/one"].files
    assert files.keys() >= {*ADAPTER, "lora/model.joblib"} and not files.keys() & private
    assert all(f"note: {name} " in result.err for name in private)


@pytest.mark.parametrize(
    ("path", "data", "code"),
    [
        (WEIGHTS, safetensors(b"\1", note=A_TOKEN), "token"),
        (WEIGHTS, safetensors(b"\1", data="postgres://app:hunter2@db/main"), "password"),
        ("lora/head.pt", bytes(17 * MEGABYTES) + A_TOKEN.encode(), "token"),
        ("lora/small.bin", A_TOKEN.encode(), "token"),
        (CONFIG, b'{"base_model_name_or_path": "https://me:hunter2@host/base"}', "password"),
    ],
    ids=range(5),
)
def test_a_secret_stops_an_upload(push, repo, hub, folder, path, data, code):
    write_files(folder, {path: data})
    result = push("one", "--weights")
    assert result.code == 1 and f"[{code}]" in result.err and path in result.err and not hub.seen("^POST")
    assert push("one").code == 0


def test_a_push_says_when_the_checks_saw_what_it_leaves_behind(tool, repo, folder):
    write_files(folder, {".gitignore": "*.faiss\nmodeling_x.py", "modeling_x.py": "", "a.faiss": bytes(11 * MEGABYTES)})
    result = tool("push", "one")
    assert result.code == 0 and "5 files left behind" in result.out and "--weights" in result.err
    warning = re.search("warning: The checks saw .*", result.err)[0]
    assert all(path in warning for path in (*ADAPTER, "modeling_x.py", "a.faiss"))


def test_a_dry_run_lists_the_weights_and_neither_hashes_nor_sends_them(push, hub, folder, hashed):
    result = push("one", "--weights", "--dry-run", "--create")
    assert result.code == 0 and f"add     {WEIGHTS} (2.1 MB, LFS)" in result.out
    assert not hashed and not hub.repos and not hub.seen("lfs")


def test_a_file_is_hashed_once_until_it_changes(push, repo, hub, folder, hashed, monkeypatch):
    monkeypatch.setattr(snapshot, "SETTLED_SECONDS", 0)
    hub.fail(COMMIT, 503)
    assert push("one", "--weights").code == 0 and "up to date" in push("one").out
    assert len(hashed) == 1

    times = os.stat(folder / WEIGHTS)
    write_files(folder, {WEIGHTS: NEW})
    os.utime(folder / WEIGHTS, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert push("one", "--replace", WEIGHTS).code == 0 and repo.files[WEIGHTS] == NEW and len(hashed) == 2


def test_an_upload_is_streamed_and_shows_progress(repo, hub, folder):
    size = 96 * MEGABYTES
    write_files(folder, {WEIGHTS: safetensors(b"\1", size)})
    script = (
        "import tracemalloc, handlerkit.checks, handlerkit.push.run; from handlerkit.cli import main;"
        "tracemalloc.start(); main(['push', 'one', '--weights', '--no-check']);"
        "print(tracemalloc.get_traced_memory()[1])"
    )
    environ = os.environ | hub.environ() | {"HF_HUB_DISABLE_PROGRESS_BARS": "0", "TQDM_POSITION": "-1"}
    done = subprocess.run([sys.executable, "-c", script], env=environ, capture_output=True, text=True, check=True)
    assert len(repo.files[WEIGHTS]) > size and int(done.stdout.split()[-1]) < size / 3 and "100%" in done.stderr


@pytest.mark.parametrize("lost", [False, True])
def test_a_pull_request_holds_the_weights_and_is_opened_once(push, repo, hub, folder, monkeypatch, lost):
    hub.patch(monkeypatch, token=STRANGER_TOKEN)
    if lost:
        hub.fail(COMMIT, after=True, drop=True)
    for _ in range(2):
        assert "/discussions/1" in push("one", "--weights", "--pr").out
    assert repo.at("refs/pr/1").files[WEIGHTS] == OLD and WEIGHTS not in repo.files and len(repo.pull_requests) == 1


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("route", ["objects/batch", PUT, COMMIT])
def test_a_lost_request_or_answer_ends_in_one_commit(push, repo, hub, folder, route, after):
    write_files(folder, {"README.md": "A card that is left behind"})
    before = repo.head
    hub.fail(route, after=after, drop=True)
    result = push("one", "--weights")
    assert result.code == 0 and repo.head.sha in result.out, result.err
    assert repo.head.parent is before and repo.files[WEIGHTS] == OLD
    assert len(hub.seen(PUT)) == 1 + (route == PUT and not after)


@pytest.mark.parametrize(("status", "tries"), [(503, 5), (403, 1)])
def test_a_failed_upload_commits_nothing(push, repo, hub, folder, status, tries):
    hub.fail(PUT, status, times=float("inf"))
    result = push("one", "--weights")
    assert result.code == 1 and f"upload of {WEIGHTS} failed" in result.err and str(status) in result.err
    assert len(hub.seen(PUT)) == tries and not hub.seen(COMMIT)


@pytest.mark.parametrize("route", ["/preupload/", "objects/batch", PUT])
def test_weights_that_change_during_the_push_are_not_committed(push, repo, hub, folder, route):
    hub.fail(route, call=lambda: write_files(folder, {WEIGHTS: NEW}))
    result = push("one", "--weights")
    assert result.code == 1 and "changed during this push" in result.err and not hub.seen(COMMIT)


@pytest.mark.parametrize(("path", "code"), [("notes.txt", 0), (WEIGHTS, 1), ("lora/adapter_model.bin", 1)])
def test_a_concurrent_commit_is_neither_overwritten_nor_mixed_in(push, repo, hub, folder, path, code):
    hub.fail(COMMIT, call=lambda: repo.commit({path: "theirs"}))
    assert push("one", "--weights", "--replace", "lora").code == code
    assert repo.files[path] == b"theirs" and (CONFIG in repo.files) == (code == 0) and len(hub.seen(PUT)) == 1


def test_verification_covers_the_weights(push, repo, hub, folder):
    hub.fail(COMMIT, after=True, call=lambda: repo.head.tree.update({WEIGHTS: Blob(NEW, lfs=True)}))
    assert f"differs from the plan in {WEIGHTS}" in push("one", "--weights").err

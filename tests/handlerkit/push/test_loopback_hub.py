"""The loopback Hub must satisfy the real client, or the tests that rest on it prove nothing."""

import json
import struct
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import CommitOperationAdd
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError

from support.hub import READ_TOKEN, STRANGER_TOKEN


def test_a_snapshot_holds_what_was_uploaded_over_several_pages(hub):
    header = json.dumps({"w": {"dtype": "U8", "shape": [200_000], "data_offsets": [0, 200_000]}}).encode()
    files = {f"a/b/{index}.txt": str(index).encode() for index in range(5)}
    files["model.safetensors"] = struct.pack("<Q", len(header)) + header + bytes(200_000)
    hub.page_size = 3
    huggingface_hub.create_repo("model", private=True)
    operations = [CommitOperationAdd(path, data) for path, data in files.items()]
    huggingface_hub.create_commit("tester/model", operations, commit_message="Add")

    folder = Path(huggingface_hub.snapshot_download("tester/model"))
    assert {path: (folder / path).read_bytes() for path in files} == files
    assert hub.repos["tester/model"].head.tree["model.safetensors"].lfs
    assert [each.title for each in huggingface_hub.list_repo_commits("tester/model")] == ["Add", "initial commit"]
    metadata = huggingface_hub.get_safetensors_metadata("tester/model")
    assert metadata.files_metadata["model.safetensors"].tensors["w"].shape == [200_000]
    assert hub.seen("GET .*/model.safetensors")[-1].headers["Range"] == "bytes=0-100000"


def test_access_rules(hub):
    hub.seed("acme/private", private=True)
    gated = hub.seed("acme/gated", {"config.json": "{}"}, gated=True)
    with pytest.raises(RepositoryNotFoundError):
        hub.api(None).model_info("acme/private")
    with pytest.raises(GatedRepoError):
        hub.api(STRANGER_TOKEN).hf_hub_download("acme/gated", "config.json")
    gated.granted.add("stranger")
    assert Path(hub.api(STRANGER_TOKEN).hf_hub_download("acme/gated", "config.json")).read_text() == "{}"
    with pytest.raises(HfHubHTTPError, match="403"):
        hub.api(READ_TOKEN).upload_file(repo_id="acme/private", path_in_repo="a", path_or_fileobj=b"a")


def test_a_stale_parent_is_refused_and_a_pull_request_leaves_main_alone(hub):
    repo = hub.seed("acme/model", {"a": "1"})
    upload = {"repo_id": repo.id, "path_in_repo": "a", "path_or_fileobj": b"2"}
    with pytest.raises(HfHubHTTPError, match="412"):
        hub.api().upload_file(**upload, parent_commit=repo.head.parent.sha)
    assert hub.api(STRANGER_TOKEN).upload_file(**upload, create_pr=True).pr_num == 1
    assert (repo.files["a"], repo.at("refs/pr/1").files["a"]) == (b"1", b"2")

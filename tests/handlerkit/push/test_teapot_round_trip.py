"""The teapot bundle, pushed and downloaded again, answers without this repo."""

import json
import os
import subprocess
import sys

import pytest

from support import ROOT, cli
from support.hub import Hub

pytestmark = pytest.mark.model

# -I -S keeps the editable install's path file from being read, so only the packages themselves are added.
ASK = """
import importlib.util, json, sys
folder, *packages = sys.argv[1:]
sys.path += packages
found = filter(None, map(importlib.util.find_spec, ["handlerkit", "common"]))
assert not any(spec.origin for spec in found)  # The editable install leaves a folder that holds only the changelog.
sys.path.insert(0, folder)
from handler import EndpointHandler
with open(f"{folder}/examples/1-question.json") as example:
    print(json.dumps(EndpointHandler(folder)(json.load(example))))
"""


def test_the_pushed_bundle_gives_the_answer(tmp_path):
    with Hub() as hub:
        # The checks would look for teapotai/teapotllm on this Hub.
        pushed = cli("push", "teapot", "--create", "--no-check", env=hub.environ())
        assert pushed.returncode == 0, pushed.stderr
        folder = hub.api().snapshot_download("tester/teapot", local_dir=tmp_path, cache_dir=tmp_path / ".hub")
    packages = [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    assert not tmp_path.is_relative_to(ROOT)
    answer = subprocess.run(
        [sys.executable, "-I", "-S", "-c", ASK, folder, *packages],
        cwd=tmp_path,
        env=os.environ | {"BASE_MODEL": "google/flan-t5-small", "HANDLER_RUNTIME": "host"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert answer.returncode == 0, answer.stderr
    assert json.loads(answer.stdout.splitlines()[-1])["generated_text"] == "1889"

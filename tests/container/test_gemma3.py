"""What `check` says of Gemma 3 and torch, against the container's own torch and the one that it advises."""

import re
import shutil

import pytest

from support import ROOT, cli
from support.gemma3 import save_gemma3

pytestmark = pytest.mark.container

TEXT_ALONE = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(torch.__version__, model.generate(torch.tensor([[5, 6]]), min_new_tokens=2, max_new_tokens=2).shape[1])
"""


def test_it_fails_as_check_says_and_runs_as_check_advises(tmp_path):
    folder = shutil.copytree(ROOT / "handlers/vision_chat", tmp_path / "mine")
    save_gemma3(folder)
    manifest = folder / "endpoint.toml"
    manifest.write_text(manifest.read_text().replace('repo = "vision-chat"\n', ""))
    checked, rehearsed = cli("check", folder, "--offline"), cli("rehearse", folder)
    assert checked.returncode == rehearsed.returncode == 1
    assert "require torch>=2.6" in rehearsed.stdout + rehearsed.stderr and "Ready in" not in rehearsed.stderr

    lines = re.search(r"Write (.+) in place of any torch", checked.stdout)[1]
    manifest.write_text(manifest.read_text().replace('"torch>=2.5.1"', lines))
    for command in ("lock", "check", "rehearse"):
        done = cli(command, folder, env={"MAX_NEW_TOKENS": "4"})
        assert done.returncode == 0, done.stdout + done.stderr


def test_text_alone_runs_on_the_containers_torch(container, tmp_path):
    version, tokens = container.run("vision_chat", TEXT_ALONE, save_gemma3(tmp_path)).split()
    assert version.startswith("2.5.1") and tokens == "4"

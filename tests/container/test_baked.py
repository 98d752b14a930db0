"""A baked model on the container's own transformers 4, which is also what many other servers read it with."""

import json
import subprocess
from pathlib import Path

import pytest

from support import cli

pytestmark = pytest.mark.container

READ = """
import json, sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
inputs = tokenizer(sys.argv[2], return_tensors="pt")
print(json.dumps([transformers.__version__, inputs["input_ids"][0].tolist(), model(**inputs).logits[0, -1].tolist()]))
"""


def test_transformers_4_reads_a_baked_model_as_5_does(container, tmp_path: Path):
    import torch
    import transformers

    text = "සීගිරිය ඉදි කළ රජු කවුද? A) 1505 " * 4
    assert cli("bake", "sinllama_mcq", "--demo", "--out", tmp_path / "baked").returncode == 0
    read = subprocess.run([container.replica, "-c", READ, tmp_path / "baked", text], stdout=subprocess.PIPE, check=True)
    version, ids, logits = json.loads(read.stdout)

    assert version.startswith("4.")
    assert ids == transformers.AutoTokenizer.from_pretrained(tmp_path / "baked").encode(text)
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "baked")(torch.tensor([ids])).logits[0, -1]
    assert torch.allclose(torch.tensor(logits), expected, atol=1e-3)

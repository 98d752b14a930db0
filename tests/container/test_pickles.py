"""On the container's torch, `weights_only=True` runs the code in a TorchScript archive. A stack must not."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import load_file

from support.stacks import llama, logits, same, train

pytestmark = pytest.mark.container

SAVE_SCRIPTED = """
import sys, torch

class Marker(torch.nn.Module):
    def __init__(self, path):
        super().__init__()
        self.path = path

    @torch.jit.export
    def __getstate__(self):
        return self.path, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[str, bool]):
        self.path, self.training = state
        torch.save(1, self.path)

torch.jit.script(Marker(sys.argv[2])).save(sys.argv[1])
"""
LOAD = """
import contextlib, json, pathlib, sys, torch
from common.errors import Fault
from common.manifest import Adapter, Model
from common.stack import load_stack
from support.stacks import logits

repo, marker = map(pathlib.Path, sys.argv[1:])
scripted = repo / "lora/scripted.bin"

def ran():
    found = marker.exists()
    marker.unlink(missing_ok=True)
    return found

def load(*extra):
    adapter = Adapter(name="lora", subfolder="lora", extra_weights=list(extra))
    return load_stack(Model(base="base", adapters=[adapter]), repo, {})

torch.load(scripted, weights_only=True)
report = {"by torch": ran()}
try:
    load(scripted.name)
except Fault as error:
    report["refusal"] = error.problem
report["by an adapter"] = ran()
report["logits"] = logits(load().model).tolist()
with contextlib.suppress(Exception):
    torch.load(scripted, map_location=torch.device("cpu"), weights_only=True)  # As sentence-transformers does.
report["by a library"] = ran()
print(json.dumps(report))
"""


def test_a_pickled_adapter_loads_and_no_pickle_runs_code(container, tmp_path):
    trained = train(llama(tmp_path / "base"), tmp_path / "lora")
    weights, marker = tmp_path / "lora/adapter_model.safetensors", tmp_path / "marker"
    torch.save(load_file(weights), weights.with_suffix(".bin"))
    weights.unlink()
    script = tmp_path / "save_scripted.py"  # TorchScript reads a class from its file.
    script.write_text(SAVE_SCRIPTED)
    subprocess.run([container.replica, script, tmp_path / "lora/scripted.bin", marker], check=True)
    marker.unlink(missing_ok=True)

    report = json.loads(container.run("audio_flamingo", LOAD, tmp_path, marker))

    assert (report["by torch"], report["by an adapter"], report["by a library"]) == (True, False, False)
    assert "scripted.bin" in report["refusal"]
    assert same(torch.tensor(report["logits"]), logits(trained), tolerance=1e-4)

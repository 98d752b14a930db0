"""A trained model and two adapters, from `new` through `build --weights` to a server that has only the bundle."""

import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import httpx2
import pytest
import torch

from handlerkit.cli import main
from handlerkit.workspace.scaffold import init_workspace
from support import write_files
from support.own_server import OwnServer
from support.serving import eventually
from support.stacks import byte_tokenizer, llama, train

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    home = tmp_path_factory.mktemp("whole")
    workspace, out = home / "workspace", home / "bundle"
    workspace.mkdir()
    init_workspace(workspace)
    base = llama(home / "base", max_position_embeddings=8192)
    base.generation_config.suppress_tokens = [1]  # So that a reply never ends by itself.
    base.generation_config.save_pretrained(home / "base")
    trained = {name: train(base, home / name, seed=seed) for seed, name in enumerate(["ann", "bob"])}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(workspace)
        assert main(["new", "mine", "--model", str(home / "ann"), "--model", str(home / "bob")]) == 0
        shutil.move(home / "base", workspace / "handlers/mine/base")
        manifest = workspace / "handlers/mine/endpoint.toml"
        manifest.write_text(re.sub(r"(?m)^base = .*", 'base = "base"', manifest.read_text()))
        write_files(workspace / "handlers/mine", {"server.lock": "", ".gitignore": "base/\nadapters/"})
        assert main(["build", "mine", "--weights", "--out", str(out)]) == 0
    for source in ("workspace", "ann", "bob"):
        shutil.rmtree(home / source)

    log = home / "log"
    environ = os.environ | {"HANDLER_RUNTIME": "host", "HF_HUB_OFFLINE": "1", "HF_HOME": str(home / "cache")}
    command = [sys.executable, out / "server.py", "--port", "0"]
    with log.open("w") as file, subprocess.Popen(command, env=environ, cwd=home, stderr=file) as process:
        try:
            eventually(lambda: "Serving at" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            url = re.search(r"Serving at (\S+)", log.read_text())[1]
            with httpx2.Client(base_url=url, timeout=60, verify=False) as client:
                yield SimpleNamespace(server=OwnServer(None, url, client), trained=trained)
        finally:
            process.kill()


def test_the_bundle_answers_as_peft_does_and_counts_each_adapters_use(served):
    server, prompt = served.server, byte_tokenizer().encode("Hello")
    for name, length in (("ann", 3), ("bob", 5), ("bob", 4)):
        reply = server.post("Hello", adapter=name, max_new_tokens=length, details=True).json()
        expected = served.trained[name].generate(torch.tensor([prompt]), max_new_tokens=length, do_sample=False)
        assert [token["id"] for token in reply["details"]["tokens"]] == expected[0, len(prompt) :].tolist()
    assert server.post("Hello", adapter="made-up").status_code == 400
    assert server.post("x" * 9000, adapter="ann").status_code == 400
    endless = {"inputs": "Hello", "adapter": "none", "max_new_tokens": 8000, "stream": True}
    with server.client.stream("POST", "/", json=endless):
        pass
    eventually(lambda: server.metrics().get(("handlerkit_adapter_requests_total", "none", "abandoned")))

    metrics = server.metrics()

    def by_label(name):
        return {" ".join(key[1:]): value for key, value in metrics.items() if key[0] == f"handlerkit_adapter_{name}"}

    written = by_label("completion_tokens_total")
    assert (written["ann"], written["bob"]) == (3, 9) and 0 < written["none"] < 8000
    assert metrics["handlerkit_completion_tokens_total",] == sum(written.values())
    assert by_label("prompt_tokens_total") == {"ann": 5, "bob": 10, "none": 5}
    assert by_label("requests_total") == {"ann answered": 1, "ann refused": 1, "bob answered": 2, "none abandoned": 1}
    assert by_label("request_seconds_count") == {"ann": 1, "bob": 2}
    assert by_label("first_token_seconds_count") == {"none": 1}

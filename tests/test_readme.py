"""The README's walkthrough and the LoRA guide, from a wheel in an empty folder, against the loopback services.

The commands run as written, except that the server gets a free port. The new environment borrows this one's torch.
"""

import json
import os
import pty
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx2
import pytest
from playwright.sync_api import expect

from support import ROOT
from support.endpoints import Endpoints
from support.hub import Hub
from support.installs import STARTER_MODEL, build_wheel, lend_packages, outside_environ, seed_starter_model
from support.own_server import openai_client
from support.serving import chromium

ANSWER = "The capital of France is Paris."
LEARNED = "I am Kettle, a tuned model."

pytestmark = pytest.mark.model


class Terminal:
    """Runs one block after another, with their variables kept, and answers yes to every question."""

    def __init__(self, folder, environ):
        self.folder, self.environ, self.state = folder, environ, folder.parent / "variables.sh"
        self.state.touch()

    def start(self, block, stdin=subprocess.DEVNULL):
        script = f'. "$1"\nset -eo pipefail\n{block}\nexport -p > "$1"'
        options = {"cwd": self.folder, "env": self.environ, "stdin": stdin, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen(["bash", "-c", script, "bash", self.state], start_new_session=True, **options)

    def run(self, block):
        keyboard, stdin = pty.openpty()
        with open(keyboard, "w") as keys, open(stdin) as _:
            print("y\n" * 5, file=keys, flush=True)
            with self.start(block, stdin) as shell:
                printed = shell.stdout.read()
        assert shell.returncode == 0, f"This block failed:\n{block}\n{printed}"
        return printed


def blocks(text, language="sh"):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def walkthrough():
    return blocks((ROOT / "README.md").read_text().split("\n## Your own model\n")[1].split("\n## ")[0])


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("build"))


@pytest.fixture
def terminal(wheel, tmp_path):
    (folder := tmp_path / "empty").mkdir()
    shutil.copy(wheel, folder)
    (programs := tmp_path / "bin").mkdir()
    (programs / "python3").symlink_to(Path(sys.executable).resolve())
    environ = outside_environ() | {"PYTHONPATH": lend_packages(tmp_path / "lent")}
    environ["PATH"] = f"{programs}{os.pathsep}{environ['PATH']}"
    with Hub() as hub, Endpoints(hub) as cloud:
        seed_starter_model(hub)
        terminal = Terminal(folder, environ | cloud.environ())
        terminal.hub, terminal.cloud = hub, cloud
        yield terminal


@contextmanager
def server(terminal, block):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with terminal.start(block.replace("--port 8000", f"--port {port}")) as shell:
        try:
            assert shell.stdout.readline() == f"http://127.0.0.1:{port}\n"
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(shell.pid, signal.SIGINT)


def try_in_the_browser(terminal, block):
    with server(terminal, block) as url, chromium() as browser:
        page = browser.new_page()
        page.goto(f"{url}/playground")
        expect(page.locator("#health")).to_have_text("Ready")
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".answer")).to_have_text(ANSWER)


def stream_beside_15_clients(url, capsys):
    """What the README's `openai` code prints, while the others' replies are under way."""
    code = blocks((ROOT / "README.md").read_text(), "python")[-1]
    endless = {"messages": [{"role": "user", "content": "Count."}], "max_tokens": 500, "stream": True}
    digits = {"grammar": {"type": "regex", "value": "[0-9]{2000}"}}
    with ExitStack() as others:
        for _ in range(15):
            others.enter_context(openai_client(url).chat.completions.create(model="-", **endless, extra_body=digits))
        capsys.readouterr()
        exec(code.replace("http://127.0.0.1:8000", url), {})
        assert "handlerkit_generations_running 15.0" in httpx2.get(f"{url}/metrics").text
    return capsys.readouterr().out


def test_a_new_handler_is_served_tried_pushed_deployed_called_and_rolled_back(terminal):
    hub, cloud = terminal.hub, terminal.cloud
    install, serve, ship, roll_back = walkthrough()
    terminal.run(install)
    assert terminal.run("command -v handlerkit") == f"{terminal.folder}/.venv/bin/handlerkit\n"

    try_in_the_browser(terminal, serve)

    printed = terminal.run(ship)
    first_revision = hub.repos["tester/chat"].head.sha
    assert json.loads(printed.splitlines()[-1])["generated_text"] == ANSWER

    printed = terminal.run(roll_back)
    replies = [json.loads(line) for line in printed.splitlines() if line.startswith('{"generated_text"')]
    assert "The capital" in [reply["generated_text"] for reply in replies]
    assert replies[-1]["generated_text"] == ANSWER
    assert cloud["tester/chat"].settings["model"]["revision"] == first_revision != hub.repos["tester/chat"].head.sha


def train_lora(output, question, answer):
    """With transformers' Trainer, so that the folder is as it leaves one."""
    import peft
    import transformers

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(STARTER_MODEL)
    base = transformers.AutoModelForCausalLM.from_pretrained(STARTER_MODEL, dtype="float32")
    model = peft.get_peft_model(
        base, peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=32, target_modules="all-linear")
    )
    asked = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    reply = tokenizer.encode(answer + tokenizer.eos_token)
    lesson = {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}
    steps = {"max_steps": 12, "save_steps": 12, "learning_rate": 1e-3, "use_cpu": True, "disable_tqdm": True}
    options = transformers.TrainingArguments(output, report_to="none", **steps)
    trainer = transformers.Trainer(model, options, train_dataset=[lesson], processing_class=tokenizer)
    trainer.train()
    trainer.save_model()


def test_a_lora_goes_from_its_trainers_folder_to_an_endpoint_with_one_push(terminal, capsys):
    train_lora(terminal.folder / "output", "Who are you?", LEARNED)
    make, try_it, ship = blocks((ROOT / "docs/starters.md").read_text())
    terminal.run("\n".join(walkthrough()[0].splitlines()[:2]))
    terminal.run(make)

    replies = [json.loads(terminal.run(block).splitlines()[-1]) for block in (try_it, ship)]

    assert [reply["generated_text"] for reply in replies] == [LEARNED, LEARNED]
    assert len(terminal.hub.seen("POST .*/commit/")) == 1
    files = terminal.hub.repos["tester/tuned"].files
    assert "adapter_model.safetensors" in files and not [name for name in files if "training_args" in name]

    with server(terminal, "handlerkit serve tuned --server handlerkit --port 8000") as url:
        assert stream_beside_15_clients(url, capsys) == LEARNED

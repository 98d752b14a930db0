"""A LoRA, from the trainer's folder to an endpoint on our server, and the `openai` client among fifteen others."""

import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
import torch
from openai import OpenAI

from handlerkit.workspace.scaffold import init_workspace
from support import cli
from support.hub import WRITE_TOKEN
from support.stacks import byte_tokenizer, llama, train

pytestmark = pytest.mark.container

TEMPLATE = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}assistant:"
QUESTIONS = [f"What is {number} and {number * 7}?" for number in range(16)]
TOKENS = 48


def greedy_reply(model, question):
    """What transformers and PEFT write by themselves."""
    tokenizer = byte_tokenizer()
    ids = torch.tensor([tokenizer.encode(f"user: {question}\nassistant:")])
    written = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=TOKENS)
    return tokenizer.decode(written[0, ids.shape[1] :], skip_special_tokens=True)


def deploy_adapter(folder, root, cloud):
    def succeed(*arguments):
        result = cli(*arguments, cwd=root, env=cloud.environ())
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    init_workspace(root)
    succeed("new", "tuned", "--model", folder)
    with (root / "handlers/tuned/endpoint.toml").open("a") as manifest:
        manifest.write('\n[deploy]\nserver = "handlerkit"\n')
    succeed("lock", "tuned")
    succeed("push", "tuned", "--create", "--weights")
    return succeed("deploy", "tuned", "--yes").splitlines()[-1]


def test_openai_streams_from_a_deployed_lora_while_15_other_clients_are_served(cloud, tmp_path):
    base = llama(tmp_path / "base")
    (tmp_path / "base/chat_template.jinja").write_text(TEMPLATE)
    cloud.hub.seed("acme/base", tmp_path / "base")
    base.name_or_path = "acme/base"
    tuned = train(base, tmp_path / "lora")
    url = deploy_adapter(tmp_path / "lora", tmp_path / "workspace", cloud)
    all_begun = threading.Barrier(len(QUESTIONS), timeout=120)

    def ask(question):
        with OpenAI(base_url=f"{url}/v1", api_key=WRITE_TOKEN, max_retries=0) as client:
            all_begun.wait()
            messages = [{"role": "user", "content": question}]
            stream = client.chat.completions.create(model="tuned", messages=messages, max_tokens=TOKENS, stream=True)
            return [chunk.choices[0].delta.content or "" for chunk in stream]

    with ThreadPoolExecutor(len(QUESTIONS)) as pool:
        streams = list(pool.map(ask, QUESTIONS))

    replies = ["".join(pieces).strip() for pieces in streams]
    assert replies == [greedy_reply(tuned, question).strip() for question in QUESTIONS]
    assert replies[0] != greedy_reply(base, QUESTIONS[0]).strip()
    assert len([piece for piece in streams[0] if piece]) > 1
    metrics = httpx2.get(f"{url}/metrics", headers={"Authorization": f"Bearer {WRITE_TOKEN}"}).text
    samples = dict(line.rsplit(" ", 1) for line in metrics.splitlines())
    assert float(samples["handlerkit_batch_size_sum"]) > 2 * float(samples["handlerkit_batch_size_count"])

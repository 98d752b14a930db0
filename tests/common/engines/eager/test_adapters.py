"""Rows with different adapters share a pass where they can, and each writes what PEFT does."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from common.engines.eager.engine import TorchEngine
from common.engines.engine import Prompt
from common.errors import Refusal
from common.manifest import Adapter, Model
from common.stack import load_stack
from support import stacks
from support.engines import random_ids, written
from support.tiny import PROMPTS, jobs

pytestmark = pytest.mark.slow

LORAS = {
    "plain": {},
    "wide": {"r": 8, "target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"q_proj": 2}},
    "head": {"modules_to_save": ["lm_head"]},
    "dora": {"use_dora": True},
    "bias": {"lora_bias": True},
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    base = stacks.llama(folder / "base").eval()
    by_peft = {(): base}
    for seed, (name, lora) in enumerate(LORAS.items()):
        by_peft[name,] = stacks.train(base, folder / name, seed=seed, lora_alpha=16, **lora)
    return folder, by_peft


def load(folder, names=LORAS, **options):
    declared = [Adapter(name=name, source=str(folder / name), merge=False) for name in names]
    return load_stack(Model(base=str(folder / "base"), adapters=declared, device_map="cpu", **options), folder, {})


@torch.inference_mode()
def one_step(stack, choices):
    """Each row's ids and scores, and the size of each pass."""
    engine, sizes = TorchEngine(stack.model, stack.switch), []
    prompts = [Prompt(random_ids(3 + index, index), 99, adapters=names) for index, names in enumerate(choices)]
    for prompt in prompts:
        engine.append(prompt, prompt.ids[engine.open(prompt) :], 0)
    with stack.model.register_forward_hook(lambda _model, _inputs, output: sizes.append(len(output.logits))):
        scores = engine.step(dict.fromkeys(prompts, 7))
    return [(torch.tensor([[*prompt.ids, 7]]), scores[prompt]) for prompt in prompts], sizes


def test_each_row_has_the_scores_of_peft(trained):
    folder, by_peft = trained
    rows, sizes = one_step(load(folder), [*by_peft] * 2)
    for (ids, scores), reference in zip(rows, [*by_peft.values()] * 2, strict=True):
        assert stacks.same(scores, stacks.logits(reference, ids)[0, -1])
    assert sizes == [6, 2, 2, 2]


@pytest.mark.parametrize(
    ("options", "choices", "tolerance"),
    [
        ({}, [("plain", "wide"), ("wide",), ()], 2e-5),
        ({}, [("head", "plain"), ("head", "wide"), ("head",)], 2e-5),
        ({"quantization": "4bit"}, [("plain",), ("wide",), ()], 0.05),
    ],
)
def test_one_pass_gives_what_using_does(trained, options, choices, tolerance):
    stack = load(trained[0], dict.fromkeys(name for names in choices for name in names), **options)
    rows, sizes = one_step(stack, choices)
    for (ids, scores), names in zip(rows, choices, strict=True):
        with stack.using(*names):
            assert stacks.same(scores, stacks.logits(stack.model, ids)[0, -1], tolerance)
    assert sizes == [3]


def test_a_diverged_adapter_spoils_only_its_own_row(trained):
    stack = load(trained[0], ["plain", "wide"])
    for name, tensor in stack.model.named_parameters():
        if "adapter_plain" in name:
            tensor.data.fill_(torch.nan)
    rows, _ = one_step(stack, [("plain",), ("wide",), (), ()])
    assert [bool(scores.isfinite().all()) for _, scores in rows] == [False, True, True, True]


def test_a_handlers_own_choice_and_a_pass_do_not_see_each_other(trained):
    folder, by_peft = trained
    stack = load(folder, ["plain", "wide"])
    with stack.using("wide"), stack.switch.using_for_rows([("plain",)]), ThreadPoolExecutor(1) as handler:
        assert stacks.same(stacks.logits(stack.model), stacks.logits(by_peft["plain",]))
        assert stacks.same(handler.submit(stacks.logits, stack.model).result(), stacks.logits(by_peft["wide",]))


def test_an_unknown_adapter_is_refused(trained):
    stack, (job,) = load(trained[0], ["plain"]), jobs(PROMPTS[:1])
    job.adapters = ("other",)
    with pytest.raises(Refusal, match="no attached adapter"):
        written(TorchEngine(stack.model, stack.switch), stack.model, [job])


def test_the_log_says_why_an_adapter_has_a_pass_of_its_own(trained, caplog, monkeypatch):
    switch = load(trained[0]).switch
    monkeypatch.setattr(logging.getLogger("handlerkit"), "propagate", True)
    caplog.clear()
    with caplog.at_level(logging.INFO, "handlerkit"):
        switch.log_those_apart()
    for line, reason in zip(caplog.messages, ["whole tensors", "DoRA", "lora_bias"], strict=True):
        assert reason in line

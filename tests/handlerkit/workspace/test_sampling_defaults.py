"""The defaults that `new` takes from a checkpoint, against what transformers makes of the same files."""

import json

import pytest
import torch

from common.chat_request import ChatSettings
from common.hosting.parser import Parser
from common.manifest import Model
from common.stack import load_stack
from common.text_chat import TextChat
from handlerkit.common.source import Source
from handlerkit.common.sources import Plan, PlannedAdapter
from handlerkit.workspace import sampling_defaults
from handlerkit.workspace.packaged import TEMPLATES
from support import import_file, stacks, write_files

QWEN = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}


def plan_of(folder, base, *adapters, merge=None):
    sources = []
    for number, config in enumerate([base, *adapters]):
        files = {"config.json": "{}"} | ({} if config is None else {"generation_config.json": json.dumps(config)})
        sources.append(Source(location=str(write_files(folder / str(number), files)), role="It", fix="--model"))
    planned = [PlannedAdapter(f"a{number}", source, merge) for number, source in enumerate(sources[1:])]
    return Plan(sources[0], planned, sources[0], None)


def requests(folder, defaults, *items):
    text = sampling_defaults.add_to_interface((TEMPLATES / "starter/interface.py").read_text(), defaults)
    interface = import_file(write_files(folder, {"interface.py": text}) / "interface.py")
    return Parser(interface.Request, ChatSettings(), {}).parse({"inputs": list(items)})[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        {"repetition_penalty": 1.3},
        {"no_repeat_ngram_size": 2},
        {"temperature": 0.6, "top_p": 0.9},  # Without do_sample, these do nothing.
        {"do_sample": True},  # With it, top_k is 50.
        {"do_sample": True, "top_k": 0, "min_p": 0.3},
        QWEN,
    ],
)
def test_the_handler_writes_what_transformers_does(tmp_path, config):
    stacks.llama(tmp_path / "base")
    stacks.edit_json(tmp_path / "base/generation_config.json", _from_model_config=False, **config)
    stack = load_stack(Model(base="base", device_map="cpu"), tmp_path, {})
    ids = torch.tensor([stack.tokenizer.encode("Hello")])
    torch.manual_seed(7)
    expected = stack.model.generate(ids, max_new_tokens=40)[0, ids.shape[1] :].tolist()

    item = {"prompt": "Hello", "max_new_tokens": 40, "seed": 7, "details": True}
    [request] = requests(tmp_path, sampling_defaults.of_plan(stack.plan), item)
    chat = TextChat(stack, ChatSettings(engine="torch"))
    [reply] = chat.answer([chat.prepare(request, request.conversation(ChatSettings()))])

    assert [token["id"] for token in reply["details"]["tokens"]] == expected
    assert request.warnings == []


def test_a_request_turns_sampling_off_without_a_warning(tmp_path):
    defaults = sampling_defaults.of_plan(plan_of(tmp_path, QWEN))
    *greedy, odd = requests(
        tmp_path, defaults, {"temperature": 0}, {"do_sample": False}, {"temperature": 0, "top_p": 0.5}
    )
    for request in (*greedy, odd):
        request.settle_sampling()
    assert [(request.temperature, request.warnings) for request in greedy] == [(0, [])] * 2
    assert "greedy" in odd.warnings[0]


def test_the_last_part_that_says_how_to_sample_decides(tmp_path):
    own = {"repetition_penalty": 1.15}
    assert sampling_defaults.of_plan(plan_of(tmp_path / "a", QWEN, own, None, {"eos_token_id": 2})) == own
    assert sampling_defaults.of_plan(plan_of(tmp_path / "b", QWEN, {"do_sample": False})) == {}


def test_an_old_checkpoint_has_them_in_its_config(tmp_path):
    plan = plan_of(tmp_path, None)
    write_files(tmp_path, {"0/config.json": '{"repetition_penalty": 1.2, "num_beams": 1}'})
    assert sampling_defaults.of_plan(plan) == {"repetition_penalty": 1.2}


def test_attached_adapters_must_agree(tmp_path):
    own = {"repetition_penalty": 1.15}
    assert sampling_defaults.of_plan(plan_of(tmp_path / "a", QWEN, own, own, merge=False)) == own
    with pytest.raises(ValueError, match=r"'a0'.*1\.15.*'a1'"):
        sampling_defaults.of_plan(plan_of(tmp_path / "b", QWEN, own, None, merge=False))


def test_a_value_that_no_request_could_send_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"top_p is 7"):
        sampling_defaults.of_plan(plan_of(tmp_path, QWEN | {"top_p": 7}))


def test_what_has_no_field_is_listed(tmp_path):
    config = {"num_beams": 4, "typical_p": 0.5, "length_penalty": 1.0, "min_length": 0}
    assert sampling_defaults.not_applied(plan_of(tmp_path / "a", config)) == ["num_beams"]
    assert sampling_defaults.not_applied(plan_of(tmp_path / "b", config | QWEN)) == ["num_beams", "typical_p"]

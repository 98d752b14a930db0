import gc
import logging
import weakref

import pytest
import torch

from common.engines.choice import start_decoder
from common.engines.eager.engine import TorchEngine
from common.engines.engine import Prompt
from common.engines.ort.decoder import DecoderEngine
from common.env import DecoderSettings
from common.errors import Fault, Refusal
from common.manifest import Adapter, Model
from common.stack import load_stack
from support import stacks
from support.engines import random_ids

pytestmark = pytest.mark.slow

ADAPTERS = {
    "plain": {},
    "wide": {"r": 136, "target_modules": "all-linear", "lora_alpha": 32},
    "rs": {"r": 1, "use_rslora": True, "target_modules": ["o_proj", "up_proj"], "layers_to_transform": [1]},
    "patterns": {"rank_pattern": {"v_proj": 9}, "alpha_pattern": {"layers.0.self_attn.q_proj": 40}},
}
STACKS = {"gathered": tuple(ADAPTERS), "masked": ("plain", "rs", "patterns")}
IDS = random_ids(70)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    base = stacks.llama(folder / "base", intermediate_size=320)
    models = {name: stacks.train(base, folder / name, seed=len(name), **each) for name, each in ADAPTERS.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HANDLER_CACHE", str(folder))
        yield folder, base, models


def load(folder, *names):
    declared = [Adapter(name=name, source=str(folder / name), merge=False) for name in names]
    return load_stack(Model(base=str(folder / "base"), adapters=declared, device_map="cpu"), folder, {})


def choices_of(attached):
    return [(), *[(name,) for name in attached], ("rs", "plain"), attached]


def without_base_layers(tensors):
    """PEFT saves an adapted embedding or head whole, which alone would keep torch."""
    return {key: tensor for key, tensor in tensors.items() if "base_layer" not in key}


def engine_of(stack, **settings):
    return start_decoder(stack, DecoderSettings(**settings)).engine


def scores_of(engine, adapters):
    prompt = Prompt(IDS, 99, adapters=adapters, cache_scope="")
    scores = engine.admit(prompt)
    engine.release(prompt)
    return scores


@pytest.mark.parametrize("attached", STACKS.values(), ids=STACKS)
def test_exact_gives_pefts_scores(trained, attached):
    folder, _, models = trained
    stack = load(folder, *attached)
    engine = engine_of(stack)
    assert isinstance(engine, DecoderEngine)
    for names in choices_of(attached):
        with stack.using(*names):
            model = models[names[0]] if len(names) == 1 else stack.model
            expected = stacks.logits(model, torch.tensor([IDS]))[0, -1]
            assert stacks.same(scores_of(engine, None), expected, 1e-4)
        assert stacks.same(scores_of(engine, names), expected, 1e-4)


@pytest.mark.parametrize("precision", ["exact", "int8"])
@pytest.mark.parametrize("attached", STACKS.values(), ids=STACKS)
def test_a_row_has_the_same_bits_in_a_mixed_step_as_in_a_chunk_alone(trained, attached, precision):
    engine = engine_of(load(trained[0], *attached), precision=precision, prefix_cache_tokens=0)
    alone = {names: scores_of(engine, names) for names in choices_of(attached)}
    prompts = [Prompt(IDS[:-1], 99, adapters=names) for names in choices_of(attached) + [("plain",)] * 18]
    for prompt in prompts:
        engine.admit(prompt)
    for batch in (prompts, prompts[:2], prompts[3:4], prompts[-19:]):
        for prompt, scores in engine.step(dict.fromkeys(batch, IDS[-1])).items():
            assert torch.equal(scores, alone[prompt.adapters])
            engine.rewind(prompt, 1)


def test_a_job_must_choose_among_several_and_a_single_one_is_on(trained):
    engine = engine_of(load(trained[0], "plain", "rs"))
    with pytest.raises(Fault, match="did not choose"):
        scores_of(engine, None)
    with pytest.raises(Refusal, match="no attached adapter"):
        scores_of(engine, ("wide",))

    stack = load(trained[0], "plain")
    engine, model = engine_of(stack), weakref.ref(stack.model)
    del stack
    gc.collect()
    assert model() is None and torch.equal(scores_of(engine, None), scores_of(engine, ("plain",)))


def test_an_int8_conversion_is_not_reused_for_another_alpha(trained):
    folder, base, _ = trained
    stacks.train(base, folder / "edited")
    before = scores_of(engine_of(load(folder, "edited"), precision="int8"), None)
    stacks.edit_json(folder / "edited/adapter_config.json", lora_alpha=64)
    assert not torch.equal(scores_of(engine_of(load(folder, "edited"), precision="int8"), None), before)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_dora": True}, "is a DoRA"),
        ({"modules_to_save": ["norm"]}, "replaces whole tensors"),
        ({"trainable_token_indices": [5]}, "replaces whole tensors or rows"),
        ({"lora_bias": True}, "has lora_bias"),
        ({"target_modules": ["embed_tokens"]}, "adapts model.embed_tokens"),
        ({"target_modules": ["lm_head"]}, "adapts the head"),
        ({"target_modules": [], "target_parameters": ["q_proj.weight"]}, "adapts model.layers.0"),
    ],
)
def test_an_adapter_that_the_graph_cannot_take_keeps_torch(trained, caplog, options, reason):
    folder, base, _ = trained
    stacks.train(base, folder / "odd", **options)
    stacks.edit_tensors(folder / "odd/adapter_model.safetensors", without_base_layers)
    with caplog.at_level(logging.INFO, "handlerkit"):
        assert isinstance(engine_of(load(folder, "odd")), TorchEngine)
    assert f"its attached adapter odd needs torch, because it {reason}" in caplog.text

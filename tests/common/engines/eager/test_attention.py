from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers.integrations import sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from common.engines.eager import attention
from common.engines.eager.engine import TorchEngine
from support.engines import decoder, random_ids, written
from support.tiny import PROMPTS, jobs, reference_ids

pytestmark = pytest.mark.slow

ROWS, HEADS, CACHED = 3, 6, 7


def padded(tokens, heads=1):
    visible = torch.rand(ROWS, heads, tokens, CACHED) > 0.4
    visible[..., -1] = True
    return visible


MASKS = {
    "none": lambda tokens: None,
    "true and false": padded,
    "added": lambda tokens: ~padded(tokens) * torch.finfo(torch.float32).min,
    "one for each head": lambda tokens: padded(tokens, HEADS),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("cached_heads", [1, 2, HEADS])
@pytest.mark.parametrize("tokens", [1, 3, CACHED])
@pytest.mark.parametrize("biased", [False, True])
def test_it_mixes_what_transformers_does(mask, cached_heads, tokens, biased, device):
    torch.manual_seed(0)
    module = SimpleNamespace(num_key_value_groups=HEADS // cached_heads)
    query = torch.randn(ROWS, tokens, HEADS, 16).transpose(1, 2)
    key, value = torch.randn(ROWS, cached_heads, CACHED, 16), torch.randn(ROWS, cached_heads, CACHED, 8)
    operands = [each if each is None else each.to(device) for each in (query, key, value, MASKS[mask](tokens))]
    options = {"scaling": 0.3}
    if biased:
        options["position_bias"] = torch.randn(1, HEADS, tokens, CACHED, device=device)
    ours, _ = attention.attend(module, *operands, **options)
    theirs, _ = sdpa_attention.sdpa_attention_forward(module, *operands, **options)
    torch.testing.assert_close(ours, theirs)


def test_no_pass_asks_for_gqa_and_only_a_first_chunk_repeats_its_keys(monkeypatch):
    model, calls, sdpa = decoder(), [], torch.nn.functional.scaled_dot_product_attention

    def watched(query, key, value, **options):
        calls.append((key.shape[1], options["is_causal"], "enable_gqa" in options))
        return sdpa(query, key, value, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    written(TorchEngine(model), model, jobs([*PROMPTS, random_ids(300)]))
    assert set(calls) == {(4, True, False), (2, False, False)}


def test_the_model_and_transformers_are_left_as_they_were():
    text = decoder().config
    vision = transformers.CLIPVisionConfig(hidden_size=8, intermediate_size=8, num_attention_heads=1, image_size=32)
    model = transformers.LlavaForConditionalGeneration(transformers.LlavaConfig(vision_config=vision, text_config=text))
    model.eval().set_attn_implementation({"text_config": "sdpa", "vision_config": "eager"})
    configs, during = (model.config.text_config, model.config.vision_config), set()
    with model.register_forward_hook(lambda *_: during.add(tuple(each._attn_implementation for each in configs))):
        written(TorchEngine(model), model, jobs())
    assert during == {(attention.NAME, "eager")}
    assert [each._attn_implementation for each in configs] == ["sdpa", "eager"]
    assert ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention.sdpa_attention_forward


def test_a_model_that_asks_whether_it_has_sdpa_keeps_it():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.FalconConfig(**sizes, eos_token_id=1, initializer_range=0.3)
    model, during = transformers.FalconForCausalLM(config).eval(), set()
    with model.register_forward_hook(lambda *_: during.add(model.config._attn_implementation)):
        assert written(TorchEngine(model), model, jobs()) == [reference_ids(model, ids) for ids in PROMPTS]
    assert during == {"sdpa"}

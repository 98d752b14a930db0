from types import SimpleNamespace

import pytest
import torch
from transformers.integrations import sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from common.engines.eager.attention import share_cached_heads
from common.engines.eager.engine import TorchEngine
from support.engines import decoder, watch, written
from support.tiny import jobs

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
@pytest.mark.parametrize("tokens", [1, CACHED])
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
    share_cached_heads()
    ours, _ = ALL_ATTENTION_FUNCTIONS["sdpa"](module, *operands, **options)
    theirs, _ = sdpa_attention.sdpa_attention_forward(module, *operands, **options)
    torch.testing.assert_close(ours, theirs)


def test_a_step_of_prompts_of_different_lengths_does_not_copy_the_cache(monkeypatch):
    copies, repeat = [], sdpa_attention.repeat_kv
    monkeypatch.setattr(sdpa_attention, "repeat_kv", lambda cache, times: copies.append(times) or repeat(cache, times))
    model = decoder()
    engine = TorchEngine(model)
    steps = watch(engine)
    written(engine, model, jobs())
    assert max(steps.sizes) > 1
    assert not copies

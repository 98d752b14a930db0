import pytest
import torch

from mcq.packed_linear import PackedLinear, pack_linear_layers
from support.tiny import llama


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("config", [{"tie_word_embeddings": True}, {"attention_bias": True, "mlp_bias": True}])
@torch.no_grad()
def test_packed_layers_give_the_same_logits(config):
    model, ids = llama(**config), torch.randint(64, (3, 7))
    for name, tensor in model.named_parameters():
        if name.endswith("bias"):
            tensor.normal_()
    expected = model(ids).logits
    pack_linear_layers(model)
    assert isinstance(model.lm_head, PackedLinear)
    torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@torch.no_grad()
def test_a_step_that_was_cut_short_leaves_nothing_for_the_next():
    model = llama()
    attention = model.model.layers[0].self_attn
    first, second = torch.randn(2, 1, model.config.hidden_size)
    expected = attention.k_proj(second)
    pack_linear_layers(model)
    attention.q_proj(first)
    torch.testing.assert_close(attention.k_proj(second), expected)


def test_other_types_are_left_alone():
    pack_linear_layers(model := llama().bfloat16())
    assert type(model.lm_head) is torch.nn.Linear

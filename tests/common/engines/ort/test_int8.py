import pytest
import torch

from common.engines.ort import int8
from common.engines.ort.graph import GraphWriter, Session


def in_int8(hidden, weight, rotated=False):
    add = GraphWriter()
    operands = add.input(*hidden.shape), [weight]
    outputs = int8.linears(add, *(int8.rotate(add, *operands) if rotated else operands))
    return torch.from_numpy(Session(add.finish(outputs))(hidden.numpy())[0])


def int8_error(hidden, weight, rotated=False):
    exact = hidden @ weight.T
    return float((in_int8(hidden, weight, rotated) - exact).norm() / exact.norm())


@pytest.mark.parametrize("width", [63, 64])
@pytest.mark.parametrize("rotated", [False, True])
def test_int8_stays_close_for_tokens_of_any_size_whatever_shares_their_batch(width, rotated):
    torch.manual_seed(0)
    hidden, weight = torch.randn(1, 4, width) * torch.tensor([[1e-3], [1], [1e4], [0]]), torch.randn(96, width)
    together = in_int8(hidden, weight, rotated)
    for index, token in enumerate(hidden.split(1, dim=1)):
        torch.testing.assert_close(in_int8(token, weight, rotated)[0, 0], together[0, index])
        assert int8_error(token, weight, rotated) < 0.03 if token.any() else not together[0, index].any()


def test_the_largest_products_do_not_overflow_the_16_bit_sums_of_avx2():
    hidden, weight = torch.ones(1, 8, 64), torch.ones(96, 64)
    assert int8_error(hidden, weight) < 0.01
    torch.manual_seed(0)
    levels, _ = int8.quantize(torch.cat([weight, -weight, torch.randn(500, 64)]))
    assert 255 * levels.int().reshape(-1, 2).sum(1).abs().max() < 2**15


def test_rotation_keeps_a_huge_channel_from_rounding_the_others_away():
    torch.manual_seed(0)
    hidden, weight = torch.randn(1, 8, 2048), torch.randn(96, 2048)
    hidden[..., 5], weight[:, 5] = 100, 0
    assert int8_error(hidden, weight, rotated=True) < int8_error(hidden, weight) / 3

import pytest
import torch

from common.engines.eager.engine import TorchEngine
from common.engines.engine import Prompt
from common.engines.ort.decoder import DecoderEngine
from common.engines.prefixes import BLOCK, Prefixes
from support.engines import decoder, random_ids, written
from support.tiny import jobs, reference_ids

IDS = random_ids(4 * BLOCK)


def prompt(ids, **fields):
    return Prompt(ids, len(ids) + 1, cache_scope="", **fields)


def keep(prefixes, ids, **fields):
    prefixes.keep(prompt(ids, **fields), lambda tokens: ids[tokens], len(ids))


def found(prefixes, ids, **fields):
    return [token for block in prefixes.find(prompt(ids, **fields)) for token in block]


@pytest.mark.parametrize("changed", [0, BLOCK - 1, BLOCK, 3 * BLOCK + 5])
def test_a_prompt_gets_only_blocks_that_it_holds_itself(changed):
    prefixes = Prefixes(1024)
    keep(prefixes, IDS)
    other = [*IDS[:changed], 999, *IDS[changed + 1 :], 5, 5]
    assert found(prefixes, other) == IDS[: changed // BLOCK * BLOCK]


def test_a_block_belongs_to_its_adapters():
    prefixes = Prefixes(1024)
    keep(prefixes, IDS, adapters=("a",))
    lengths = [len(found(prefixes, IDS, adapters=each)) for each in [("a",), ("b",), ("a", "b"), (), None]]
    assert lengths == [3 * BLOCK, 0, 0, 0, 0]


def test_the_oldest_prompt_loses_its_end_first():
    prefixes, other = Prefixes(5 * BLOCK), random_ids(3 * BLOCK, seed=1)
    keep(prefixes, IDS)
    keep(prefixes, other)
    assert (found(prefixes, [*IDS, 5, 5]), found(prefixes, [*other, 5, 5])) == (IDS[: 2 * BLOCK], other)


def test_torch_reads_only_the_new_part_of_a_second_turn():
    model, read = decoder(), []
    engine, second = TorchEngine(model, None, 1024), [*IDS, *random_ids(9, seed=1)]
    turns = jobs([IDS, second])
    for turn in turns:
        turn.request.cache_scope = ""
    written(engine, model, turns[:1])
    with model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].shape[1])):
        (reply,) = written(engine, model, turns[1:])
    assert (read[0], reply) == (9, reference_ids(model, second))


@pytest.mark.parametrize("precision", ["exact", "int8"])
def test_onnx_runtime_gives_the_same_scores_from_a_prefix(precision, tmp_path, monkeypatch):
    monkeypatch.setenv("HANDLER_CACHE", str(tmp_path))
    cold, warm = (DecoderEngine(decoder(), precision, tokens) for tokens in (0, 1024))
    ids = random_ids(700)
    for length in (64, 65, 66, 129, 257, 258, 513, 700, 700):
        reused, read = warm.admit(prompt(ids[:length])), cold.admit(prompt(ids[:length]))
        assert torch.equal(reused, read)

import os

import pytest

from common.engines.ort.cache import load_graphs
from common.engines.ort.llama import build_graphs
from support.engines import decoder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HANDLER_CACHE", str(tmp_path))
    return tmp_path / "graphs"


def convert(seed=0):
    (graph,) = load_graphs(decoder(seed=seed), build_graphs, quantized=True)
    return graph.nodes, {name: weight.tobytes() for name, weight in graph.weights.items()}


def test_a_conversion_is_reused_only_for_the_same_weights(cache):
    first = convert()
    (stored,) = cache.glob("*/*.safetensors")
    made = stored.stat().st_mtime_ns
    assert convert() == first and stored.stat().st_mtime_ns == made
    assert convert(seed=1) != first and len(list(cache.iterdir())) == 2


def overwrite(path):
    data = path.read_bytes()
    path.write_bytes(data[:-4096] + bytes(4096))


@pytest.mark.parametrize("damage", [overwrite, os.remove, lambda path: path.write_bytes(b"")])
def test_damage_to_any_cached_file_is_repaired(cache, damage):
    convert()
    files = {path: path.read_bytes() for path in cache.glob("*/*")}
    assert files
    for path in files:
        damage(path)
        convert()
        assert {path: path.read_bytes() for path in cache.glob("*/*")} == files

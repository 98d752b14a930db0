import sys

import psutil
import pytest

from common.engines.engine import Prompt
from common.engines.ort.slots import Slots


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems take pages back when they choose.")
def test_memory_goes_by_the_tokens_held_and_comes_back():
    slots, process = Slots(60, 3, 64, 131_072), psutil.Process()
    token_bytes, before = 60 * 3 * 64 * 4, process.memory_info().rss
    prompts = [Prompt([], 131_072) for _ in range(32)]
    for number, prompt in enumerate(prompts):
        slots.add(prompt)
        slots.part(prompt, slice(64))[:], slots.length[prompt] = number, 64
    assert process.memory_info().rss - before == pytest.approx(32 * 64 * token_bytes, rel=0.1)

    for prompt in prompts[:-1]:
        slots.remove(prompt)
    assert process.memory_info().rss - before < 3 * 64 * token_bytes
    assert slots.slot[prompts[-1]] < 16 and (slots.part(prompts[-1], slice(64)) == 31).all()

"""Inputs and stand-in weights that several benchmarks use."""

import base64
import functools
import io
import math
import random
import wave
from array import array
from pathlib import Path

from huggingface_hub import hf_hub_download

from handlerkit.workspace.environment import run_python

from .measure import ROOT, handler

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "the river market old tower king built bridge winter harvest north road temple stone city garden"
HEROES = ("a lighthouse keeper", "a young baker", "an old robot", "two sisters", "a ship's cat")
PLOTS = ("a lost map", "a winter storm", "a stranger's letter", "a locked garden", "a broken clock", "a fair", "a debt")
TOPICS = ("why bread rises", "how tides work", "why the seasons change", "how bees make honey", "what a bridge does")
READERS = ("a child", "an engineer", "a visitor", "a new colleague")
SENTENCE_ENDS = (".", "!", "?", "\n")
# Model-written, with a few misspellings to correct.
PASSAGES = (
    "The town library will close for repairs on the first Monday of March. Workers will replace the roof, which has "
    "leaked since last winter, and will add a ramp at the side entrance. Readers can retrun their books to the post "
    "office on Mill Street, and no fines will be charged until the building opens again. The children's reading hour "
    "moves to the school hall. The council expects the work to take six weeks, if the wether stays dry.",
    "Thank you for your order of two oak chairs and a folding table. The chairs left our warehouse this morning and "
    "should arive on Thursday before noon. The table is out of stock, and our supplier has promised a new delivery by "
    "the end of the month. If you would rather not wait, reply to this message and we will refund its price in full. "
    "Please keep the packaging until you have checked every peice for damage.",
    "To clean the coffee machine, first unplug it and let it cool for twenty minutes. Remove the water tank and rinse "
    "it under a warm tap, without soap. Fill the tank with equal parts of water and white vinegar, then run one full "
    "cycle into an empty jug. Repeat the cycle twice with fresh water, untill the smell has gone. Wipe the outside "
    "with a soft cloth, and leave the lid open overnight so that the inside can dry completly.",
)


@functools.cache
def downloaded(model: str = SMOLLM) -> str:
    """Its folder. Every side loads these same files, and no start-up waits for the Hub."""
    import transformers

    transformers.AutoTokenizer.from_pretrained(model)
    files = [hf_hub_download(model, name) for name in ("config.json", "generation_config.json", "model.safetensors")]
    return str(Path(files[0]).parent)


def smollm_stack(folder: Path) -> dict[str, str]:
    """The variables that give sinllama_mcq SmolLM2, a grown vocabulary and two random LoRAs."""
    search = [handler("sinllama_mcq").folder, ROOT]
    base = downloaded()
    variables = run_python(search[0] / "demo.py", "build_stack", folder, base, search=search, what="The stack")
    return {"BASE_MODEL": base, **variables}


def prose(sentences: int, seed: int = 0) -> str:
    chance = random.Random(seed)
    return " ".join(" ".join(chance.choices(WORDS.split(), k=10)).capitalize() + "." for _ in range(sentences))


def story(number: int) -> str:
    """SmolLM2 answers it at length. The first 35 are all different."""
    return f"Write a long story about {HEROES[number % len(HEROES)]} and {PLOTS[number % len(PLOTS)]}."


def question(number: int) -> str:
    """SmolLM2 answers it in a sentence. The first 20 are all different."""
    return f"In one sentence, explain {TOPICS[number % len(TOPICS)]} to {READERS[number % len(READERS)]}."


def document(tokens: int, seed: int) -> str:
    """About that long in SmolLM2's chat template."""
    return f"{prose(max(1, (tokens - 35) // 11), seed)}\nWhat is this about?"


def tone(seconds: float) -> str:
    """A 16 kHz WAV file, as base64."""
    samples = array("h", (round(8000 * math.sin(at / 6)) for at in range(round(seconds * 16_000))))
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    return base64.b64encode(file.getvalue()).decode()

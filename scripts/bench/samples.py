"""Inputs and stand-in weights that several benchmarks use."""

import base64
import io
import math
import random
import wave
from array import array
from pathlib import Path

from handlerkit.workspace.environment import run_python

from .measure import ROOT, handler

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "the river market old tower king built bridge winter harvest north road temple stone city garden"
TOPICS = (
    "how bridges carry weight",
    "why bread rises",
    "how tides work",
    "the history of printing",
    "keeping bees",
    "how vaccines are tested",
    "why the seasons change",
    "planning a small garden",
)
READERS = ("a class of twelve-year-olds", "a retired engineer", "visitors to a museum", "a new colleague")
WISHES = (
    "Begin with an example from everyday life, and come back to it at the end.",
    "Explain every technical word when you first use it, in plain language.",
    "Mention one mistake that people often make, and say why it is tempting.",
    "Write in full paragraphs, with no lists, and keep a calm and friendly tone.",
    "Say what is still uncertain, and how somebody might go about finding out.",
    "Give a few figures where they help, but do not let them take over the text.",
    "Describe a simple experiment that the reader could try at home in an hour.",
)


def smollm_stack(folder: Path) -> dict[str, str]:
    """The variables that give sinllama_mcq SmolLM2, a grown vocabulary and two random LoRAs."""
    search = [handler("sinllama_mcq").folder, ROOT]
    variables = run_python(search[0] / "demo.py", "build_stack", folder, SMOLLM, search=search, what="The stack")
    return {"BASE_MODEL": SMOLLM, **variables}


def prose(sentences: int, seed: int = 0) -> str:
    chance = random.Random(seed)
    return " ".join(" ".join(chance.choices(WORDS.split(), k=10)).capitalize() + "." for _ in range(sentences))


def essay_question(seed: int) -> str:
    """About 120 tokens in SmolLM2's chat template, which it answers at length."""
    chance = random.Random(seed)
    task = f"Write a long article about {chance.choice(TOPICS)}, for {chance.choice(READERS)}."
    return " ".join([task, *chance.sample(WISHES, 5)])


def tone(seconds: float) -> str:
    """A 16 kHz WAV file, as base64."""
    samples = array("h", (round(8000 * math.sin(at / 6)) for at in range(round(seconds * 16_000))))
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16_000, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    return base64.b64encode(file.getvalue()).decode()

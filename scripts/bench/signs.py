"""vision_chat on SmolVLM-256M against plain transformers with its default tiling, on drawn signs and receipts."""

import argparse
import base64
import io
import random
import re
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from handlerkit.local import LocalEndpoint

from .measure import BASELINE, Timings, handler, interleave, table

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
NEW_TOKENS = 16
PLACES = ("GATE", "EXIT", "ROOM", "DOCK", "ROUTE", "PLATFORM", "LEVEL", "HALL", "PIER", "ZONE")
PAINTS = (("white", "black"), ("gold", "black"), ("darkgreen", "white"), ("navy", "white"), ("firebrick", "white"))
SHOPS = ("CORNER SHOP", "RIVER CAFE", "NORTH MARKET", "OLD BAKERY")
GOODS = ("Bread", "Milk", "Coffee", "Apples", "Rice", "Soap", "Cheese", "Tea", "Eggs", "Butter")


@dataclass
class Drawing:
    kind: str
    image: Image.Image
    question: str
    answer: str

    def body(self) -> dict[str, Any]:
        file = io.BytesIO()
        self.image.save(file, "PNG")
        inputs = {"image": base64.b64encode(file.getvalue()).decode(), "text": self.question}
        return {"inputs": inputs, "parameters": {"max_new_tokens": NEW_TOKENS}}

    def is_read_in(self, reply: str) -> bool:
        """The answer's words and numbers stand in the reply, whole and in a row."""
        return _words(self.answer) in _words(reply)


def run(args: argparse.Namespace) -> None:
    drawn = drawings(args.pictures)
    greedy = {"BASE_MODEL": SMOLVLM, "TEMPERATURE": "0"}
    with (
        LocalEndpoint(BASELINE, variables={"BASELINE": "chat", "BASE_MODEL": SMOLVLM}) as plain,
        LocalEndpoint(handler("vision_chat"), variables=greedy) as ours,
        LocalEndpoint(handler("vision_chat"), variables={**greedy, "IMAGE_SPLITTING": "fit"}) as fit,
    ):
        sides = interleave({"Plain": plain, "Ours": ours, "Ours, fit": fit}, [each.body() for each in drawn])
    rows = []
    for name, side in sides.items():
        scores = [_score(kind, drawn, side) for kind in ("sign", "receipt")]
        rows.append([name, *scores, f"{side.mean:.2f} s", f"{sides['Plain'].mean / side.mean:.1f}x"])
    table(("Side", "Signs read", "Receipts read", "Mean time", "Speed"), rows)


def drawings(count: int, seed: int = 0) -> list[Drawing]:
    """Signs and receipts in turn, up to 512 pixels a side. A smaller `count` gives the first of the same ones."""
    chance = random.Random(seed)
    kinds = (_sign, _receipt)
    return [kinds[index % 2](chance) for index in range(count)]


def _sign(chance: random.Random) -> Drawing:
    text = f"{chance.choice(PLACES)} {chance.randint(2, 999)}"
    width = chance.randint(160, 512)
    height = round(width * chance.uniform(0.3, 0.75))
    paper, ink = chance.choice(PAINTS)
    font = ImageFont.load_default(width * chance.uniform(0.6, 1.2) / len(text))
    image = Image.new("RGB", (width, height), paper)
    pen = ImageDraw.Draw(image)
    pen.rounded_rectangle((4, 4, width - 5, height - 5), radius=8, outline=ink, width=3)
    pen.text((width / 2, height / 2), text, fill=ink, font=font, anchor="mm")
    return Drawing("sign", image, "What does the sign say? Answer briefly.", text)


def _receipt(chance: random.Random) -> Drawing:
    """It asks for the total or for one price, which must be told from the other numbers."""
    cents = {name: chance.randint(50, 1999) for name in chance.sample(GOODS, chance.randint(3, 8))}
    cents["TOTAL"] = sum(cents.values())
    prices = {name: f"{amount / 100:.2f}" for name, amount in cents.items()}
    size = chance.randint(12, 24)
    line = round(size * 1.6)
    width = size * chance.randint(13, 18)
    font = ImageFont.load_default(size)
    image = Image.new("RGB", (width, line * (len(prices) + 4)), "ivory")
    pen = ImageDraw.Draw(image)
    pen.text((width / 2, line), chance.choice(SHOPS), fill="black", font=font, anchor="mm")
    for row, (name, price) in enumerate(prices.items(), start=3):
        pen.text((size, row * line), name, fill="black", font=font, anchor="lm")
        pen.text((width - size, row * line), price, fill="black", font=font, anchor="rm")
    if chance.random() < 0.5:
        return Drawing("receipt", image, "What is the total? Answer briefly.", prices["TOTAL"])
    name = chance.choice(list(prices)[:-1])
    return Drawing("receipt", image, f"What is the price of {name}? Answer briefly.", prices[name])


def _words(text: str) -> str:
    found = re.findall(r"[A-Z]+|\d+(?:\.\d+)?", text.upper())
    return f" {' '.join(found)} "


def _score(kind: str, drawn: list[Drawing], side: Timings) -> str:
    marks = []
    for drawing, reply in zip(drawn, side.replies, strict=True):
        if drawing.kind == kind:
            marks.append(drawing.is_read_in(reply["generated_text"]))
    return f"{sum(marks)} of {len(marks)}"

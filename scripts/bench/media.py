"""vision_chat on SmolVLM-256M and audio_flamingo on its tiny stand-in, greedy, against plain float32 transformers."""

import argparse

from handlerkit.local import LocalEndpoint
from handlerkit.workspace.environment import demo_variables

from .measure import BASELINE, example, handler, interleave, peak_mb, table
from .samples import tone

ROUNDS = {"vision_chat": 5, "audio_flamingo": 200}


def run(args: argparse.Namespace) -> None:
    requests = {
        "vision_chat": example("vision_chat")["inputs"],
        "audio_flamingo": {"audio_base64": tone(10), "prompt": "Describe it.", "think_mode": False},
    }
    table(
        ("Handler", "Plain", "Ours", "Speed", "Same text", "Plain peak", "Our peak"),
        map(_row, requests, requests.values()),
    )


def _row(name: str, inputs: object) -> list[str]:
    model = {"BASE_MODEL": demo_variables(handler(name))["BASE_MODEL"]}  # Alone, so each side tiles as by default.
    with (
        LocalEndpoint(BASELINE, variables={"BASELINE": "chat", **model}) as plain,
        LocalEndpoint(handler(name), variables={"TEMPERATURE": "0", **model}) as ours,
    ):
        body = {"inputs": inputs, "parameters": {"max_new_tokens": 32}}
        theirs, mine = interleave({"plain": plain, "ours": ours}, [body] * ROUNDS[name]).values()
        same = theirs.replies[0]["generated_text"] == mine.replies[0]["generated_text"]
        times = [f"{side.median * 1000:,.0f} ms" for side in (theirs, mine)]
        peaks = [f"{peak_mb(endpoint.child.pid):,.0f} MB" for endpoint in (plain, ours)]
    return [name, *times, f"{theirs.median / mine.median:.2f}x", "yes" if same else "no", *peaks]

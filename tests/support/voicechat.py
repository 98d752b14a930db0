"""nemotron_voicechat in this process, with heads that follow a script. Random weights never call a tool.

As a program, it is a second replica: it reads `{"variables", "script", "body"}` and writes the reply and the trace.
"""

import json
import os
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

from support import ROOT, import_file

FOLDER = ROOT / "handlers/nemotron_voicechat"
BOS, EOS, PAD, START, END = 1, 2, 12, 20, 21
WORD = "word"  # In a script: whichever word the model likes best, so that its state still matters.


def start(variables, repo=""):
    """An `EndpointHandler`, leaving no module called `model` behind for other handlers' tests to trip over."""
    sys.modules["model"] = import_file(FOLDER / "model.py")
    try:
        with mock.patch.dict(os.environ, variables), mock.patch.object(sys, "path", list(sys.path)):
            return import_file(FOLDER / "handler.py").EndpointHandler(repo)
    finally:
        del sys.modules["model"]


@contextmanager
def steered(endpoint, script):
    """`script` lists the id of each frame for "text" and for "function". After a list's end, it is the pad.

    Under "caller", if it is there, it maps frames to the piece that the recogniser writes in them.
    Yields a list that fills with a sum of each frame's scores, which shows any difference in the model's state.
    """
    from voice.hearing import Ear

    parts, now, trace = endpoint.model.parts, {}, []
    encode = Ear.encode

    def counted(ear):
        now.update(frame=ear.frames, piece=script.get("caller", {}).get(ear.frames))
        return encode(ear)

    def dictate(head, hidden, scores):
        piece = now.pop("piece", None)
        scores[..., parts.stt.rnnt_joint.vocabulary.index(piece.replace(" ", "\u2581")) if piece else -1] = 1e4

    def follow(ids):
        def hook(head, hidden, scores):
            trace.append(scores.double().sum().item())
            wanted = ids[now["frame"]] if now["frame"] < len(ids) else PAD
            if wanted == WORD:
                scores[0, [BOS, EOS, PAD]] = -1e4
            else:
                scores[0, wanted] = 1e4

        return hook

    with ExitStack() as cleanup:
        cleanup.enter_context(mock.patch.object(Ear, "encode", counted))
        if "caller" in script:
            cleanup.enter_context(parts.stt.rnnt_joint.joint_net.register_forward_hook(dictate))
        for channel, head in (("text", parts.stt.lm_head), ("function", parts.stt.function_head)):
            cleanup.enter_context(head.register_forward_hook(follow(script.get(channel, []))))
        yield trace


if __name__ == "__main__":
    order = json.load(sys.stdin)
    replica = start(order["variables"])
    with steered(replica, order["script"]) as trace:
        Path(sys.argv[1]).write_text(json.dumps([replica(order["body"]), trace]))

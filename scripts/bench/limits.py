"""16 one-sentence replies at once, asked for with a low `max_tokens` and with a high one."""

import argparse

from .clients import CLIENTS, Ask, same_texts
from .measure import against, scaled, table
from .samples import SENTENCE_ENDS, question
from .servers import ONNX_RUNTIME
from .throughput import describe, together

LIMITS = (64, 7000)


def run(args: argparse.Namespace) -> None:
    questions = [question(number) for number in range(scaled(CLIENTS, args.size))]
    work = {f"`max_tokens={limit}`": [Ask(text, limit, stop=SENTENCE_ENDS) for text in questions] for limit in LIMITS}
    rows = []
    for name, server in args.fleet.chat(args.engine or ONNX_RUNTIME).items():
        low, high = together({limit: (server.write, asks) for limit, asks in work.items()}, args.rounds).values()
        rows.append((name, f"{low.rate:.1f}", against(high.rate, low.rate), same_texts(high.replies, low.replies)))
    table(("Tokens a second", *work, "Same text"), rows)
    describe(high.replies)

"""16 clients on four and on 32 attached rank-16 adapters, against one merged adapter."""

import argparse
import itertools
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from handlerkit import output

from .clients import CLIENTS, Ask, same_texts
from .loras import Loras
from .measure import against, scaled, table
from .samples import story
from .servers import ENGINES, chat_server, label, start
from .throughput import describe, together

FEW, MANY, NEW_TOKENS = 4, 32, 32
MERGED = "One merged"


def run(args: argparse.Namespace) -> None:
    stories = [Ask(story(number), scaled(NEW_TOKENS, args.size)) for number in range(scaled(CLIENTS, args.size))]
    attached = {f"{count} attached": count for count in (FEW, max(FEW + 1, scaled(MANY, args.size)))}
    with tempfile.TemporaryDirectory() as folder:
        loras = Loras(Path(folder), max(attached.values()))
        starters, work = {MERGED: loras.starter(1, merge=True)}, {MERGED: stories}
        for name, count in attached.items():
            starters[name] = loras.starter(count)
            newest_first = itertools.cycle(reversed(loras.names[:count]))
            work[name] = [replace(ask, adapter=next(newest_first)) for ask in stories]
        # The merged side's asks name no adapter, so PEFT answers those from the base.
        written = iter(loras.write([ask for asks in work.values() for ask in asks]))
        by_peft = {name: [next(written) for _ in asks] for name, asks in work.items()}

        rows = []
        for engine in args.engine or ENGINES:
            rounds = 1 if engine == "torch" else args.rounds  # It is several times slower.
            with ExitStack() as stack:
                servers = start(stack, {name: chat_server(engine, each) for name, each in starters.items()})
                speeds = together({name: (servers[name].write, work[name]) for name in work}, rounds)
            row = [label(engine), f"{speeds[MERGED].rate:.1f}"]
            for name in attached:
                row.append(against(speeds[name].rate, speeds[MERGED].rate))
                row.append(same_texts(speeds[name].replies, by_peft[name]))
            rows.append(row)

    table(("Tokens a second", MERGED, *(title for name in attached for title in (name, "Same as PEFT"))), rows)
    describe(speeds[MERGED].replies)
    for name in attached:
        output.result(f"With {name}, {same_texts(by_peft[name], by_peft[MERGED])} of PEFT's replies are the base's.\n")

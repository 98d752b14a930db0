"""Run the benchmarks, and print their tables as Markdown."""

import argparse
import importlib
import time
from pathlib import Path

from handlerkit import output

from .measure import hardware
from .servers import ENGINES, Fleet

BENCHMARKS = (
    "chat",
    "drafts",
    "stall",
    "limits",
    "turns",
    "prefix",
    "traffic",
    "adapters",
    "granite",
    "sinllama",
    "perplexity",
    "teapot",
    "media",
    "signs",
    "encoder",
    "embeddings",
    "speech",
    "voice",
    "startup",
    "tool",
    "soak",
    "scaling",
    "cuda",
)

parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
parser.add_argument("names", metavar="NAME", nargs="*", help=f"any of {', '.join(BENCHMARKS)} (default: all)")
parser.add_argument("--squad", metavar="FILE", type=Path, help="questions in SQuAD's format, to measure accuracy on")
parser.add_argument("--questions", type=int, default=200, help="how many of them to ask (default: 200)")
parser.add_argument("--llama-cpp", metavar="COMMAND", help="'llama-server -m FILE', for chat, drafts and traffic")
parser.add_argument("--infinity", metavar="PROGRAM", help="the path of infinity_emb, as a peer for embeddings")
parser.add_argument("--faster-whisper", metavar="PYTHON", help="a Python that has faster-whisper, as a peer for speech")
parser.add_argument("--engine", action="append", choices=ENGINES, help="generate on this engine; repeatable")
parser.add_argument("--size", type=float, default=1, help="scales the generation benchmarks' work; 0.1 is a smoke run")
parser.add_argument("--rounds", type=int, default=3, help="how many runs their medians are of (default: 3)")
parser.add_argument("--pictures", type=int, default=50, help="how many drawings signs reads (default: 50)")
parser.add_argument("--handler", action="append", help="limit soak and scaling to this handler; repeatable")
args = parser.parse_args()
if unknown := [name for name in args.names if name not in BENCHMARKS]:
    parser.error(f"there is no benchmark named {unknown[0]!r}")
if args.squad and not args.squad.is_file():
    parser.error(f"{args.squad} is not a file")

output.result(hardware())
with Fleet(args.llama_cpp) as args.fleet:
    for name in args.names or BENCHMARKS:
        started = time.perf_counter()
        benchmark = importlib.import_module(f"{__package__}.{name}")
        output.result(f"\n## {name}\n\n{benchmark.__doc__}\n")
        benchmark.run(args)
        output.result(f"It took {time.perf_counter() - started:.0f} s.")

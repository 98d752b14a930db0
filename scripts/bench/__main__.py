"""Run the benchmarks, and print their tables as Markdown."""

import argparse
import importlib
from pathlib import Path

from handlerkit import output

from .measure import hardware

BENCHMARKS = (
    "chat",
    "sinllama",
    "prefix",
    "perplexity",
    "teapot",
    "media",
    "signs",
    "embeddings",
    "traffic",
    "startup",
    "tool",
    "soak",
    "scaling",
    "cuda",
)

parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
parser.add_argument("names", metavar="NAME", nargs="*", help=f"any of {', '.join(BENCHMARKS)} (default: all)")
parser.add_argument("--squad", metavar="FILE", type=Path, help="questions in SQuAD's format, for teapot and perplexity")
parser.add_argument("--questions", type=int, default=200, help="how many of them to ask (default: 200)")
parser.add_argument("--requests", type=int, default=48, help="how many chat and sinllama send (default: 48)")
parser.add_argument("--peer", metavar="URL", action="append", help="an OpenAI base URL to time in chat; repeatable")
parser.add_argument("--pictures", type=int, default=50, help="how many drawings signs reads (default: 50)")
parser.add_argument("--handler", action="append", help="limit soak and scaling to this handler; repeatable")
args = parser.parse_args()
if unknown := [name for name in args.names if name not in BENCHMARKS]:
    parser.error(f"there is no benchmark named {unknown[0]!r}")
if args.squad and not args.squad.is_file():
    parser.error(f"{args.squad} is not a file")

output.result(hardware())
for name in args.names or BENCHMARKS:
    benchmark = importlib.import_module(f"{__package__}.{name}")
    output.result(f"\n## {name}\n\n{benchmark.__doc__}\n")
    benchmark.run(args)

"""Starting endpoints, timing them in turn, and reading their memory."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from tqdm import tqdm

from handlerkit import output
from handlerkit.common.machine import cpu_threads
from handlerkit.workspace import Handler, find_handler
from handlerkit.workspace.request_file import read_requests

ROOT = Path(__file__).resolve().parents[2]
BASELINE = Handler(Path(__file__).resolve().parent / "baseline")


@dataclass
class Timings:
    seconds: list[float] = field(default_factory=list)
    replies: list[Any] = field(default_factory=list)

    @property
    def mean(self) -> float:
        return statistics.mean(self.seconds)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def handler(name: str) -> Handler:
    return find_handler(name, ROOT)


def example(name: str) -> Any:
    return read_requests(handler(name).examples[0])[0].body


def interleave(
    sides: Mapping[str, Callable[[Any], Any]], work: Sequence[Any], *, warm: bool = True
) -> dict[str, Timings]:
    """Give each piece of work to every side in turn, so that a busy moment on the machine slows them all."""
    timings, order = {name: Timings() for name in sides}, list(sides)
    for side in sides.values() if warm else ():
        side(work[0])
    for piece in tqdm(work, leave=False, disable=None):
        for name in order:
            time.sleep(0.05)  # The last side's threads spin for a while before they sleep.
            started = time.perf_counter()
            timings[name].replies.append(sides[name](piece))
            timings[name].seconds.append(time.perf_counter() - started)
        order = order[1:] + order[:1]
    return timings


def scaled(count: int, size: float) -> int:
    return max(2, round(count * size))


def memory_mb(pid: int) -> float:
    return psutil.Process(pid).memory_info().rss / 1e6


def peak_mb(pid: int) -> float:
    """The most that it has held since it started or `reset_peak`. Linux only."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) * 1024 / 1e6


def reset_peak(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def against(value: float, baseline: float) -> str:
    return f"{value:.1f} ({value / baseline:.2f}x)"


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms"


def tally(outcomes: Iterable[bool]) -> str:
    listed = list(outcomes)
    return f"{sum(listed):,} of {len(listed):,}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        output.result(f"| {' | '.join(map(str, row))} |")
    output.result("")


def hardware() -> str:
    info = Path("/proc/cpuinfo").read_text()
    name = next(iter(re.findall(r"model name\s*: (.*)", info)), platform.machine())
    features = [flag for flag in ("avx2", "avx512_vnni", "avx512_bf16", "amx_int8") if flag in info.split()]
    memory = psutil.virtual_memory().total / 2**30
    return (
        f"{name} ({', '.join(features)}), {cpu_threads()} threads, {memory:.0f} GiB, Python {platform.python_version()}"
    )

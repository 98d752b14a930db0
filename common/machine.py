"""The machine that the handler was given: its CPU quota, devices and writable folders."""

import ctypes
import gc
import math
import os
import sys
import tempfile
from pathlib import Path

from . import env


def cpu_threads(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Threads to compute with. A container sees all the host's cores, but is throttled beyond its quota."""
    if (chosen := env.read("OMP_NUM_THREADS") or "").isdigit() and int(chosen):
        return int(chosen)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in files).split())
        except (OSError, ValueError):  # Absent, or "max".
            continue
        if quota > 0:
            return max(1, min(cores, math.floor(quota / period)))
    return cores


def fit_torch_threads() -> None:
    if (torch := sys.modules.get("torch")) and torch.get_num_threads() > cpu_threads():
        torch.set_num_threads(cpu_threads())


def release_memory() -> None:
    """Give back what only loading needed, such as weights since converted. glibc keeps freed blocks until asked."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def describe_devices() -> str:
    torch = sys.modules.get("torch")
    gpus = [f"cuda:{n} ({torch.cuda.get_device_name(n)})" for n in range(torch.cuda.device_count())] if torch else []
    return ", ".join([*gpus, f"cpu ({cpu_threads()} threads)"])


def cache_folder(name: str, preferred: str | None = None) -> Path:
    """A writable folder for things that can be made again. Any one place may be read-only on an endpoint."""
    home = Path(env.read("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "handlerkit"
    user = os.getuid() if hasattr(os, "getuid") else None
    shared = Path(tempfile.gettempdir()) / f"handlerkit-{user}"
    preferred = preferred or env.read("HANDLER_CACHE")
    for root in [*([Path(preferred).expanduser()] if preferred else []), home, shared]:
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if root == shared and user is not None and root.lstat().st_uid != user:
                continue  # Code is loaded from here, so another user's folder will not do.
            (root / name).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=root / name).close()
            return (root / name).absolute()
        except OSError:
            continue
    raise ValueError(f"No cache folder is writable (tried {home} and {shared}). Set HANDLER_CACHE to one that is.")

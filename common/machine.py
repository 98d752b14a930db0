"""The machine that the handler was given: its CPU quota, devices and writable folders."""

import contextlib
import ctypes
import gc
import math
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from . import env
from .errors import Fault

__all__ = ["cache_folder", "cpu_threads", "require_usable_gpu"]

_DEVICE_FILES = Path("/dev")
_OMP_PAUSE_SOFT = 1
_OUT_OF_GPU_MEMORY = (
    "CUDA error: out of memory",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED",
    "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
    "cuFFT error: CUFFT_ALLOC_FAILED",
)
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def cpu_threads(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Threads to compute with. A container sees all the host's cores, but is throttled beyond its quota."""
    chosen = env.read("OMP_NUM_THREADS") or ""
    if chosen.isdigit() and int(chosen) > 0:
        return int(chosen)
    cores = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    quota = _cpu_quota(cgroup)
    if quota is None:
        return cores
    return max(1, min(cores, math.floor(quota)))


def fit_torch_threads() -> None:
    torch = sys.modules.get("torch")
    if torch and torch.get_num_threads() > cpu_threads():
        torch.set_num_threads(cpu_threads())


def dismiss_torch_threads() -> None:
    """End the helpers that torch started for this thread, before another thread takes over the model.

    GNU OpenMP keeps helpers for each thread that has computed. Once they outnumber the cores, all of them sleep between
    operations, and a small model loses up to a fifth of its speed.
    """
    if sys.platform == "linux":
        loaded = ctypes.CDLL(None)
        if hasattr(loaded, "omp_pause_resource_all"):
            loaded.omp_pause_resource_all(_OMP_PAUSE_SOFT)


def keep_torch_to_this_thread() -> None:
    """For a thread that samples between ONNX Runtime's passes: torch's helpers would spin on the cores that those need.

    `torch.set_num_threads` would limit every thread that starts later, too.
    """
    if sys.platform == "linux":
        sys.modules["torch"].get_num_threads()  # torch sets a thread's count when it is first asked.
        loaded = ctypes.CDLL(None)
        if hasattr(loaded, "omp_set_num_threads"):
            loaded.omp_set_num_threads(1)


def require_usable_gpu(device_map: str | Mapping[str, Any] = "auto") -> None:
    """Refuse a GPU that torch cannot use, where torch itself would only warn and let the model load onto the CPU.

    Import torch first: without it there is nothing to judge.
    """
    torch = sys.modules.get("torch")
    if torch is None or _asks_for_cpu(device_map):
        return
    # With this variable, `is_available` only counts the GPUs.
    if torch.cuda.is_available() and os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") != "1":
        return
    if not _gpu_is_offered(torch):
        return
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        cause = " ".join(str(error).split())[:400]
        raise Fault(
            f"This machine has a GPU, but torch {torch.__version__} (CUDA {torch.version.cuda}) cannot use it: {cause}",
            "Update the NVIDIA driver, or use a torch built for the driver's CUDA version. To run on the CPU, set "
            'CUDA_VISIBLE_DEVICES=-1, or model.device_map = "cpu" in endpoint.toml.',
            kind="unusable-gpu",
        ) from error


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """torch and transformers make a million objects on import, which the garbage collector would walk many times."""
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def release_memory() -> None:
    """Give back what only loading needed, such as weights since converted. glibc keeps freed blocks until asked."""
    gc.collect()
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)


def free_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """Bytes that this process may still take. A container sees the host's memory, but is killed beyond its limit."""
    import psutil  # accelerate brings it, so every stack has it.

    free = psutil.virtual_memory().available
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
            free = min(free, int((cgroup / name).read_text()) - psutil.Process().memory_info().rss)
    return free


def usable_gpus() -> range:
    """Their indices. torch's own count includes those that it cannot use."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_available():
        return range(0)
    return range(torch.cuda.device_count())


def gpu_failure() -> str | None:
    """After a failed assertion or a bad address in a kernel, every CUDA call fails until the process ends."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    try:
        for index in usable_gpus():
            torch.cuda.synchronize(index)
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None


def is_out_of_gpu_memory(error: BaseException) -> bool:
    """Only torch's allocator has an error class for that. The driver's and its libraries' say it in their message."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(error, RuntimeError):
        return False
    return isinstance(error, torch.cuda.OutOfMemoryError) or str(error).startswith(_OUT_OF_GPU_MEMORY)


def describe_devices() -> str:
    gpus = [f"cuda:{index} ({sys.modules['torch'].cuda.get_device_name(index)})" for index in usable_gpus()]
    return ", ".join([*gpus, f"cpu ({cpu_threads()} threads)"])


def cache_folder(name: str, preferred: str | None = None) -> Path:
    """A writable folder for things that can be made again. Any one place may be read-only on an endpoint."""
    home = Path(env.read("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "handlerkit"
    user = os.getuid() if hasattr(os, "getuid") else None
    shared = Path(tempfile.gettempdir()) / f"handlerkit-{user}"
    roots = [home, shared]
    preferred = preferred or env.read("HANDLER_CACHE")
    if preferred:
        roots.insert(0, Path(preferred).expanduser())
    for root in roots:
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            if root == shared and user is not None and root.lstat().st_uid != user:
                continue  # Code is loaded from here, so another user's folder will not do.
            (root / name).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=root / name).close()
            return (root / name).absolute()
        except OSError:
            continue
    problem = f"No cache folder is writable (tried {home} and {shared})."
    raise Fault(problem, "Set HANDLER_CACHE to one that is.", kind="no-cache")


def _cpu_quota(cgroup: Path) -> float | None:
    """In cores. Version 2 of cgroups keeps the quota and the period in one file, and version 1 in two."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            text = " ".join((cgroup / name).read_text() for name in files)
            quota, period = map(int, text.split())
        except (OSError, ValueError):  # Absent, or "max".
            continue
        if quota > 0:
            return quota / period
    return None


def _asks_for_cpu(device_map: str | Mapping[str, Any]) -> bool:
    if isinstance(device_map, str):
        return device_map == "cpu"
    return all(device in ("cpu", "disk") for device in device_map.values())


def _gpu_is_offered(torch: Any) -> bool:
    """Whether there is a GPU that this build of torch is meant for, and that CUDA_VISIBLE_DEVICES does not hide."""
    if torch.cuda.device_count() > 0:  # It asks NVML, which answers under a driver that is too old for CUDA.
        return True
    if torch.version.cuda is None:
        return False
    # NVML fails too when the driver's library and kernel module differ, and torch does not ask it about MIG devices.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    return visible.startswith(("0", "GPU-", "MIG-")) and any(_DEVICE_FILES.glob("nvidia[0-9]*"))

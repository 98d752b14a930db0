import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from common import machine
from common.errors import Fault
from support import ROOT, write_files


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cpu.max": "400000 100000\n"}, 4),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "250000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({}, 64),
    ],
)
def test_threads_follow_the_quota_on_a_large_host(tmp_path, monkeypatch, files, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert machine.cpu_threads(write_files(tmp_path, files)) == threads


def test_an_unusable_cache_folder_is_passed_over(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    assert machine.cache_folder("x", str(tmp_path / "file/cache")) == tmp_path / "home/handlerkit/x"


class TestGpu:
    """torch as it answers under an old driver: NVML counts the GPU, and CUDA does not start."""

    @pytest.fixture
    def arrange(self, monkeypatch, tmp_path):
        def start_cuda():
            raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

        def run(counted=1, build="12.4", available=False, nodes=("nvidia0",), **variables):
            cuda = SimpleNamespace(is_available=lambda: available, device_count=lambda: counted, init=start_cuda)
            torch = SimpleNamespace(__version__="2.5.1", version=SimpleNamespace(cuda=build), cuda=cuda)
            monkeypatch.setitem(sys.modules, "torch", torch)
            monkeypatch.setattr(machine, "_DEVICE_FILES", write_files(tmp_path, dict.fromkeys(nodes, "")))
            monkeypatch.setattr(os, "environ", variables)

        return run

    @pytest.mark.parametrize(
        ("state", "device_map"),
        [
            ({}, "auto"),
            ({}, {"model": 0, "lm_head": "cpu"}),
            ({"counted": 0}, "auto"),  # NVML is broken too.
            ({"counted": 0, "CUDA_VISIBLE_DEVICES": "MIG-1f"}, "auto"),
            ({"available": True, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}, "cuda"),
        ],
    )
    def test_one_that_torch_cannot_use_is_refused(self, arrange, state, device_map):
        arrange(**state)
        with pytest.raises(Fault, match="11040") as caught:
            machine.require_usable_gpu(device_map)
        assert caught.value.kind == "unusable-gpu"

    @pytest.mark.parametrize(
        ("state", "device_map"),
        [
            ({"counted": 0, "build": None}, "auto"),
            ({"counted": 0, "nodes": ["nvidiactl"]}, "auto"),
            ({"counted": 0, "CUDA_VISIBLE_DEVICES": ""}, "auto"),
            ({"counted": 0, "CUDA_VISIBLE_DEVICES": "-1"}, "auto"),
            ({}, "cpu"),
            ({}, {"": "cpu"}),
        ],
    )
    def test_a_choice_of_the_cpu_starts(self, arrange, state, device_map):
        arrange(**state)
        machine.require_usable_gpu(device_map)
        assert machine.describe_devices().startswith("cpu")

    def test_one_that_works_starts(self, arrange):
        arrange(available=True)
        machine.require_usable_gpu()
        assert list(machine.usable_gpus()) == [0]


@pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP, and /proc")
@pytest.mark.slow
def test_torchs_helper_threads_are_dismissed_and_come_back_when_needed():
    program = """
import os, time, torch
from common import machine
def threads_after(work):
    work()
    time.sleep(0.2)
    return len(os.listdir("/proc/self/task"))
torch.set_num_threads(3)
def compute():
    assert torch.ones(10**6).sum() == 10**6
busy = threads_after(compute)
print(busy - threads_after(machine.dismiss_torch_threads), busy - threads_after(compute))
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["2", "0"]

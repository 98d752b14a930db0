"""`handlerkit install`, with the real uv, in an environment of its own."""

import subprocess
import sys
import sysconfig

import pytest

from handlerkit.workspace.environment import install_command
from support import write_files


@pytest.mark.parametrize(("torch", "chosen"), [("torch>=2", False), ("torch>=99", True), ("torchvision", True)])
def test_a_torch_that_is_needed_is_the_build_that_suits_the_machine(torch, chosen):
    assert install_command([torch, "peft"]).endswith("--torch-backend auto") == chosen


def test_it_installs_what_every_handler_needs_once(root, publish, tmp_path):
    for name in ("one", "two"):
        publish(name, "1.0")
        write_files(root / "handlers" / name, {"endpoint.toml": f'runtime.packages = ["{name}"]'})
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "lent.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    command = [tmp_path / "venv/bin/python", "-P", "-m", "handlerkit", "install"]

    first, second = (subprocess.run(command, capture_output=True, text=True, check=False) for _ in range(2))

    assert first.returncode == 0 and (packages / "one.py").is_file() and (packages / "two.py").is_file(), first.stderr
    assert "installed already" in second.stderr

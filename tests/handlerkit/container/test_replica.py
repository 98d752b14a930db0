"""The replica as uv builds it, from small packages. tests/container builds the real one."""

import subprocess

import pytest

from handlerkit.container import replica
from handlerkit.container.replica import create_layer, install_requirements
from handlerkit.errors import Failure
from support import write_files


@pytest.fixture
def build(publish, tmp_path, monkeypatch):
    monkeypatch.setenv("HANDLER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(replica.shutil, "which", lambda _: None)
    publish("small", "1.0", "nvidia-cublas")
    publish("small", "2.0")
    return lambda **versions: replica._cached("a test's", {k.replace("_", "-"): v for k, v in versions.items()})


def version_in(environment):
    return subprocess.check_output([environment.python, "-Ic", "import small; print(small.VERSION)"], text=True).strip()


def test_it_is_built_once_without_the_gpus_packages(build, capfd):
    assert version_in(build(small="1.0", nvidia_cublas="12")) == "1.0"
    build(small="1.0", nvidia_cublas="12")
    assert capfd.readouterr().err.count("Building") == 1


def test_uv_is_told_to_take_torch_for_the_cpu(build, monkeypatch):
    commands = []
    monkeypatch.setattr(replica, "_run", lambda *command: commands.append(" ".join(map(str, command))))
    monkeypatch.setattr(replica.Path, "touch", lambda _: None)
    build(torch="2.5.1")
    assert "--no-deps" in commands[-1] and "--torch-backend cpu" in commands[-1]


def test_a_failed_build_is_not_taken_for_a_whole_one(build, publish):
    with pytest.raises(Failure) as failure:
        build(small="3.0")
    assert failure.value.kind == "replica"
    publish("small", "3.0")
    assert version_in(build(small="3.0")) == "3.0"


def test_a_layer_leaves_the_replica_as_it_was(build, tmp_path):
    base = build(small="1.0", nvidia_cublas="12")
    (base.packages / "pip").symlink_to(__import__("pip").__path__[0])
    layer = create_layer(base, tmp_path / "a layer")
    write_files(tmp_path, {"requirements.txt": "small==2.0\nnvidia-cublas"})
    install_requirements(layer, tmp_path / "requirements.txt")
    assert (version_in(layer), version_in(base)) == ("2.0", "1.0")

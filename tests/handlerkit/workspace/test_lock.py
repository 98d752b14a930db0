import json

import pytest

from handlerkit.cli import main
from handlerkit.common.hosting.runtime import read_lock
from handlerkit.container.resolver import parse_pins
from handlerkit.workspace import Handler, all_handlers
from handlerkit.workspace.lock import runtime_recipe
from support import ROOT, write_files

ENDPOINT = "from common.endpoint import Endpoint\nclass EndpointHandler(Endpoint):\n    def load(self, s): import lib\n"


@pytest.fixture
def lock(tmp_path, publish):
    for version in ("2.5.1", "2.9.0"):
        publish("torch", version, "nvidia-cublas", "shared")
    for name, version in [("nvidia-cublas", "12"), ("shared", "1"), ("numpy", "1.26.4"), ("numpy", "2.3.0")]:
        publish(name, version)
    publish("lib", "1.0", "torch>=2", "shared", "numpy")
    publish("lib", "2.0", "torch>=2.6", "shared", "numpy")

    def run(*packages, flags=(), exit_code=0):
        manifest = f"[runtime]\npackages = {json.dumps(packages)}"
        write_files(run.folder, {"handler.py": ENDPOINT, "endpoint.toml": manifest})
        assert main(["lock", str(run.folder), *flags]) == exit_code
        if not exit_code:
            header, body = read_lock(run.folder)
            return header, {name: pin.version for name, pin in parse_pins(body).items()}
        return None

    run.folder = tmp_path / "mine"
    run.path = run.folder / "runtime.lock"
    return run


def test_leaves_torch_cuda_and_numpy_to_the_host(lock):
    header, pins = lock("torch>=2.5.1", "lib", "colorama; sys_platform == 'win32'")
    assert pins == {"lib": "1.0", "shared": "1"}
    assert (header["host"], header["hide"]) == ("numpy torch", "")
    assert lock.path.read_text().count("--hash=sha256:") == 2
    assert "://" not in lock.path.read_text()


def test_the_containers_build_of_torch_is_left_to_the_host(lock):
    header, pins = lock("torch==2.5.1+cu124", "lib")
    assert (header["host"], pins) == ("numpy torch", {"lib": "1.0", "shared": "1"})
    assert main(["check", str(lock.folder), "--offline"]) == 0


@pytest.mark.parametrize("packages", [("torch>=2.6", "lib"), ("lib>=2",)])
def test_names_its_own_torch_when_the_containers_will_not_do(lock, packages):
    header, pins = lock(*packages)
    assert (pins["torch"], pins["nvidia-cublas"], header["host"]) == ("2.9.0", "12", "")
    assert {"torchvision", "torchaudio"} <= set(header["hide"].split())


def test_its_own_numpy_hides_what_was_built_for_the_hosts(lock):
    header, pins = lock("lib", "numpy>=2")
    assert (pins["numpy"], header["host"], header["hide"]) == ("2.3.0", "torch", "librosa numba scipy sklearn")


def test_keeps_its_versions_until_told_to_upgrade(lock, publish):
    lock("lib")
    before = lock.path.read_bytes()
    publish("shared", "2")
    lock("lib")
    assert lock.path.read_bytes() == before
    assert lock("lib", flags=["--upgrade"])[1]["shared"] == "2"


@pytest.mark.parametrize("ending", ["", "0" * 19 + "\n"], ids=["cut in a hash", "a wrong hash"])
def test_a_damaged_lock_keeps_its_versions_and_gets_its_hashes_again(lock, publish, ending):
    lock("lib")
    before = lock.path.read_text()
    publish("shared", "2")
    lock.path.write_text(before[:-20] + ending)
    lock("lib")
    assert lock.path.read_text() == before


@pytest.mark.parametrize(
    ("package", "words"), [("lib==7", "lib==7"), ("lib=1", "not a requirement"), ("a @ https://a.invalid", "address")]
)
def test_a_failure_keeps_the_old_lock(lock, capsys, package, words):
    lock("lib")
    before = lock.path.read_bytes()
    lock(package, exit_code=1)
    assert words in capsys.readouterr().err
    assert lock.path.read_bytes() == before


def test_a_newer_format_is_not_overwritten_but_a_damaged_lock_is(lock, capsys):
    write_files(lock.folder, {"runtime.lock": "# format: 2\n"})
    lock("lib", exit_code=1)
    assert "Upgrade handlerkit" in capsys.readouterr().err
    lock.path.write_text("<<<<<<< HEAD\n")
    assert lock("lib")[1]["lib"] == "1.0"


def test_check_fails_on_a_stale_lock_and_not_on_a_harmless_edit(lock, check):
    def problems(**files):
        return " ".join(each.problem for each in check(files={"handler.py": ENDPOINT, **files}))

    lock("lib", "shared>=1")
    text = lock.path.read_text()
    lock.path.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode() + b"\r\n")
    assert problems(**{"endpoint.toml": 'summary = "new"\n[runtime]\npackages = ["Shared >= 1", "lib"]'}) == ""
    assert "was edited" in problems(**{"runtime.lock": text.replace("lib==1.0", "lib==2.0")})
    assert "has changed" in problems(**{"runtime.lock": text, "endpoint.toml": '[runtime]\npackages = ["lib"]'})
    lock.path.unlink()
    assert problems() == "The lock is missing."


def test_handler_py_itself_cannot_import_what_only_the_lock_has(lock, check):
    lock("lib")
    [finding] = check(files={"handler.py": f"import lib\n{ENDPOINT}"})
    assert (finding.place, finding.severity) == ("handler.py:1", "error")
    assert "server's process" in finding.problem


def test_reads_format_1(tmp_path):
    sample = """\
    # Written by `handlerkit lock` from runtime.packages in endpoint.toml.
    # format: 1
    # python: 3.11
    # host: numpy torch
    # hide:
    # inputs: 0000000000000000
    # checksum: 0000000000000000
    mdurl==0.1.2 \\
        --hash=sha256:84008a41e51615a49fc9966191ff91509e3c40b939176e643fd50a5c2196b8f8
    """
    header, body = read_lock(write_files(tmp_path, {"runtime.lock": sample}))
    assert (header["host"], parse_pins(body)["mdurl"].version) == ("numpy torch", "0.1.2")
    assert "has changed" in runtime_recipe(Handler(tmp_path)).staleness()


@pytest.mark.parametrize("handler", all_handlers(ROOT), ids=lambda handler: handler.name)
def test_the_committed_locks_are_current(handler):
    assert runtime_recipe(handler).staleness() is None

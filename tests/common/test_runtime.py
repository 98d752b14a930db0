"""`runtime.install`, with the real uv and pip."""

import hashlib
import io
import os
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import pytest

from handlerkit.common.hosting import runtime
from support import write_files


@pytest.fixture
def install(tmp_path):
    def run(*files, header=""):
        pins = "".join(
            f"{'=='.join(file.name.removesuffix('.tar.gz').split('-')[:2])} "
            f"--hash=sha256:{hashlib.sha256(file.read_bytes()).hexdigest()}\n"
            for file in files
        )
        if not run.lock.exists() or files or header:
            write_files(run.lock.parent, {"runtime.lock": f"# format: 1\n{header}\n{pins}"})
        return runtime.install(run.lock.parent, str(tmp_path / "cache"))

    run.lock = tmp_path / "mine/runtime.lock"
    run.folders = lambda: [path for path in (tmp_path / "cache/runtime").iterdir() if path.is_dir()]
    return run


def python(packages, code):
    environ = {**os.environ, "PYTHONPATH": str(packages)}
    return subprocess.check_output([sys.executable, "-c", code], env=environ, text=True).strip()


@pytest.mark.parametrize("installer", ["uv", "pip", pytest.param("pip that venv brings", marks=pytest.mark.slow)])
def test_the_child_sees_the_lock_first_and_the_host_is_unchanged(install, publish, monkeypatch, installer):
    if installer != "uv":
        monkeypatch.setattr(runtime, "_is_installed", lambda package: package == installer)
        monkeypatch.setenv("PATH", "")
    packages = install(publish("tqdm", "0.1", "never-installed"))

    assert python(packages, "import tqdm; print(tqdm.VERSION)") == "0.1"
    assert next(packages.glob("*.dist-info/INSTALLER")).read_text().strip() == installer.split()[0]
    assert python("", "import tqdm; print(hasattr(tqdm, 'VERSION'))") == "False"
    assert os.listdir(install.lock.parent) == ["runtime.lock"]


def test_is_cached_by_the_locks_content(install, publish):
    wheel = publish("lib", "1.0")
    first = install(wheel)
    wheel.unlink()
    install.lock.write_bytes(install.lock.read_bytes().replace(b"\n", b"\r\n"))
    assert install() == first
    assert install(publish("lib", "2.0")) != first


def test_pth_files_work_and_hidden_modules_look_absent(install, publish):
    wheel = publish("lib", "1.0", files={"lib.pth": "deeper\n", "deeper/found.py": ""})
    code = "import found, importlib.util as u; print(u.find_spec('yaml'), bool(u.find_spec('tqdm')))"
    assert python(install(wheel, header="# hide: yaml"), code) == "None True"


@pytest.mark.parametrize(("module", "package"), [("tqdm", "tqdm"), ("sklearn", "scikit-learn")])
def test_a_hidden_module_has_no_version(install, publish, module, package):
    code = f"from importlib import metadata as m; print(list(m.distributions(name={package!r})), m.version('lib'))"
    assert metadata.version(package)
    assert python(install(publish("lib", "1.0"), header=f"# hide: {module}"), code) == "[] 1.0"


BACKEND = """
import shutil
def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    shutil.copy("built-1.0-py3-none-any.whl", wheel_directory)
    return "built-1.0-py3-none-any.whl"
"""


def test_a_package_with_only_an_sdist_is_built(install, publish):
    wheel = publish("built", "1.0")
    files = {
        "pyproject.toml": b'[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]',
        "backend.py": BACKEND.encode(),
        wheel.name: wheel.read_bytes(),
    }
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"built-1.0/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    (wheel.parent / "index.html").unlink()
    sdist = publish.release("built", "built-1.0.tar.gz", data.getvalue())
    assert python(install(sdist), "import built; print(built.VERSION)") == "1.0"


def test_a_wrong_hash_stops_with_the_installers_reason_and_leaves_nothing(install, publish):
    publish("lib", "1.0")
    write_files(install.lock.parent, {"runtime.lock": f"# format: 1\nlib==1.0 --hash=sha256:{'0' * 64}\n"})
    with pytest.raises(RuntimeError, match=r"(?s)could not be installed.*Hash mismatch"):
        install()
    assert install.folders() == []


def test_half_finished_installs_are_replaced(install, publish):
    packages = install(publish("lib", "1.0"))
    write_files(packages.with_name(f"{packages.name}-killed"), {"packages/lib.py": "raise SystemExit(1)"})
    (packages / "sitecustomize.py").unlink()
    (packages / "lib.py").unlink()
    assert python(install(), "import lib; print(lib.VERSION)") == "1.0"
    assert install.folders() == [packages]


def overwrite(path):
    """Keeps the size and the modification time."""
    before = path.stat()
    path.write_bytes(b"?" * before.st_size)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("damage", [os.unlink, overwrite, lambda path: path.write_text("")])
def test_a_lost_or_damaged_file_is_rebuilt(install, publish, damage, tmp_path, monkeypatch):
    monkeypatch.delenv("UV_NO_CACHE")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    packages = install(publish("lib", "1.0"))
    damage(packages / "lib.py")
    assert python(install(), "import lib; print(lib.VERSION)") == "1.0"
    assert install.folders() == [packages]


def test_damaged_bytecode_is_dropped(install, publish, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.delenv("PYTHONPYCACHEPREFIX", raising=False)
    packages = install(publish("lib", "1.0"))
    python(packages, "import lib")
    (compiled,) = packages.glob("__pycache__/lib.*.pyc")
    compiled.write_bytes(compiled.read_bytes()[:30])
    assert python(install(), "import lib; print(lib.VERSION)") == "1.0"


def test_a_warm_start_reads_only_the_files_that_were_touched(install, publish, monkeypatch):
    wheel = publish("lib", "1.0")
    packages = install(wheel)
    wheel.unlink()  # So a rebuild would fail.
    read, real = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, kind: read.append(file.name) or real(file, kind))
    install()
    os.utime(packages / "lib.py", (0, 0))
    install()
    install()
    assert read == [str(packages / "lib.py")]


def test_concurrent_starts_install_once(install, publish, caplog):
    wheel = publish("lib", "1.0")
    pin = f"lib==1.0 --hash=sha256:{hashlib.sha256(wheel.read_bytes()).hexdigest()}"
    write_files(install.lock.parent, {"runtime.lock": f"# format: 1\n{pin}\n"})
    with caplog.at_level("INFO", "handlerkit"), ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: (install() / "lib.py").is_file(), range(4))) == [True] * 4
    assert caplog.text.count("Installing") == 1


def test_starts_when_no_usual_cache_can_be_written(install, publish, tmp_path, monkeypatch):
    (tmp_path / "cache").touch()  # A file in a folder's place stops root too.
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("UV_NO_CACHE")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert python(install(publish("lib", "1.0")), "import lib; print(lib.VERSION)") == "1.0"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "handlerkit lock"),
        ("lib==1.0", "handlerkit lock"),
        ("# format: 2", "Upgrade handlerkit"),
        ("# format: 1\n# host: not-here", "takes not-here from the host"),
    ],
)
def test_refuses(tmp_path, text, words):
    with pytest.raises((ValueError, RuntimeError), match=words):
        runtime.install(write_files(tmp_path, {"runtime.lock": text} if text else {}), str(tmp_path / "cache"))

"""Fixtures that tests in several folders use."""

import hashlib
import io
import textwrap
import zipfile

import pytest

from handlerkit.checks import check_handler
from handlerkit.checks.packages import install
from handlerkit.workspace import Handler
from support import write_files

HANDLER = """
class EndpointHandler:
    def __init__(self, path=""):
        self.path = path

    def __call__(self, data):
        return data["inputs"]
"""


@pytest.fixture
def check(tmp_path):
    """Check a folder of files. `code` stands from line 1 of a working handler.py, and None leaves a file out."""

    def run(code="", files=None, *, offline=True, **options):
        files = {"handler.py": textwrap.dedent(code).lstrip("\n") + HANDLER, **(files or {})}
        folder = write_files(tmp_path / "mine", {name: text for name, text in files.items() if text is not None})
        return check_handler(Handler(folder), offline=offline, **options)

    return run


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Put real wheels in a folder that uv and pip take for their only index."""
    index = tmp_path / "index"
    index.mkdir()
    for name in ("UV_DEFAULT_INDEX", "PIP_INDEX_URL"):
        monkeypatch.setenv(name, index.as_uri())
    monkeypatch.setenv("UV_NO_CACHE", "1")
    install._resolve_once.cache_clear()

    def add(name, version, *requires, files=None):
        stem = f"{name.replace('-', '_')}-{version}"
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        contents = {
            f"{name.replace('-', '_')}.py": f"VERSION = {version!r}\n",
            f"{stem}.dist-info/METADATA": metadata + "".join(f"Requires-Dist: {each}\n" for each in requires),
            f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            **(files or {}),
        }
        contents[f"{stem}.dist-info/RECORD"] = "".join(f"{path},,\n" for path in contents)
        with zipfile.ZipFile(data := io.BytesIO(), "w") as wheel:
            for path, text in contents.items():
                wheel.writestr(path, text)
        return release(name, f"{stem}-py3-none-any.whl", data.getvalue())

    def release(name, filename, data):
        write_files(index / name, {filename: data})
        with (index / name / "index.html").open("a") as page:
            page.write(f'<a href="{filename}#sha256={hashlib.sha256(data).hexdigest()}">{filename}</a>\n')
        return index / name / filename

    add.release = release
    yield add
    install._resolve_once.cache_clear()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Handlers take a GPU where there is one, so the CPU case hides it."""
    if request.param == "cpu":
        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
        monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    return request.param

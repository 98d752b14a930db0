"""The tool outside its checkout, in environments that have no torch."""

import json
import shutil
import subprocess
import sys
import zipfile

import pytest

from handlerkit.workspace.packaged import own_wheel
from support import ROOT
from support.hub import Hub
from support.installs import (
    build_wheel,
    commit_all,
    copy_source,
    lend_packages,
    outside_environ,
    run,
    seed_starter_model,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def hub():
    with Hub() as hub:
        seed_starter_model(hub)
        yield hub


def install(venv, source):
    run(sys.executable, "-m", "uv", "venv", "--python", sys.executable, venv)
    run(sys.executable, "-m", "uv", "pip", "install", "--python", venv / "bin/python", source)
    return venv / "bin"


def packed(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if ".dist-info/" not in name}


def test_the_wheel_has_one_top_level_name_and_everything_that_gets_copied(wheel):
    names = packed(wheel).keys()

    assert {name.split("/")[0] for name in names} == {"handlerkit"}
    for path in [*ROOT.glob("common/**/*.py"), *ROOT.glob("handlers/*/runtime.lock")]:
        assert f"handlerkit/{path.relative_to(ROOT)}" in names
    assert "handlerkit/local/playground/static/index.html" in names


def test_a_checkout_packs_the_same_files_as_the_build(wheel, tmp_path):
    (tmp_path / "own.whl").write_bytes(own_wheel())

    assert packed(tmp_path / "own.whl").keys() == packed(wheel).keys()


@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_init_new_check_run_and_push(kind, wheel, hub, tmp_path):
    (source := tmp_path / "source").mkdir()
    if kind == "git":
        commit_all(copy_source(source))
    programs = install(tmp_path / "venv", f"git+{source.as_uri()}" if kind == "git" else shutil.copy(wheel, source))
    shutil.rmtree(source)
    assert not list(tmp_path.glob("venv/lib/*/site-packages/torch"))
    tool, name, root = programs / "handlerkit", f"from_{kind}", tmp_path / "my models"
    run(tool, "init", root, env=outside_environ())
    inside = {"cwd": root, "env": outside_environ() | hub.environ()}

    run(tool, "new", name, **inside)
    run(tool, "check", **inside)

    refused = subprocess.run([tool, "run", name], capture_output=True, text=True, check=False, **inside)
    assert refused.returncode == 1
    assert f"{programs}/python -m uv pip install 'torch>=" in refused.stderr
    with_torch = inside["env"] | {"PYTHONPATH": lend_packages(tmp_path / "lent")}
    assert "Paris" in json.loads(run(tool, "run", name, cwd=root, env=with_torch))["generated_text"]

    # As on a CI runner, which has a clone of the workspace and nothing else.
    commit_all(root)
    run("git", "clone", "--quiet", root, clone := tmp_path / "clone")
    runner = install(tmp_path / "runner", next(clone.glob(".handlerkit/*.whl")))
    inside["cwd"] = clone

    run(runner / "python", "scripts/push.py", "--create", **inside)
    assert hub.repos[f"tester/{name}"].files["common/stack.py"] == (root / "common/stack.py").read_bytes()

    run(runner / "handlerkit", "refresh", **inside)
    assert run("git", "status", "--porcelain", cwd=clone) == ""
    run(runner / "handlerkit", "new", "answers", "--from", "teapot", **inside)
    assert (clone / "handlers/answers/model.py").is_file()

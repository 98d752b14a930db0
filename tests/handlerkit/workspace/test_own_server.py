"""Choosing our server: what the bundle gains, what server.lock holds, and what `check` says about it."""

import pytest

from handlerkit.checks import check_handler
from handlerkit.checks.packages.server_lock import server_recipe
from handlerkit.cli import main
from handlerkit.common.hosting.runtime import read_lock
from handlerkit.container import CONTAINER
from handlerkit.container.resolver import parse_pins
from handlerkit.errors import Failure
from handlerkit.workspace import Handler, own_server
from handlerkit.workspace.bundle import build_bundle, build_for_publishing
from support import write_files
from support.fixtures import HANDLER

CHOSEN = '[deploy]\nserver = "handlerkit"\n'
PACKAGES = '[runtime]\npackages = ["lib"]\n'
ENDPOINT = "from common.endpoint import Endpoint\nclass EndpointHandler(Endpoint):\n    def load(self, s): import lib\n"


@pytest.fixture
def mine(tmp_path):
    def write(files):
        return Handler(write_files(tmp_path / "mine", {"handler.py": HANDLER, **files}))

    return write


def server_files(handler):
    return {name for name in build_bundle(handler).files if name.startswith(("server.py", "common/server/"))}


@pytest.mark.parametrize("manifest", ["", '[deploy]\nserver = "vllm"'])
def test_no_other_choice_ships_it(mine, manifest):
    assert server_files(mine({"handler.py": ENDPOINT, "endpoint.toml": manifest})) == set()


@pytest.mark.parametrize(
    "files",
    [{"endpoint.toml": CHOSEN}, {"endpoint.toml": '[stages.next]\ndeploy.server = "handlerkit"'}, {"server.lock": ""}],
    ids=["manifest", "stage", "lock"],
)
def test_each_way_to_choose_ships_it(mine, files):
    assert {"server.py", "common/server/boot/start.py"} <= server_files(mine(files))


def test_a_hand_written_handler_is_not_taken_for_one_that_uses_common(mine):
    bundle = build_bundle(mine({"endpoint.toml": CHOSEN}))
    assert "common/hosting/runtime.py" in bundle.files and not bundle.handler_uses("common/hosting/runtime.py")


def test_a_built_folder_is_its_own_bundle(mine, tmp_path):
    handler = mine({"server.lock": ""})
    assert main(["build", str(handler.folder), "--out", str(tmp_path / "out")]) == 0
    assert build_bundle(Handler(tmp_path / "out")).files.keys() == build_bundle(handler).files.keys()


@pytest.mark.parametrize(
    ("files", "kind"),
    [
        ({"server.py": "print('mine')"}, "name-taken"),
        ({"common.py": ""}, "name-taken"),
        ({"common/text.py": ""}, "name-taken"),
        ({"endpoint.toml": f'{CHOSEN}[bundle]\nexclude = ["server"]'}, "essential"),
        ({"endpoint.toml": f'{CHOSEN}[bundle]\nexclude = ["*.lock"]', "server.lock": ""}, "essential"),
        ({}, "lock"),
    ],
)
def test_a_bundle_that_could_not_start_is_refused(mine, files, kind):
    with pytest.raises(Failure) as failure:
        build_for_publishing(mine({"endpoint.toml": CHOSEN, **files}))
    assert failure.value.kind == kind


def test_an_excluded_server_py_gives_way(mine):
    bundle = build_bundle(mine({"server.py": "", "endpoint.toml": f'{CHOSEN}[bundle]\nexclude = ["/server.py"]'}))
    assert bundle.files["server.py"].name == "launcher.py"


def wanted(handler):
    return [str(each) for each in server_recipe(handler).wanted]


def test_a_hand_written_handler_gets_the_containers_packages_under_its_own(mine):
    found = wanted(mine({"requirements.txt": b"\xef\xbb\xbf-r more.txt\r\n", "more.txt": "Timm==1.0.9  # vision"}))
    assert found[0] == "timm==1.0.9" and {"transformers", "librosa", "scikit-learn"} <= set(found)
    assert not {"torch", "torchvision", "sympy", "kenlm", "triton"} & set(found)


def test_what_comes_from_an_address_is_named(mine):
    with pytest.raises(Failure) as failure:
        wanted(mine({"requirements.txt": "einops\ngit+https://example.invalid/acme/net.git"}))
    assert failure.value.kind == "address" and "requirements.txt:2" in failure.value.problem


@pytest.fixture
def locked(mine, publish):
    """An `Endpoint` that declares `lib`, and imports the container's einops without declaring it."""
    handler = mine({"handler.py": f"import einops\n{ENDPOINT}", "endpoint.toml": PACKAGES + CHOSEN})
    for each in server_recipe(handler).wanted:
        publish(each.name, "99")
    publish("lib", "100", "torch", "numpy")
    for name in ("torch", "numpy", "einops"):
        publish(name, CONTAINER.packages[name])
    assert main(["lock", str(handler.folder)]) == 0
    return handler


def versions(handler, name="server.lock"):
    return {name: pin.version for name, pin in parse_pins(read_lock(handler.folder, name)[1]).items()}


def test_the_lock_is_complete_over_torch_and_numpy(locked):
    found = versions(locked)
    assert (found["lib"], found["einops"], found["uvicorn"]) == ("100", CONTAINER.packages["einops"], "99")
    assert read_lock(locked.folder, "server.lock")[0]["host"] == "numpy torch"
    assert versions(locked, "runtime.lock") == {"lib": "100"}
    assert check_handler(locked, offline=True) == []


@pytest.mark.slow
def test_both_locks_keep_one_version_of_a_package(locked, publish):
    publish("lib", "101")
    (locked.folder / "server.lock").unlink()
    main(["lock", str(locked.folder)])
    assert versions(locked)["lib"] == "100"
    main(["lock", str(locked.folder), "--upgrade"])
    assert versions(locked)["lib"] == versions(locked, "runtime.lock")["lib"] == "101"


@pytest.mark.slow
def test_the_flag_locks_for_a_manifest_that_has_not_chosen(locked):
    write_files(locked.folder, {"endpoint.toml": PACKAGES})
    (locked.folder / "server.lock").unlink()
    main(["lock", str(locked.folder)])
    assert not own_server.is_chosen(locked)
    main(["lock", str(locked.folder), "--server", "handlerkit"])
    assert "server.py" in build_for_publishing(locked).files


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: (folder / "server.lock").unlink(),
        lambda folder: write_files(folder, {"server.lock": "<<<<<<< HEAD"}),
        lambda folder: write_files(folder, {"server.lock": (folder / "server.lock").read_text()[:-20]}),
        lambda folder: write_files(folder, {"requirements.txt": "einops>=0.8"}),
        lambda folder: write_files(folder, {"handler.py": ENDPOINT}),
    ],
    ids=["missing", "damaged", "cut", "requirements", "imports"],
)
@pytest.mark.slow
def test_check_gives_the_fix_for_a_lock_that_is_not_current(locked, change):
    change(locked.folder)
    [finding] = check_handler(locked, offline=True)
    assert (finding.severity, finding.place) == ("error", "server.lock") and "handlerkit lock" in finding.fix
    main(["lock", str(locked.folder)])
    assert check_handler(locked, offline=True) == []


@pytest.mark.slow
def test_a_lock_from_before_the_server_needed_pydantic_is_stale(locked, monkeypatch):
    without = [each for each in own_server.packages(locked) if "pydantic" not in each]
    with monkeypatch.context() as before:
        before.setattr(own_server, "packages", lambda handler: without)
        main(["lock", str(locked.folder)])
    [finding] = check_handler(locked, offline=True)
    assert finding.place == "server.lock" and "stale" in finding.problem and "handlerkit lock" in finding.fix
    main(["lock", str(locked.folder)])
    assert "pydantic" in versions(locked) and check_handler(locked, offline=True) == []

"""`handlerkit rehearse` on hand-written handlers, and whether `check` and its advice agree with the replica."""

import json

import pytest

from handlerkit.checks import check_handler
from handlerkit.container import moves
from handlerkit.local.rehearsal import repository, session
from handlerkit.local.rehearsal.diagnosis import Broke
from handlerkit.workspace import Handler
from support import cli, write_files
from support.hub import Hub

pytestmark = pytest.mark.container

HANDLER = """\
import json, os
class EndpointHandler:
    def __init__(self, path):
        {start}
    def __call__(self, data):
        {call}
"""
# A start costs seconds of imports, so this one takes the code to try from the request.
TRIES = HANDLER.format(start="self.path = path", call="return eval(data['inputs'], globals(), {'path': self.path})")


def handler(folder, start="pass", call="return data", **files):
    files = {name.replace("_", "."): text for name, text in files.items()}
    return write_files(folder / "mine", {"handler.py": HANDLER.format(start=start, call=call), **files})


@pytest.fixture(scope="module")
def tries(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("tries"), {"handler.py": TRIES, "data/labels.json": "[1]"})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        with session.Rehearsal(Handler(folder)) as rehearsal:
            yield lambda code: rehearsal({"inputs": code})


LOAD = "__import__('transformers').AutoModelForSeq2SeqLM.from_pretrained('google/flan-t5-small', {})"


@pytest.mark.parametrize(
    ("code", "fix"),
    [
        ("path / 'weights.pt'", "Path(path)"),
        ("open('data/labels.json')", "os.path.join(path, 'data/labels.json')"),
        ("open(path + '/data/absent.json')", "--repo"),
        ("open(path + '/cache.bin', 'w')", "read-only"),
        ("__import__('timm')", "Declare the package that has timm"),
        ("__import__('torchvision.transforms.functional_tensor')", "This version of torchvision has no"),
        ("__import__('kenlm')", "says nothing about the endpoint"),
        ("__import__('diffusers').QwenImagePipeline", "diffusers 0.33.1"),
        ("__import__('torch').ones(1).cuda()", "no GPU"),
        (LOAD.format("dtype='float32'"), "torch_dtype"),
        (LOAD.format("load_in_8bit=True"), "Add bitsandbytes"),
    ],
)
def test_a_failure_has_its_line_and_its_fix(tries, code, fix):
    with pytest.raises(Broke) as failure:
        tries(code)
    assert failure.value.place == "handler.py:6" and fix in failure.value.fix


def test_it_has_the_containers_packages_for_the_cpu_and_not_this_machines(tries):
    assert tries("[__import__('torch').version.cuda, __import__('torchaudio').__version__[:5]]") == [None, "2.5.1"]
    assert tries("__import__('importlib').util.find_spec('handlerkit')") is None
    assert tries("os.popen('pip show torch').read()").count("Version: 2.5.1") == 1


def test_a_start_that_fails(tmp_path):
    result = cli("rehearse", handler(tmp_path, start="self.file = path / 'weights.pt'"))
    assert result.returncode == 1 and result.stdout.startswith("mine: handler.py:4: did not start: TypeError")
    assert "\n    fix: " in result.stdout


def test_every_example_is_sent_with_the_repos_files_beside_the_bundle(tmp_path):
    start = "from network import LABELS; self.labels = LABELS + json.load(open(path + '/data/more.json'))"
    folder = handler(tmp_path, start, "return [self.labels[data['inputs']]]")
    examples = "\n".join(json.dumps({"inputs": index}) for index in (0, 9, 2, 1))
    write_files(folder, {"examples/all.jsonl": examples, "data/own.txt": ""})
    with Hub() as hub:
        files = {"network.py": "LABELS = ['a']", "data/more.json": '["b", {"error": "no"}]', "handler.py": "old("}
        hub.seed("acme/mine", files)
        result = cli("rehearse", folder, "--repo", "acme/mine", env=hub.environ())

    lines = [line for line in result.stdout.splitlines() if line.startswith("mine:")]
    assert result.returncode == 1 and "2 of 4 examples answered" in lines[2]
    assert lines[0].startswith("mine: handler.py:6: failed examples/all.jsonl:2: IndexError")
    assert "examples/all.jsonl:3: It returned an error" in lines[1]


@pytest.mark.parametrize("allowed", [True, False])
def test_the_repo_is_at_its_usual_path_or_that_is_explained(tmp_path, monkeypatch, capfd, allowed):
    if not allowed:
        monkeypatch.setattr(repository, "mounted_python", lambda *_: None)
    folder = handler(tmp_path, "self.labels = json.load(open('/repository/labels.json'))", labels_json="[1]")
    try:
        with session.Rehearsal(Handler(folder)) as rehearsal:
            assert allowed and rehearsal({"inputs": 1}) == {"inputs": 1}
    except Broke as error:
        assert "/repository cannot be provided" in capfd.readouterr().err and "right on the platform" in error.fix


@pytest.mark.parametrize(
    ("requirements", "start", "kind"),
    [
        (["transformers==4.44.0"], "pass", "server-died"),
        (["torch==2.4.1"], "pass", "requirements"),
        (moves.newest_pins("transformers"), "from transformers import Qwen3VLProcessor", None),
        (moves.newest_pins("diffusers"), "from diffusers import QwenImagePipeline", None),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_check_and_the_replica_agree_about_a_pin(tmp_path, requirements, start, kind):
    mine = Handler(handler(tmp_path, start, requirements_txt="\n".join(requirements)))
    assert any(each.severity == "error" for each in check_handler(mine)) == bool(kind)
    if kind:
        with pytest.raises(Broke) as failure:
            session.Rehearsal(mine)
        assert (failure.value.place, failure.value.kind) == ("requirements.txt", kind)
    else:
        with session.Rehearsal(mine) as rehearsal:
            assert rehearsal({"inputs": 1}) == {"inputs": 1}


def test_a_handler_that_dies_and_cannot_start_again_is_reported(tmp_path):
    folder = handler(tmp_path, start="open('started', 'x')", call="os._exit(3)")
    with session.Rehearsal(Handler(folder)) as rehearsal:
        with pytest.raises(Broke) as death:
            rehearsal({"inputs": ""})
        with pytest.raises(Broke) as restart:
            rehearsal.report()
    assert "exit code 3" in death.value.problem and restart.value.place == "handler.py:4"


def test_the_containers_torch_may_be_named_with_its_build(tmp_path):
    lines = "torch==2.5.1+cu124\n-r more.txt"
    folder = handler(tmp_path, start="import tabulate", requirements_txt=lines, more_txt="tabulate")
    result = cli("rehearse", folder)
    assert result.returncode == 0, result.stdout + result.stderr

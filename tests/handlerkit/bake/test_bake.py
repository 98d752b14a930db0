"""Most of the model work is called in this process, to save its imports."""

import json

import pytest
import torch
import transformers

from common.manifest import load_manifest
from common.stack import load_stack
from handlerkit.bake import folder
from handlerkit.cli import main
from support import write_files
from support.hub import READ_TOKEN, Hub
from support.stacks import ROWS, byte_tokenizer, edit_json, llama, logits, same, t5, train

pytestmark = pytest.mark.slow

MANIFEST = """
[model]
base = "{base}"
auto_class = "{auto_class}"
device_map = "cpu"
quantization = "auto"
[[model.adapters]]
name = "a"
source = "@base"
subfolder = "a"
merge = {merge}
"""
WITH_SETTINGS = """
import dataclasses
from common import endpoint, env
@dataclasses.dataclass(kw_only=True)
class Settings(env.ModelSettings):
    base_model: str | None = {base!r}
class EndpointHandler(endpoint.Endpoint):
    settings_type = Settings
"""
BAKED = {"bake.json": '{"format": 1, "adapters": []}', "config.json": "{}", "model.safetensors": b"\0" * 5000}


def handler(tmp_path, auto_class="AutoModelForCausalLM", merge="true"):
    manifest = MANIFEST.format(base=tmp_path / "base", auto_class=auto_class, merge=merge)
    return write_files(tmp_path / "demo", {"handler.py": "", "endpoint.toml": manifest})


@pytest.fixture
def job(monkeypatch):
    monkeypatch.syspath_prepend(folder.CHILD)
    import bake_job

    return bake_job


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("saved_modules", [None, ["embed_tokens", "lm_head"]])
def test_plain_transformers_loads_the_baked_model(tmp_path, job, tied, saved_modules):
    base = llama(
        tmp_path / "base", tied=tied, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}
    )
    edit_json(tmp_path / "base/generation_config.json", temperature=0.6)  # Which transformers reads, but will not save.
    trained = train(base, tmp_path / "base/a", rows=ROWS + 6, modules_to_save=saved_modules)
    byte_tokenizer(4).save_pretrained(tmp_path / "base/a")
    job.bake(handler(tmp_path), out := tmp_path / "out", None, [])

    assert same(logits(transformers.AutoModelForCausalLM.from_pretrained(out)), logits(trained))
    assert transformers.AutoTokenizer.from_pretrained(out).encode("word3") == [ROWS + 3]
    assert not list(out.rglob("adapter*"))
    assert json.loads((out / "generation_config.json").read_text())["temperature"] == 0.6
    config = json.loads((out / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]) == (50, {"rope_type": "linear", "factor": 2})
    assert config["tie_word_embeddings"] == (tied and not saved_modules)


def test_an_encoder_decoder_in_another_dtype(tmp_path, job):
    trained = train(t5(tmp_path / "base"), tmp_path / "base/a", rows=ROWS + 6, target_modules=["q", "v"])
    job.bake(handler(tmp_path, "AutoModelForSeq2SeqLM"), tmp_path / "out", "bfloat16", [])
    baked = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out")
    assert baked.dtype == torch.bfloat16
    assert same(logits(baked), logits(trained), 0.15)


@pytest.mark.parametrize("merge", [[], ["a"]])
def test_an_attached_adapter_stays_so_unless_it_is_named(tmp_path, job, merge):
    base = llama(tmp_path / "base")
    trained = train(base, tmp_path / "base/a")
    job.bake(own := handler(tmp_path, merge="false"), tmp_path / "out", None, merge)
    stack = load_stack(load_manifest(own).model, own, {"BASE_MODEL": str(tmp_path / "out")})
    assert same(logits(stack.model), logits(trained))
    with stack.using():
        assert same(logits(stack.model), logits(trained if merge else base))


def test_a_model_that_was_saved_wrongly_is_not_accepted(tmp_path, job, monkeypatch):
    train(llama(tmp_path / "base"), tmp_path / "base/a")
    write = job.write_config

    def write_wrongly(stack, out):
        write(stack, out)
        edit_json(out / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 3.0})

    monkeypatch.setattr(job, "write_config", write_wrongly)
    with pytest.raises(ValueError, match="logits differ from the stack's") as caught:
        job.bake(handler(tmp_path), tmp_path / "out", None, [])
    assert caught.value.kind == "logits-differ"


def test_the_command_bakes_what_start_up_would_load(tmp_path):
    for seed, name in enumerate(["base", "other"]):
        train(llama(tmp_path / name, seed=seed), tmp_path / name / "a")
    own = write_files(handler(tmp_path), {"handler.py": WITH_SETTINGS.format(base=str(tmp_path / "other"))})
    assert main(["bake", str(own), "--out", str(tmp_path / "out")]) == 0
    record = json.loads((tmp_path / "out/bake.json").read_text())
    assert (record["base"]["source"], record["adapters"][0]["name"]) == (str(tmp_path / "other"), "a")


def test_a_failed_bake_leaves_nothing(tmp_path, capfd):
    assert main(["bake", str(handler(tmp_path)), "--out", str(tmp_path / "out")]) == 1
    assert "Set BASE_MODEL" in capfd.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["demo"]


def test_an_interrupted_bake_leaves_nothing(tmp_path, monkeypatch):
    def half_write(_script, _name, _handler, draft, *_, **__):
        write_files(draft, {"config.json": "{}"})
        raise KeyboardInterrupt

    monkeypatch.setattr(folder, "run_python", half_write)
    assert main(["bake", str(handler(tmp_path)), "--out", str(tmp_path / "out")]) == 130
    assert [path.name for path in tmp_path.iterdir()] == ["demo"]


@pytest.mark.parametrize(
    ("out", "options", "auto_class", "code", "message"),
    [
        ("taken", [], "A", 1, "will not overwrite"),
        ("taken/notes.txt", [], "A", 1, "will not overwrite"),
        ("demo/baked", [], "A", 1, "join the bundle"),
        ("new", [], "custom", 1, "its own code"),
        ("new", ["--merge", "b"], "A", 2, "no adapter 'b'"),
        ("taken", ["--upload-only"], "A", 2, "Add --upload"),
        ("taken", ["--upload-only", "--upload", "acme/x"], "A", 1, "not a baked model"),
    ],
)
def test_refusals(tmp_path, capsys, out, options, auto_class, code, message):
    write_files(tmp_path, {"taken/notes.txt": "mine"})
    assert main(["bake", str(handler(tmp_path, auto_class)), "--out", str(tmp_path / out), *options]) == code
    assert message in capsys.readouterr().err
    assert (tmp_path / "taken/notes.txt").read_text() == "mine"


def test_a_loop_of_links_is_no_crash(tmp_path, capsys):
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    assert main(["bake", str(handler(tmp_path)), "--out", str(tmp_path / "loop/out")]) == 1
    assert "loop" in capsys.readouterr().err


class TestUpload:
    @pytest.fixture
    def hub(self, monkeypatch):
        with Hub() as hub:
            hub.patch(monkeypatch)
            yield hub

    @pytest.fixture
    def upload(self, tmp_path, capsys):
        out = write_files(tmp_path / "out", BAKED | {".env": "secret"})

        def run(repo):
            code = main(["bake", str(handler(tmp_path)), "--out", str(out), "--upload", repo, "--upload-only"])
            return code, *capsys.readouterr()

        return run

    def test_to_a_new_private_repo(self, hub, upload):
        code, out, _ = upload("baked")
        repo = hub.repos["tester/baked"]
        assert (code, out, repo.private) == (0, f"tester/baked@{repo.head.sha}\n", True)
        assert repo.files.keys() - {".gitattributes"} == BAKED.keys()
        assert repo.files["model.safetensors"] == BAKED["model.safetensors"]

    def test_beside_a_handler(self, hub, upload):
        repo = hub.seed("acme/m", {"handler.py": "code", "model.py": "code", "README.md": "card"})
        assert upload("acme/m")[0] == 0
        assert repo.files.keys() >= {*BAKED, "handler.py", "README.md"}

    @pytest.mark.parametrize(
        "name", ["model.safetensors", "pytorch_model.bin", "old/adapter_model.safetensors", "Q4.GGUF", "config.json"]
    )
    def test_never_over_other_weights(self, hub, upload, name):
        repo = hub.seed("acme/m", {name: "theirs"})
        before = repo.head.sha
        code, _, err = upload("acme/m")
        assert (code, repo.head.sha) == (1, before)
        assert name in err

    def test_a_refusal_comes_before_the_bake(self, hub, tmp_path, capsys, monkeypatch):
        hub.seed("acme/m", {"model.safetensors": "theirs"})
        arguments = ["bake", str(handler(tmp_path)), "--out", str(tmp_path / "new"), "--upload"]
        assert main([*arguments, "acme/m"]) == 1
        assert "holds weights" in capsys.readouterr().err
        monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
        assert main([*arguments, "acme/new"]) == 1
        assert "may only read" in capsys.readouterr().err

    def test_a_gitignore_that_would_drop_the_weights(self, hub, upload):
        hub.seed("acme/m", {".gitignore": "*.safetensors"})
        code, _, err = upload("acme/m")
        assert code == 1 and "would leave out model.safetensors" in err

    def test_a_failed_upload_can_be_sent_again(self, hub, upload):
        hub.fail("POST .*/commit/", 400, times=1)
        code, _, err = upload("acme/m")
        assert code == 1 and "--upload-only" in err
        assert upload("acme/m")[0] == 0


@pytest.mark.parametrize(("accelerator", "dtype"), [("gpu", "bfloat16"), ("cpu", "float32")])
def test_an_embedder_that_a_gpu_would_halve_is_baked_in_half(tmp_path, job, accelerator, dtype):
    llama(tmp_path / "base")
    edit_json(tmp_path / "base/config.json", dtype="bfloat16")
    manifest = f'[model]\nbase = "base"\nauto_class = "AutoModel"\n[hardware]\naccelerator = "{accelerator}"'
    job.bake(write_files(tmp_path, {"endpoint.toml": manifest}), tmp_path / "out", None, [])
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == dtype


def test_an_adapters_sampling_values_and_a_routers_weights_are_baked_too(tmp_path, job):
    train(llama(tmp_path / "base"), tmp_path / "base/a")
    edit_json(tmp_path / "base/generation_config.json", do_sample=True, temperature=0.6)
    modules = [{"type": f"sentence_transformers.{name}", "path": path} for name, path in [("T", ""), ("Router", "1")]]
    routed = {
        "1/router_config.json": '{"types": {"query": "sentence_transformers.Dense"}}',
        "1/query/config.json": "{}",
        "1/query/model.safetensors": "weights",
    }
    own = {"generation_config.json": '{"repetition_penalty": 1.15}', "modules.json": json.dumps(modules)}
    write_files(tmp_path / "base/a", routed | own)
    job.bake(handler(tmp_path), tmp_path / "out", None, [])
    config = json.loads((tmp_path / "out/generation_config.json").read_text())
    assert (config.get("repetition_penalty"), config.get("do_sample"), config["eos_token_id"]) == (1.15, None, 1)
    assert all((tmp_path / "out" / name).is_file() for name in routed)


def test_a_named_model(tmp_path, capsys):
    tuned = train(llama(tmp_path / "base"), tmp_path / "tune")
    manifest = f'[[models.judge.adapters]]\nname = "tune"\nsource = "{tmp_path / "tune"}"'
    own = write_files(tmp_path / "demo", {"handler.py": "", "endpoint.toml": manifest})
    arguments = ["bake", str(own), "--out", str(tmp_path / "baked")]
    assert main(arguments) == 1
    assert "--model" in capsys.readouterr().err
    assert main([*arguments, "--model", "judge"]) == 0
    assert f"set JUDGE_BASE_MODEL={tmp_path / 'baked'}" in capsys.readouterr().err
    stack = load_stack(load_manifest(own).models["judge"], own, {"JUDGE_BASE_MODEL": str(tmp_path / "baked")})
    assert not stack.plan.adapters
    assert same(logits(stack.model), logits(tuned))

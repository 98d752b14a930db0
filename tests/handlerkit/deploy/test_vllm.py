"""`server = "vllm"`: which repo the container is given, and what is refused because it would be lost."""

import hashlib
import json

import pytest
from openai import OpenAI

from handlerkit.deploy.release import VLLM_IMAGE
from handlerkit.deploy.settings import SOURCE
from handlerkit.workspace import starter_hashes
from handlerkit.workspace.packaged import TEMPLATES
from handlerkit.workspace.sampling_defaults import add_to_interface
from support import write_files
from support.hub import WRITE_TOKEN
from support.pinned import BASE, adapter, lora
from support.released import SECOND, write_released

pytestmark = pytest.mark.slow

CHAT_MODEL = BASE | {"chat_template.jinja": "{{ messages }}"}
GPU = '[hardware]\naccelerator = "gpu"\ninstance_type = "nvidia-l4"\ninstance_size = "x1"\n'
VLLM = '[deploy]\nserver = "vllm"\n'
MODEL = '[model]\nbase = "acme/base"\n'
STARTER = [*TEMPLATES.glob("starter/*.py"), *TEMPLATES.glob("starter/examples/*")]


@pytest.fixture
def base(cloud):
    return cloud.hub.seed("acme/base", CHAT_MODEL)


@pytest.fixture
def push(project, base):
    """The chat starter, with another manifest and more files."""

    def run(manifest=MODEL + GPU + VLLM, files=None):
        starter = {path.relative_to(TEMPLATES / "starter"): path.read_bytes() for path in STARTER}
        write_files(project.folder, starter | {"endpoint.toml": f'repo = "acme/model"\n{manifest}'})
        write_files(project.folder, files or {})
        result = project.tool("push", "--create", "--no-check", "--weights")
        assert result.code == 0, result.err
        return project.repo.head.sha

    return run


def succeed(result):
    assert result.code == 0, result.out + result.err
    return result


def chat(project, model="my_model"):
    with OpenAI(base_url=f"{project.endpoint.url}/v1", api_key=WRITE_TOKEN) as client:
        completion = client.chat.completions.create(model=model, messages=[{"role": "user", "content": "Hi"}])
    return completion.choices[0].message.content


def reply_of(weights):
    return f"{hashlib.sha256(weights).hexdigest()[:8]} Hi"


def test_the_container_gets_the_models_repo_and_the_examples_as_chat_requests(project, cloud, base, push):
    revision = push()
    result = succeed(project.deploy())

    image = {"url": VLLM_IMAGE, "port": 8000, "healthRoute": "/health", "tensorParallelSize": 1}
    assert project.model["image"] == {"vLLM": image}
    assert (project.model["repository"], project.model["revision"]) == ("acme/base", base.head.sha)
    assert project.model["env"][SOURCE] == f"acme/model@{revision}" and "is not pinned" in result.err
    assert project.endpoint.settings["compute"]["scaling"]["measure"] == {"hardwareUsage": 80}

    question, sampled, with_schema = [each.json for each in project.endpoint.seen("^POST /v1/chat/completions")]
    assert question["messages"] == [{"role": "user", "content": "What is the capital of France?"}]
    assert (question["temperature"], sampled["temperature"], sampled["seed"]) == (0, 0.7, 1)
    assert with_schema["response_format"]["json_schema"]["schema"]["required"] == ["capital"]
    assert {chat(project, name) for name in ("my_model", "acme/model", "default")} == {reply_of(b"\0")}

    [status] = json.loads(project.tool("status", "--json").out)
    assert (status["server"], status["in_sync"]) == ("vllm", True)
    assert "Nothing to change" in succeed(project.deploy()).out and not cloud.seen("^PUT")


def test_weights_in_the_handlers_own_repo(project, push):
    revision = push(GPU.replace("x1", "x4") + VLLM, CHAT_MODEL | {"model.safetensors": b"own"})
    succeed(project.deploy())
    assert (project.model["repository"], project.model["revision"]) == ("acme/model", revision)
    assert project.model["image"]["vLLM"]["tensorParallelSize"] == 4 and chat(project) == reply_of(b"own")


def test_a_baked_adapter_is_not_lost(project, cloud, push):
    record = '{"format": 1, "adapters": [{"name": "tune", "source": ".", "sha256": {}}]}'
    cloud.hub.seed("acme/baked", CHAT_MODEL | {"bake.json": record, "model.safetensors": b"baked"})
    push(MODEL + adapter(".") + GPU + VLLM + 'variables.BASE_MODEL = "acme/baked"')
    succeed(project.deploy())
    assert chat(project) == reply_of(b"baked")


def test_a_rollback_returns_to_the_old_weights_and_a_miss_is_undone(project, base, push):
    push()
    succeed(project.deploy())
    base.commit({"model.safetensors": b"new"})
    succeed(project.deploy())
    assert chat(project) == reply_of(b"new")
    assert "weights may differ" in succeed(project.rollback()).err and chat(project) == reply_of(b"\0")

    expected = {"reply": {"generated_text": {"$contains": "Paris"}, "usage": {"prompt_tokens": 9}}}
    push(files={"examples/1-question.expected": json.dumps(expected)})
    result = project.deploy()
    assert result.code == 1 and "reply.generated_text is" in result.err and "reply.usage" not in result.err
    assert chat(project) == reply_of(b"\0")


def test_a_rollback_returns_to_the_handler_and_its_repo(project, base):
    first = project.ship(1, MODEL + GPU)
    project.push(2, MODEL + GPU + "[deploy]\ndrop_code = true")
    assert "Clients that post to / will get 404" in succeed(project.deploy("--server", "vllm")).err
    assert chat(project) == reply_of(b"\0")

    succeed(project.rollback())
    assert (project.model["repository"], project.model["revision"]) == ("acme/model", first)
    assert (project.model["image"], project.model["args"], project.ask()) == ({"huggingface": {}}, [], (1, None))
    assert SOURCE not in project.model["env"]


def test_a_promotion_takes_the_handlers_commit_and_the_weights_that_were_staged(project, base, push):
    revision = push(MODEL + GPU + VLLM + "[stages.staging]")
    succeed(project.deploy("--stage", "staging"))
    base.commit({"model.safetensors": b"new"})
    succeed(project.deploy("--from-stage", "staging"))
    assert project.model["env"][SOURCE] == f"acme/model@{revision}" and chat(project) == reply_of(b"\0")


EDITED = (TEMPLATES / "starter/model.py").read_text().replace("self.chat.answer(tasks)", "self.chat.answer(tasks[:1])")


@pytest.mark.parametrize(
    ("manifest", "files", "cause", "fix"),
    [
        (MODEL + GPU, {"model.py": EDITED}, "what model.py adds to the chat starter", "drop_code = true"),
        (MODEL + adapter(".") + GPU, lora(), "lose these adapters: tune", "handlerkit bake my_model"),
        (MODEL + adapter(".") + "merge = false\n" + GPU, lora(), "lose these adapters", "--merge tune"),
        (MODEL + 'tokenizer = "."\n' + GPU, {"vocab.json": "{}"}, "the stack has another", "handlerkit bake"),
        (GPU, CHAT_MODEL | {"config.json": '{"model_type": "t5"}'}, "does not run t5", '"handlerkit"'),
        (GPU, BASE, "no chat template", '"handlerkit"'),
        (
            '[model]\nbase = "inner"\n' + GPU,
            {f"inner/{name}": content for name, content in CHAT_MODEL.items()},
            "top folder",
            "a repo of its own",
        ),
        (MODEL, {}, "needs a GPU", "[hardware]"),
    ],
    ids=["code", "adapter", "attached adapter", "tokenizer", "t5", "no template", "subfolder", "cpu"],
)
def test_what_would_be_lost_is_refused_before_billing(project, cloud, push, manifest, files, cause, fix):
    push(manifest + VLLM, files)
    result = project.deploy()
    assert result.code == 1 and cause in result.err and fix in result.err, result.err
    assert not cloud.endpoints


def test_comments_are_no_code_and_settings_that_vllm_ignores_are_named(project, push):
    commented = "# Ours.\n" + (TEMPLATES / "starter/model.py").read_text()
    manifest = MODEL + 'quantization = "4bit"\n' + VLLM + 'image = "acme/vllm-cpu"\nvariables.ENGINE = "torch"'
    push(manifest, {"model.py": commented})
    result = succeed(project.deploy("--dry-run"))
    assert "acme/vllm-cpu" in result.out
    assert "ignores ENGINE" in result.err and "ignores quantization" in result.err


@pytest.mark.parametrize("setting", ['variables.SYSTEM_PROMPT = "Be brief."', 'secrets = ["SYSTEM_PROMPT"]'])
def test_a_variable_that_changes_the_replies_is_not_lost(project, push, monkeypatch, setting):
    monkeypatch.setenv("SYSTEM_PROMPT", "Be brief.")
    push(MODEL + GPU + VLLM + setting)
    result = project.deploy("--dry-run")
    assert result.code == 1 and "SYSTEM_PROMPT" in result.err
    push(MODEL + GPU + VLLM + setting + "\ndrop_code = true")
    assert "ignores SYSTEM_PROMPT" in succeed(project.deploy("--dry-run")).err


def test_an_edit_to_common_is_code_that_would_be_lost(project, push):
    succeed(project.tool("init", "."))
    module = project.folder.parents[1] / "common/text_chat.py"
    module.write_text(module.read_text() + "# A comment.\n")
    push()
    succeed(project.deploy("--dry-run"))
    module.write_text(module.read_text() + "TextChat.answer = print\n")
    push()
    result = project.deploy("--dry-run")
    assert result.code == 1 and "common/text_chat.py" in result.err


def test_a_context_that_does_not_fit_is_shortened(project, base, push):
    base.commit({"config.json": '{"model_type": "llama", "max_position_embeddings": 131072}'})
    push()
    succeed(project.deploy())
    assert chat(project) == reply_of(b"\0")


def test_a_flag_in_args_replaces_ours_and_a_stage_has_its_own(project, cloud, push):
    args = ["--served_model_name", "one", "two", "--max-model-len=4096", "-dp", "2", "--enforce-eager"]
    stage = '\n[stages.staging]\ndeploy.args = ["--tensor-parallel-size", "1"]'
    push(MODEL + GPU.replace("x1", "x4") + VLLM + f"args = {json.dumps(args)}" + stage)
    succeed(project.deploy())
    assert project.model["args"] == ["--max-num-seqs", "128", *args]
    assert project.model["image"]["vLLM"].items() >= {"tensorParallelSize": 2, "dataParallelSize": 2}.items()
    assert {each.json["model"] for each in project.endpoint.seen("^POST /v1/chat")} == {"one"}

    succeed(project.deploy("--stage", "staging"))
    staged = cloud["acme/my-model-staging"].settings["model"]
    assert "auto" in staged["args"] and staged["image"]["vLLM"]["tensorParallelSize"] == 1

    push(MODEL + GPU.replace("x1", "x4") + VLLM)
    succeed(project.deploy())
    assert project.model["image"]["vLLM"].get("dataParallelSize", 1) == 1
    succeed(project.rollback())
    assert project.model["args"] == ["--max-num-seqs", "128", *args]


@pytest.mark.parametrize(
    ("settings", "off"),
    [("", False), ('access = "public"', True), ('access = "public"\nargs = ["--enable-prefix-caching"]', False)],
)
def test_strangers_share_no_prefix_cache(project, push, settings, off):
    push(MODEL + GPU + VLLM + settings)
    succeed(project.deploy())
    assert ("--no-enable-prefix-caching" in project.model["args"]) == off


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ('[deploy]\nargs = ["--enforce-eager"]', "Only vLLM takes"),
        (VLLM + 'access = "public"\nvariables.API_KEY = "sesame-4711"', "does not check API_KEY"),
    ],
)
def test_a_setting_that_the_server_would_ignore_is_refused(project, cloud, push, settings, problem):
    push(MODEL + GPU + settings)
    result = project.deploy()
    assert result.code == 1 and problem in result.err and not cloud.endpoints


@pytest.mark.parametrize(("key", "value", "code"), [("repetition_penalty", 1.15, 0), ("no_repeat_ngram_size", 3, 1)])
def test_a_checkpoints_sampling_defaults_are_no_code_where_vllm_reads_them_too(project, base, push, key, value, code):
    base.commit({"generation_config.json": json.dumps({key: value})})
    stock = (TEMPLATES / "starter/interface.py").read_text()
    push(files={"interface.py": add_to_interface(stock, {key: value})})
    result = project.deploy("--dry-run")
    assert (result.code, "interface.py" in result.err) == (code, bool(code))
    push(files={"interface.py": add_to_interface(stock, {key: value * 2})})
    assert "interface.py" in project.deploy("--dry-run").err


def test_the_released_chat_starter_is_no_lost_code(project, push, tmp_path_factory):
    source = tmp_path_factory.mktemp("released")
    write_released(source, "scripts", commit=SECOND)
    push(files={path.name: path.read_bytes() for path in source.glob("scripts/handlerkit/templates/starter/*.py")})
    succeed(project.deploy("--dry-run"))


def test_a_handler_is_compared_with_the_starter_that_it_was_made_from(project, push):
    record = {"format": 1, "sha256": {"model.py": starter_hashes.digest(EDITED.encode())}}
    push(files={"model.py": EDITED, starter_hashes.FILENAME: json.dumps(record)})
    succeed(project.deploy("--dry-run"))

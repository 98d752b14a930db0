"""Stacks saved by transformers and PEFT. Where `check` gives a verdict, start-up must give the same one."""

import json
import shutil
import subprocess
import sys

import peft
import pytest
import tokenizers
import transformers
from packaging.version import Version
from safetensors.torch import load_file, save_file
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from common.manifest import load_manifest
from common.stack import load_stack
from handlerkit.checks import check_handler, require_passing
from handlerkit.checks.model.architecture import MODEL_TYPES
from handlerkit.cli import main
from handlerkit.errors import Failure
from handlerkit.workspace import Handler
from support import ROOT, write_files
from support.hub import Hub

pytestmark = pytest.mark.slow

TEAPOT = ROOT / "handlers/teapot"
ADAPTER = '[[model.adapters]]\nname = "tune"\nsource = "{}"\n'
WEIGHTS = "adapter_model.safetensors"


def save_tokenizer(folder, words):
    model = tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, "w0")
    transformers.TokenizersBackend(tokenizer_object=tokenizers.Tokenizer(model), eos_token="w1").save_pretrained(folder)


def words(count):
    return [f"w{index}" for index in range(count)]


def llama(**changes):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, **sizes | changes))


def save_lora(folder, model, targets=("q_proj", "down_proj"), **options):
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=list(targets), **options))
    tuned.save_pretrained(folder, save_embedding_layers=False)
    edit(folder / "adapter_config.json", base_model_name_or_path="acme/base")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    llama().save_pretrained(root / "base", max_shard_size="8KB")
    llama(tie_word_embeddings=True).save_pretrained(root / "tied")
    for name in ("base", "tied"):
        save_tokenizer(root / name, words(30))
    ends = ["embed_tokens", "lm_head"]
    save_lora(root / "lora", llama())
    save_lora(root / "wider", llama(hidden_size=32))
    save_lora(root / "deeper", llama(num_hidden_layers=3))
    save_lora(root / "shallower", llama(num_hidden_layers=1))
    save_lora(root / "dora", llama(), use_dora=True)
    save_lora(root / "ends", llama(), ends)
    save_lora(root / "longer-ends", llama(vocab_size=48), ends)
    save_lora(root / "grown", llama(vocab_size=48), modules_to_save=ends)
    save_lora(root / "half-grown", llama(vocab_size=48), modules_to_save=ends[:1])
    save_lora(root / "other-half", llama(vocab_size=48), modules_to_save=ends[1:])
    save_lora(root / "prefixed", llama())
    tensors = load_file(root / "prefixed" / WEIGHTS)
    save_file({k.replace(".model.layers", ".llm.layers"): v for k, v in tensors.items()}, root / "prefixed" / WEIGHTS)
    for count in (44, 49):
        save_tokenizer(root / f"tokens{count}", words(count))
    save_tokenizer(root / "shuffled", [*words(28), "w29", "w28"])
    return root


@pytest.fixture
def stack(tmp_path, saved):
    """A handler with teapot's lock, and with copies of the saved parts in its folder."""

    def make(model, *parts, rest="[hardware]\nmemory_gb = 1\n"):
        packages = json.dumps(load_manifest(TEAPOT).runtime.packages)
        files = {
            "handler.py": "from common.endpoint import Endpoint\nclass EndpointHandler(Endpoint): ...",
            "endpoint.toml": f'repo = "mine"\n[model]\n{model}\n[runtime]\npackages = {packages}\n{rest}',
            "runtime.lock": (TEAPOT / "runtime.lock").read_bytes(),
        }
        folder = write_files(tmp_path / "mine", files)
        for part in parts:
            shutil.copytree(saved / part, folder / part)
        return Handler(folder)

    return make


@pytest.fixture
def hub(monkeypatch):
    with Hub() as hub:
        hub.patch(monkeypatch)
        yield hub


def said(handler, severity="error", **options):
    findings = check_handler(handler, **options)
    return " | ".join(f"{each.problem} {each.fix}" for each in findings if each.severity == severity)


@pytest.mark.parametrize(
    ("base", "adapter", "tokenizer", "error"),
    [
        ("base", "lora", "base", None),
        ("base", "dora", "base", None),
        ("base", "ends", "base", None),
        ("tied", "ends", "tied", None),
        ("base", "grown", "tokens44", None),
        ("tied", "grown", "tokens44", None),
        ("base", "grown", "tokens49", "ids up to 48, but the model has 48 embedding rows"),
        ("base", "lora", "tokens44", "12 token(s) have none"),
        ("base", "half-grown", "tokens44", "48 embedding rows and 32 rows in its head"),
        ("base", "longer-ends", "base", "wrong shape"),
        ("base", "wider", "base", "is [2, 32] but the model's is [2, 16]"),
        ("base", "deeper", "base", "does not use (model.layers.2."),
        ("base", "shallower", "base", "missing (model.layers.1."),
        ("base", "prefixed", "base", "model.renames"),
    ],
)
def test_agrees_with_start_up(stack, base, adapter, tokenizer, error):
    model = f'base = "{base}"\ntokenizer = "{tokenizer}"\n{ADAPTER.format(adapter)}'
    handler = stack(model, *{base, adapter, tokenizer})
    manifest = load_manifest(handler.folder)
    if error:
        assert error in said(handler, offline=True)
        with pytest.raises(ValueError):
            load_stack(manifest.model, handler.folder)
    else:
        assert [each.severity for each in check_handler(handler, offline=True)] == ["info"]
        load_stack(manifest.model, handler.folder)


def test_rows_are_judged_after_the_last_adapter(stack):
    second = ADAPTER.format("other-half").replace("tune", "second")
    handler = stack(f'base = "base"\n{ADAPTER.format("half-grown")}{second}', "base", "half-grown", "other-half")
    assert load_stack(handler.manifest.model, handler.folder).model.lm_head.out_features == 48
    assert [each.severity for each in check_handler(handler, offline=True)] == ["info"]


def test_a_tied_head_grows_with_the_saved_original_of_its_embedding(stack):
    handler = stack(f'base = "tied"\n{ADAPTER.format("half-grown")}', "tied", "half-grown")
    tensors = load_file(path := handler.folder / "half-grown" / WEIGHTS)
    key = "base_model.model.model.embed_tokens.{}weight"
    save_file(tensors | {key.format("original_module."): tensors[key.format("")].clone()}, path)
    assert load_stack(handler.manifest.model, handler.folder).model.lm_head.out_features == 48
    assert [each.severity for each in check_handler(handler, offline=True)] == ["info"]


def test_a_model_without_a_head_grows_at_one_end(stack):
    handler = stack(f'base = "bare"\nauto_class = "AutoModel"\n{ADAPTER.format("tune")}')
    llama().model.save_pretrained(handler.folder / "bare")
    save_tokenizer(handler.folder / "bare", words(30))
    save_lora(handler.folder / "tune", llama(vocab_size=48).model, modules_to_save=["embed_tokens"])
    assert load_stack(handler.manifest.model, handler.folder).model.embed_tokens.num_embeddings == 48
    assert [each.severity for each in check_handler(handler, offline=True)] == ["info"]


def test_renames_are_applied(stack):
    model = f"base = 'base'\nrenames = {{ '^llm' = 'model' }}\n{ADAPTER.format('prefixed')}"
    assert said(stack(model, "base", "prefixed"), offline=True) == ""


def test_other_families(stack):
    text = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    text["num_attention_heads"] = 2
    vision = {**text, "model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    t5 = transformers.T5Config(vocab_size=32, d_model=16, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    families = [
        (transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=32, n_embd=24, n_layer=1)), ["c_attn"]),
        (transformers.T5ForConditionalGeneration(t5), ["q", "wo"]),
        (
            transformers.LlavaForConditionalGeneration(
                transformers.LlavaConfig(vision_config=vision, text_config=text)
            ),
            ["q_proj", "linear_1"],
        ),
    ]
    for model, targets in families:
        auto_class = "AutoModelForSeq2SeqLM" if model.config.is_encoder_decoder else "AutoModelForCausalLM"
        handler = stack(f'base = "other"\nauto_class = "{auto_class}"\n{ADAPTER.format("tune")}')
        model.save_pretrained(handler.folder / "other")
        save_tokenizer(handler.folder / "other", words(30))
        save_lora(handler.folder / "tune", model, targets)
        assert [each for each in check_handler(handler, offline=True) if each.severity != "info"] == []


@pytest.mark.parametrize(
    ("damage", "error"),
    [
        (lambda base: edit(base / "config.json", model_type="llama9"), "'llama9' (saved by 5.18.0) is newer than"),
        (lambda base: edit(base / "config.json", vocab_size=40), "Set vocab_size to 32"),
        (lambda base: edit(base / "config.json", num_hidden_layers=3), "lack 1 of the layers"),
        (lambda base: (base / "config.json").write_text("{"), "not valid JSON"),
        (lambda base: (base / "tokenizer.json").write_text("{}"), "no vocabulary"),
        (lambda base: max(base.glob("*.safetensors")).unlink(), "shards"),
        (lambda base: (file := max(base.glob("*.safetensors"))).write_bytes(file.read_bytes()[:-1]), "cut short"),
        (lambda base: max(base.glob("*.safetensors")).write_text("version https://git-lfs"), "LFS pointer"),
    ],
)
def test_a_damaged_base(stack, damage, error):
    handler = stack('base = "base"', "base")
    damage(handler.folder / "base")
    assert error in said(handler, offline=True)


def test_an_unknown_tokenizer_class_is_fine_but_renumbered_tokens_are_not(stack):
    handler = stack('base = "base"', "base", "shuffled")
    edit(handler.folder / "base/tokenizer_config.json", tokenizer_class="NoSuchTokenizer")
    assert said(handler, offline=True) == ""
    assert "'w28' is 29, not 28" in said(stack('base = "base"\ntokenizer = "shuffled"'), offline=True)


def test_a_bin_is_not_checked_and_nor_is_what_depends_on_it(stack):
    handler = stack(f'base = "base"\ntokenizer = "tokens44"\n{ADAPTER.format("grown")}', "base", "grown", "tokens44")
    (handler.folder / "grown" / WEIGHTS).rename(handler.folder / "grown/adapter_model.bin")
    assert said(handler, offline=True) == ""
    unchecked = said(handler, "unchecked", offline=True)
    assert "adapter_model.bin" in unchecked
    assert "token ids were not compared" in unchecked


@pytest.mark.parametrize(
    ("options", "share", "severity"),
    [("", 1.01, "error"), ("", 0.9, "warning"), ("", 0.8, "info"), ('dtype = "float16"', 1.6, "info")],
)
def test_memory(stack, options, share, severity):
    limit = llama().num_parameters() * 4 / 1e9 / share
    handler = stack(f'base = "base"\n{options}', "base", rest=f"[hardware]\nmemory_gb = {limit}")
    assert [(each.code, each.severity) for each in check_handler(handler, offline=True)] == [("memory", severity)]


@pytest.mark.parametrize(
    ("auto_class", "saved_in", "bits"),
    [("AutoModelForCausalLM", "float32", 16), ("AutoModel", "float32", 32), ("AutoModel", "bfloat16", 16)],
)
def test_memory_on_a_gpu_is_that_of_the_dtype_that_start_up_picks(stack, auto_class, saved_in, bits):
    hardware = '[hardware]\naccelerator = "gpu"\ninstance_type = "nvidia-l4"\ninstance_size = "x1"\nmemory_gb = 24'
    handler = stack(f'base = "base"\nauto_class = "{auto_class}"', "base", rest=hardware)
    edit(handler.folder / "base/config.json", dtype=saved_in)
    assert f"in {bits}-bit floats" in said(handler, "info", offline=True)


def test_reads_only_the_headers_on_the_hub(stack, saved, hub):
    hub.seed("acme/base", saved / "base")
    hub.seed("tester/mine", saved / "wider")
    handler = stack(ADAPTER.format("."))
    assert "wrong shape" in said(handler, repo="tester/mine")
    assert main(["check", str(handler.folder)]) == 1
    reads = hub.seen("GET .*safetensors$")
    assert reads
    assert all(request.headers.get("Range") for request in reads)


def test_a_repo_with_only_an_adapter_goes_on_its_base(stack, saved, hub):
    hub.seed("acme/base", saved / "base")
    hub.seed("tester/mine", saved / "lora")
    assert [each.severity for each in check_handler(stack(""), repo="tester/mine")] == ["info"]


def test_a_repo_that_is_not_there_yet_is_not_checked_but_an_empty_one_fails(stack, saved, hub):
    hub.seed("acme/base", saved / "base")
    hub.seed("tester/mine", {"README.md": ""})
    handler = stack(f'base = "acme/base"\n{ADAPTER.format(".")}')
    require_passing({handler: check_handler(handler)})
    assert "own repo was not checked" in said(handler, "unchecked")
    assert "The weights take" in said(handler, "info")
    assert "tester/mine) has no adapter_config.json" in said(handler, repo="tester/mine")
    with pytest.raises(Failure, match="mine"):
        require_passing({handler: check_handler(handler, repo="tester/mine")})


def test_a_gated_base(stack, saved, hub):
    repo = hub.seed("meta/base", saved / "base", gated=True)
    handler = stack('base = "meta/base"')
    assert "is gated" in said(handler)
    assert "Set HF_READ_TOKEN" in said(handler)
    repo.granted.add("tester")
    assert said(handler) == ""
    assert "HF_READ_TOKEN to deploy.secrets" in said(handler, "warning")
    assert said(stack('base = "meta/base"', rest='[deploy]\nsecrets = ["HF_TOKEN"]'), "warning") == ""


def test_a_base_that_is_the_trainers_path(stack):
    handler = stack(ADAPTER.format("lora"), "lora")
    edit(handler.folder / "lora/adapter_config.json", base_model_name_or_path="/content/drive/llama")
    assert "Set BASE_MODEL" in said(handler, offline=True)


def test_a_hub_that_does_not_answer_is_no_verdict(stack, saved, hub):
    hub.seed("acme/base", saved / "base")
    hub.fail("GET .*safetensors$", 400, times=99)
    handler = stack('base = "acme/base"')
    assert said(handler) == ""
    assert "could not be read" in said(handler, "unchecked")


def test_a_model_named_in_a_plain_handler(check, hub):
    hub.seed("acme/new", {"config.json": '{"model_type": "qwen3_vl"}'})
    code = "from transformers import AutoModel\nID = 'acme/new'\nAutoModel.from_pretrained(ID)"
    [finding] = check(code, offline=False)
    assert (finding.severity, finding.code, finding.place) == ("error", "architecture", "handler.py:3")


def test_the_command_offline_as_json_asks_nothing_and_imports_no_torch(stack, hub):
    code = "import sys; from handlerkit.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    arguments = ["check", "--offline", "--json", stack('base = "acme/base"').folder]
    report = json.loads(subprocess.check_output([sys.executable, "-c", code, *arguments]))
    [finding] = report["handlers"][0]["findings"]
    assert (report["format"], report["ok"], finding["severity"]) == (1, True, "unchecked")
    assert "--offline" in finding["problem"]
    assert hub.seen(".*") == []


def test_the_architectures_on_record_are_those_of_this_transformers():
    assert MODEL_TYPES[Version(transformers.__version__)] == set(CONFIG_MAPPING_NAMES)


def test_every_named_model_is_checked(stack, monkeypatch):
    named = '[models.judge]\nbase = "tied"\n[[models.judge.adapters]]\nname = "tune"\nsource = "wider"'
    handler = stack(f'base = "base"\n{named}', "base", "tied", "wider")
    error = said(handler, offline=True)
    assert error.startswith("models.judge: The adapter 'tune' does not fit")
    assert "Set JUDGE_BASE_MODEL" in error
    monkeypatch.setenv("JUDGE_BASE_MODEL", "/nowhere")
    assert "(/nowhere) is neither a folder" in said(handler, offline=True)


def test_the_demo_gives_a_named_model_its_stand_in(stack):
    named = '[models.judge]\nbase = "/nowhere"\n[demo.variables]\nJUDGE_BASE_MODEL = "tied"'
    handler = stack(f'base = "base"\n{named}', "base", "tied")
    assert "(/nowhere) is neither a folder" in said(handler, offline=True)
    assert said(handler, offline=True, demo=True) == ""


@pytest.mark.parametrize(
    ("architecture", "severity", "auto_class"),
    [
        ("LlamaModel", "warning", "AutoModel"),
        ("LlamaForTokenClassification", "error", "AutoModelForTokenClassification"),
    ],
)
def test_a_named_model_whose_class_was_forgotten(stack, architecture, severity, auto_class):
    handler = stack('base = "base"\n[models.judge]\nbase = "tied"', "base", "tied")
    edit(handler.folder / "tied/config.json", architectures=[architecture])
    finding = said(handler, severity, offline=True)
    assert finding.startswith("models.judge.auto_class is AutoModelForCausalLM")
    assert finding.endswith(f'Set models.judge.auto_class = "{auto_class}".')


@pytest.mark.parametrize("folder", [".", "embedder"])
def test_an_embedder_that_lies_only_in_the_hub_repo_has_its_modules(stack, saved, hub, tmp_path, folder):
    modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
    entries = [{"type": f"sentence_transformers.models.{name}", "path": path} for name, path in modules]
    embedder = shutil.copytree(saved / "tied", tmp_path / "remote" / folder)
    write_files(embedder, {"modules.json": json.dumps(entries), "1_Pooling/config.json": "{}"})
    hub.seed("tester/mine", tmp_path / "remote")
    named = f'[models.embedder]\nbase = "{folder}"\nauto_class = "AutoModel"\ntask = "feature-extraction"'
    findings = check_handler(stack(f'base = "base"\n{named}', "base"), repo="tester/mine")
    assert [each.severity for each in findings] == ["info"], findings


def test_the_models_share_the_memory(stack):
    limit = llama().num_parameters() * 4 / 1e9 * 1.4
    named = '[models.judge]\nbase = "base"\ndtype = "float16"'
    handler = stack(f'base = "base"\n{named}', "base", rest=f"[hardware]\nmemory_gb = {limit}")
    assert "(model 1 MB in 32-bit floats, judge 1 MB in 16-bit floats), but" in said(handler, offline=True)

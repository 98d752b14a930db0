"""`handlerkit new --model`, on folders and repos that hold only what it reads."""

import json

import numpy as np
import pytest
from safetensors.numpy import save

from handlerkit.checks.model.memory import count_weights
from handlerkit.commands.new import _task_of
from handlerkit.common.source import read_pins
from handlerkit.container.instances import fitting_instance
from handlerkit.errors import Failure
from handlerkit.workspace import find_handler
from handlerkit.workspace.tasks import pick_task
from handlerkit.workspace.trained import find_trained
from support import write_files
from support.tool import git_commit, in_process

pytestmark = pytest.mark.slow

TOKENIZER = {"tokenizer.json": json.dumps({"model": {"vocab": {"a": 0}}})}
WEIGHTS = save({"model.embed_tokens.weight": np.zeros((4, 2), np.float32)})
LLAMA = {"config.json": '{"model_type": "llama", "architectures": ["LlamaForCausalLM"]}', "model.safetensors": WEIGHTS}
CLUTTER = {
    "training_args.bin": "",
    "README.md": "",
    "trainer_state.json": "{}",
    "runs/events": "",
    "all_results.json": "{}",
}


def lora(base="acme/base", **config):
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, **config}
    return {"adapter_config.json": json.dumps(config), "adapter_model.safetensors": WEIGHTS}


@pytest.fixture
def tool(root, cloud, monkeypatch, capsys):
    cloud.hub.seed("acme/base", LLAMA | TOKENIZER)
    return in_process(monkeypatch, capsys)


@pytest.mark.parametrize(
    ("architecture", "more", "task", "auto_class"),
    [
        ("Qwen3ForCausalLM", {}, "text-generation", "AutoModelForCausalLM"),
        ("GPT2LMHeadModel", {}, "text-generation", "AutoModelForCausalLM"),
        ("Qwen3ForCausalLM", {"has_modules": True}, "feature-extraction", "AutoModel"),
        ("T5EncoderModel", {"has_modules": True}, "feature-extraction", "TextEncoding"),
        ("BertForMaskedLM", {}, "feature-extraction", "AutoModel"),
        ("BertModel", {"chosen": "sentence-similarity"}, "sentence-similarity", "AutoModel"),
        ("BertForSequenceClassification", {"has_modules": True}, "text-classification", "SequenceClassification"),
        (
            "BartForSequenceClassification",
            {"labels": "ENTAILMENT"},
            "zero-shot-classification",
            "SequenceClassification",
        ),
        ("BertForMaskedLM", {"adapter": {"task_type": "TOKEN_CLS"}}, "token-classification", "TokenClassification"),
        ("LlamaForCausalLM", {"adapter": {"task_type": "SEQ_CLS"}}, "text-classification", "SequenceClassification"),
        (
            "WhisperForConditionalGeneration",
            {"adapter": {"task_type": "SEQ_2_SEQ_LM"}},
            "automatic-speech-recognition",
            "SpeechSeq2Seq",
        ),
        ("Wav2Vec2ForCTC", {"chosen": "automatic-speech-recognition"}, "automatic-speech-recognition", "CTC"),
        (
            "ViTModel",
            {"adapter": {"auto_mapping": {"base_model_class": "ViTForImageClassification"}}},
            "image-classification",
            "ImageClassification",
        ),
        ("YolosForObjectDetection", {}, "object-detection", "ObjectDetection"),
        ("DistilBertForQuestionAnswering", {}, "question-answering", "QuestionAnswering"),
        ("BertForMaskedLM", {"adapter": {"task_type": "QUESTION_ANS"}}, "question-answering", "QuestionAnswering"),
        ("BartForConditionalGeneration", {}, "summarization", "Seq2SeqLM"),
        ("MBartForConditionalGeneration", {}, "translation", "Seq2SeqLM"),
        ("MBartForConditionalGeneration", {"saved": ["summarization"]}, "summarization", "Seq2SeqLM"),
        ("MarianMTModel", {"adapter": {"task_type": "SEQ_2_SEQ_LM"}}, "translation", "Seq2SeqLM"),
        ("BartModel", {"adapter": {"task_type": "SEQ_2_SEQ_LM"}}, "text2text-generation", "Seq2SeqLM"),
        ("T5WithLMHeadModel", {}, "text2text-generation", "Seq2SeqLM"),
        ("T5ForConditionalGeneration", {"saved": ["translation_en_to_de"]}, "translation", "Seq2SeqLM"),
        (
            "T5ForConditionalGeneration",
            {"saved": ["summarization", "translation_en_to_de"]},
            "text2text-generation",
            "Seq2SeqLM",
        ),
    ],
)
def test_the_task_comes_from_the_files(architecture, more, task, auto_class):
    options = {"adapter": {}, "has_modules": False, **more}
    config = {"architectures": [architecture], "vocab_size": 9, "id2label": {"0": options.pop("labels", "yes")}}
    config["task_specific_params"] = {name: {} for name in options.pop("saved", [])}
    picked = pick_task(config, **options)
    assert picked.name == task and picked.auto_class.endswith(auto_class)


@pytest.mark.parametrize(
    ("config", "fix"),
    [
        ({"architectures": ["Qwen3VLForConditionalGeneration"], "vision_config": {}}, "--from vision_chat"),
        ({"architectures": ["ViltForQuestionAnswering"], "model_type": "vilt"}, "--task"),
        ({"architectures": ["Dinov2Model"]}, "--task"),
        ({"architectures": ["EncoderDecoderModel"], "vocab_size": 9, "model_type": "encoder-decoder"}, "--task"),
        ({}, "--task"),
    ],
)
def test_a_model_that_no_starter_suits(config, fix):
    with pytest.raises(Failure) as failure:
        pick_task(config, adapter={}, has_modules=False)
    assert failure.value.kind == "unknown-task" and fix in failure.value.fix


@pytest.mark.parametrize(
    ("billions", "instance"),
    [(0.1, "intel-spr x2"), (0.5, "intel-spr x4"), (8, "nvidia-l4 x1"), (14, "nvidia-l40s x1"), (70, "nvidia-a100 x4")],
)
def test_the_hardware_is_the_cheapest_that_fits(billions, instance):
    found = fitting_instance(int(billions * 1e9))
    assert f"{found.instance_type} {found.instance_size}" == instance


@pytest.mark.parametrize("where", ["", "checkpoint-100/"])
def test_a_trainers_folder_gives_its_adapter_and_none_of_its_clutter(tool, cloud, tmp_path, where):
    saved = {f"{where}{name}": data for name, data in (lora() | TOKENIZER | CLUTTER).items()}
    earlier = {f"checkpoint-20/{name}": data for name, data in lora("acme/gone").items()}
    result = tool("new", "mine", "--model", write_files(tmp_path / "out", saved | earlier))

    assert result.code == 0 and "push mine --create --weights" in result.err, result.err
    handler = find_handler("mine")
    names = {path.name for path in handler.folder.iterdir()}
    assert names >= {*lora(), *TOKENIZER, "runtime.lock", "ENDPOINT.md"} and not names & {*CLUTTER, "checkpoint-20"}
    model = handler.manifest.model
    assert (model.base, [each.source for each in model.adapters]) == ("acme/base", ["."])
    assert read_pins(handler.folder) == {"acme/base": cloud.hub.repos["acme/base"].head.sha}


def test_a_base_that_only_the_trainers_machine_had(tool, cloud, tmp_path, monkeypatch):
    commit = cloud.hub.repos["acme/base"].head.sha
    cached = write_files(tmp_path / "a", lora(f"/data/hub/models--acme--base/snapshots/{commit}"))
    assert tool("new", "cached", "--model", cached).code == 0
    assert find_handler("cached").manifest.model.base == f"acme/base@{commit}"

    unknown = write_files(tmp_path / "b", lora("/data/llama"))
    result = tool("new", "mine", "--model", unknown)
    assert result.code == 1 and "Set ADAPTER_BASE_MODEL" in result.err
    monkeypatch.setenv("ADAPTER_BASE_MODEL", "acme/base")
    assert tool("new", "mine", "--model", unknown).code == 0
    assert find_handler("mine").manifest.model.base == "acme/base"


def test_models_and_adapters_on_the_hub_are_named_and_pinned_but_not_copied(tool, cloud, monkeypatch):
    monkeypatch.setenv("BASE_MODEL", "")
    cloud.hub.seed("acme/lora", lora())
    assert tool("new", "mine", "--model", "acme/lora").code == 0
    handler = find_handler("mine")
    assert [each.source for each in handler.manifest.model.adapters] == ["acme/lora"]
    assert read_pins(handler.folder).keys() == {"acme/base", "acme/lora"} and not list(handler.folder.glob("adapter*"))


def test_a_whole_model_in_a_folder_becomes_the_handlers_own(tool, tmp_path):
    modules = {"modules.json": sentence_modules(("Pooling", "1_Pooling")), "1_Pooling/config.json": "{}"}
    assert tool("new", "mine", "--model", write_files(tmp_path / "out", LLAMA | TOKENIZER | modules)).code == 0
    handler = find_handler("mine")
    assert (handler.manifest.model.base, handler.manifest.model.task) == (None, "feature-extraction")
    assert all((handler.folder / name).is_file() for name in [*LLAMA, *modules])
    assert handler.examples and all(path.name.startswith("feature-extraction") for path in handler.examples)


@pytest.mark.parametrize(
    ("architecture", "task"),
    [("ViTForImageClassification", "image-classification"), ("YolosForObjectDetection", "object-detection")],
)
def test_a_model_for_images_needs_no_tokenizer(tool, cloud, architecture, task):
    config = json.dumps({"model_type": "vit", "architectures": [architecture]})
    weights = save({"classifier.weight": np.zeros((4, 2), np.float32)})
    cloud.hub.seed("acme/eye", {"config.json": config, "model.safetensors": weights, "preprocessor_config.json": "{}"})
    result = tool("new", "mine", "--model", "acme/eye")
    assert result.code == 0 and "error" not in result.err, result.err
    assert find_handler("mine").manifest.model.task == task


def head(labels):
    weights = save({"base_model.model.score.weight": np.zeros((labels, 2), np.float32)})
    return lora("acme/scorer", task_type="SEQ_CLS") | {"adapter_model.safetensors": weights}


MARKED = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
SAVED_CROSS_ENCODER = {"config_sentence_transformers.json": '{"model_type": "CrossEncoder"}'}


@pytest.mark.parametrize(
    ("name", "config", "adapter", "chosen", "task"),
    [
        ("scorer", MARKED, None, None, "text-ranking"),
        ("bge-reranker", {}, None, None, "text-ranking"),
        ("scorer", MARKED, None, "text-classification", "text-classification"),
        ("scorer", {}, None, None, "text-classification"),
        ("scorer", MARKED | {"problem_type": "regression"}, None, None, "text-classification"),
        ("scorer", MARKED, head(1), None, "text-ranking"),
        ("scorer", MARKED, head(3), None, "text-classification"),
        ("scorer", {"id2label": {}}, head(1) | SAVED_CROSS_ENCODER, None, "text-ranking"),
    ],
)
def test_one_label_makes_a_reranker_only_where_the_model_says_so(tool, cloud, name, config, adapter, chosen, task):
    config = {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "LABEL_0"}, **config}
    cloud.hub.seed(f"acme/{name}", LLAMA | TOKENIZER | {"config.json": json.dumps(config)})
    if adapter:
        cloud.hub.seed("acme/lora", adapter)
    assert _task_of(find_trained("acme/lora" if adapter else f"acme/{name}"), chosen).name == task


@pytest.mark.parametrize(
    ("name", "architecture", "task"),
    [
        ("t5-grammar", "T5", "text2text-generation"),
        ("t5-news-summary", "T5", "summarization"),
        ("mbart-french-summarizer", "MBart", "summarization"),
    ],
)
def test_its_name_makes_an_encoder_decoder_a_summarizer(tool, cloud, name, architecture, task):
    config = json.dumps({"architectures": [f"{architecture}ForConditionalGeneration"]})
    cloud.hub.seed(f"acme/{name}", LLAMA | TOKENIZER | {"config.json": config})
    assert _task_of(find_trained(f"acme/{name}"), None).name == task


def test_a_model_for_text_needs_a_tokenizer_and_the_advice_gives_it_one(tool, root, tmp_path, monkeypatch):
    folder = write_files(tmp_path / "out", LLAMA)
    result = tool("new", "mine", "--model", folder)
    assert result.code == 1 and "Set TOKENIZER" in result.err and not (root / "handlers/mine").exists()

    monkeypatch.setenv("TOKENIZER", "acme/base")
    assert tool("new", "mine", "--model", folder).code == 0
    manifest = find_handler("mine").manifest
    assert manifest.model.tokenizer == "acme/base"
    assert manifest.demo.variables["TOKENIZER"] == manifest.demo.variables["BASE_MODEL"]


@pytest.mark.parametrize("unfinished", ["adapter_config.json", "config.json", "checkpoint-9/trainer_state.json"])
def test_a_stopped_run_gives_the_last_checkpoint_that_has_weights(tool, tmp_path, unfinished):
    files = {f"checkpoint-5/{name}": data for name, data in lora().items()} | {unfinished: "{}"}
    result = tool("new", "mine", "--model", write_files(tmp_path / "out", files))
    assert result.code == 0 and "checkpoint-5" in result.err, result.err


@pytest.mark.parametrize(("dtype", "instance"), [("float16", "nvidia-l40s"), ("float32", "nvidia-l4")])
def test_the_hardware_fits_pickled_weights_too(tool, cloud, dtype, instance):
    config = json.loads(LLAMA["config.json"]) | {"torch_dtype": dtype}
    shard = "pytorch_model-00001-of-00001.bin"
    index = {"metadata": {"total_size": 26 * 10**9}, "weight_map": {"a": shard}}
    files = {"config.json": json.dumps(config), shard: "x", "pytorch_model.bin.index.json": json.dumps(index)}
    cloud.hub.seed("acme/old", files | TOKENIZER)
    assert tool("new", "mine", "--model", "acme/old").code == 0
    assert find_handler("mine").manifest.hardware.instance_type == instance


def test_a_quantised_base_gets_its_package_a_gpu_and_an_adapter_that_stays_attached(tool, cloud, tmp_path):
    config = json.loads(LLAMA["config.json"]) | {"quantization_config": {"quant_method": "bitsandbytes"}}
    cloud.hub.seed("acme/base-bnb-4bit", LLAMA | TOKENIZER | {"config.json": json.dumps(config)})
    assert tool("new", "mine", "--model", write_files(tmp_path / "out", lora("acme/base-bnb-4bit"))).code == 0
    handler = find_handler("mine")
    assert "\nbitsandbytes==" in (handler.folder / "runtime.lock").read_text()
    assert (handler.manifest.hardware.accelerator, handler.manifest.model.adapters[0].merge) == ("gpu", None)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--model", "./absent"], "neither a folder nor a Hub id"),
        (["--model", "tests"], "no config.json"),
        (["--model", "acme/absent"], "private or does not exist"),
        (["--task", "text-generation"], "--model"),
        (["--adapter", "apply"], "--model"),
    ],
)
def test_a_mistake_leaves_no_handler(tool, root, arguments, words):
    result = tool("new", "mine", *arguments)
    assert result.code and words in result.err and not (root / "handlers/mine").exists()


def test_a_timm_repo_is_called_that(tool, cloud):
    config = {"architecture": "resnet18", "num_classes": 1000, "pretrained_cfg": {"input_size": [3, 224, 224]}}
    cloud.hub.seed("acme/resnet", {"config.json": json.dumps(config), "model.safetensors": WEIGHTS})
    with pytest.raises(ValueError, match="acme/resnet") as failure:
        find_trained("acme/resnet")
    assert failure.value.kind == "timm-format"


def test_a_single_pickle_on_the_hub_is_counted_by_its_size(tool, cloud):
    cloud.hub.seed("acme/old", {"config.json": LLAMA["config.json"], "pytorch_model.bin": bytes(4000), **TOKENIZER})
    assert count_weights(find_trained("acme/old").plan.base) == 1000


def test_a_checkpoints_sampling_values_become_the_handlers_defaults(tool, cloud):
    config = {"repetition_penalty": 1.15, "num_beams": 4}
    cloud.hub.seed("acme/loops", LLAMA | TOKENIZER | {"generation_config.json": json.dumps(config)})
    result = tool("new", "mine", "--model", "acme/loops")
    folder = find_handler("mine").folder
    assert "    repetition_penalty: float = 1.15\n" in (folder / "interface.py").read_text()
    assert "1.15" in (folder / "ENDPOINT.md").read_text() and "num_beams" in result.err


@pytest.mark.parametrize(("dtype", "instance"), [("float32", "nvidia-l40s"), ("bfloat16", "nvidia-l4")])
def test_a_classifier_gets_hardware_for_the_precision_that_it_was_saved_in(tool, cloud, monkeypatch, dtype, instance):
    monkeypatch.setattr("handlerkit.commands.new.count_weights", lambda _: 7 * 10**9)
    config = {"model_type": "llama", "architectures": ["LlamaForSequenceClassification"], "dtype": dtype}
    cloud.hub.seed("acme/judge", LLAMA | TOKENIZER | {"config.json": json.dumps(config)})
    assert tool("new", "mine", "--model", "acme/judge").code == 0
    assert find_handler("mine").manifest.hardware.instance_type == instance


class TestAdapterBesideWeights:
    def test_it_is_refused_until_the_user_says_which(self, tool, root, tmp_path):
        folder = write_files(tmp_path / "out", LLAMA | TOKENIZER | lora())
        result = tool("new", "mine", "--model", folder)
        assert result.code and "--adapter apply" in result.err and not (root / "handlers/mine").exists()

        assert tool("new", "applied", "--model", folder, "--adapter", "apply").code == 0
        applied = find_handler("applied")
        assert [each.source for each in applied.manifest.model.adapters] == ["@base"]
        assert all((applied.folder / name).is_file() for name in LLAMA | lora())

        assert tool("new", "merged", "--model", folder, "--adapter", "merged").code == 0
        merged = find_handler("merged")
        assert not merged.manifest.model.already_merged and not list(merged.folder.glob("adapter*"))
        write_files(merged.folder, lora())
        result = tool("check", "merged")
        assert result.code == 1 and "already_merged" in result.out

    def test_on_the_hub_the_manifest_says_that_it_is_merged(self, tool, cloud):
        cloud.hub.seed("acme/both", LLAMA | TOKENIZER | lora())
        result = tool("new", "mine", "--model", "acme/both", "--adapter", "merged")
        assert result.code == 0 and "already_merged" not in result.err
        assert find_handler("mine").manifest.model.already_merged


class TestSeveralAdapters:
    def test_each_is_checked_pushed_and_answers_as_it_was_trained(self, tool, cloud, tmp_path):
        from support import stacks

        base = stacks.llama(tmp_path / "base")
        cloud.hub.seed("acme/tiny", {path.name: path.read_bytes() for path in (tmp_path / "base").iterdir()})
        models = {"none": base}
        for seed, name in enumerate(["north", "south"]):
            models[name] = stacks.train(base, tmp_path / name, seed=seed, lora_alpha=64, task_type="CAUSAL_LM")
            stacks.edit_json(tmp_path / name / "adapter_config.json", base_model_name_or_path="acme/tiny")
        cloud.hub.seed("acme/south", {path.name: path.read_bytes() for path in (tmp_path / "south").iterdir()})

        result = tool("new", "mine", "--model", tmp_path / "north", "--model", "acme/south")
        assert result.code == 0 and "error" not in result.err and "warning" not in result.err, result.err
        handler = find_handler("mine")
        assert read_pins(handler.folder).keys() == {"acme/tiny", "acme/south"}
        examples = [json.loads(path.read_text()) for path in handler.examples]
        assert {example["parameters"]["adapter"] for example in examples} == {"north", "south"}

        items = [{"prompt": "Hello", "adapter": name, "details": True, "max_new_tokens": 8} for name in models]
        write_files(tmp_path, {"ask.json": json.dumps({"inputs": items})})
        replies = json.loads(tool("run", "mine", tmp_path / "ask.json").out)
        prompt = stacks.torch.tensor([stacks.byte_tokenizer().encode("Hello")])
        expected = [model.generate(input_ids=prompt, max_new_tokens=8)[0, 5:].tolist() for model in models.values()]
        assert [[token["id"] for token in reply["details"]["tokens"]] for reply in replies] == expected
        assert len(set(map(tuple, expected))) == 3

        result = tool("push", "mine", "--create", "--weights")
        assert result.code == 0, result.err + result.out
        assert {f"adapters/north/{name}" for name in lora()} <= cloud.hub.repos["tester/mine"].head.files.keys()

    def test_folders_of_one_name_are_told_apart_by_their_parents(self, tool, tmp_path):
        first = write_files(tmp_path / "north/output", lora())
        second = write_files(tmp_path / "south co/output/checkpoint-5", lora())
        assert tool("new", "mine", "--model", first, "--model", second).code == 0
        names = [each.name for each in find_handler("mine").manifest.model.adapters]
        assert names == ["north-output", "south-co-output"]

    @pytest.mark.parametrize(
        ("second", "words"),
        [
            (lora("acme/other"), "acme/other"),
            (LLAMA | TOKENIZER, "whole model"),
            (lora(task_type="SEQ_CLS"), "text-classification"),
            (lora() | {"chat_template.jinja": "other"}, "chat template"),
            (None, "twice"),
        ],
    )
    def test_what_cannot_share_a_base_is_refused(self, tool, cloud, root, tmp_path, second, words):
        cloud.hub.seed("acme/other", LLAMA | TOKENIZER)
        first = write_files(tmp_path / "a", lora() | {"chat_template.jinja": "own"})
        result = tool(
            "new", "mine", "--model", first, "--model", write_files(tmp_path / "b", second) if second else first
        )
        assert result.code and words in result.err and not (root / "handlers/mine").exists(), result.err


class TestPins:
    @pytest.mark.parametrize(
        ("source", "base"), [([], "HuggingFaceTB/SmolLM2-135M-Instruct"), (["--from", "teapot"], "teapotai/teapotllm")]
    )
    def test_every_new_handler_is_pinned(self, tool, cloud, source, base):
        commit = cloud.hub.seed(base, LLAMA | TOKENIZER).head.sha
        result = tool("new", "mine", *source)
        assert result.code == 0 and "warning" not in result.err and commit[:12] in result.err, result.err
        assert read_pins(find_handler("mine").folder) == {base: commit}

    def test_pins_that_would_not_be_shipped_fail_the_check(self, tool, root):
        assert tool("new", "mine", "--model", "acme/base").code == 0
        git_commit(write_files(root, {".gitignore": "models.lock"}))
        result = tool("check", "mine")
        assert result.code == 1 and "Git ignores models.lock" in result.out

    def test_a_gated_model_is_pinned_too(self, tool, cloud):
        commit = cloud.hub.seed("teapotai/teapotllm", LLAMA | TOKENIZER, gated=True).head.sha
        result = tool("new", "mine", "--from", "teapot")
        assert result.code == 0 and "gated" in result.err
        assert read_pins(find_handler("mine").folder) == {"teapotai/teapotllm": commit}

    def test_without_the_hub_the_handler_is_made_and_the_user_is_told(self, tool, cloud):
        cloud.hub.fail("GET /api/", 500, times=50)
        result = tool("new", "mine")
        assert result.code == 0 and "stays unpinned" in result.err and "handlerkit lock" in result.err
        assert read_pins(find_handler("mine").folder) == {}


def sentence_modules(*later):
    entries = [("Transformer", ""), *later]
    return json.dumps([{"type": f"sentence_transformers.models.{name}", "path": path} for name, path in entries])


def test_a_routers_weights_are_copied_and_pushed(tool, cloud, tmp_path):
    routes = dict.fromkeys(["query_0_Dense", "document_0_Dense"], "sentence_transformers.models.Dense")
    saved = {"modules.json": sentence_modules(("Router", "1_Router"))}
    saved["1_Router/router_config.json"] = json.dumps({"types": routes})
    for route in routes:
        saved |= {f"1_Router/{route}/config.json": "{}", f"1_Router/{route}/model.safetensors": WEIGHTS}
    assert tool("new", "mine", "--model", write_files(tmp_path / "out", LLAMA | TOKENIZER | saved)).code == 0
    assert tool("push", "mine", "--create", "--weights", "--no-check").code == 0
    assert saved.keys() <= cloud.hub.repos["tester/mine"].head.files.keys()


def test_sentence_modules_that_no_starter_runs_are_refused(tool, root, tmp_path):
    router_first = {"modules.json": '[{"type": "sentence_transformers.models.Router", "path": ""}]'}
    result = tool("new", "mine", "--model", write_files(tmp_path / "out", router_first))
    assert result.code == 1 and "Router" in result.err and not (root / "handlers/mine").exists()


def test_check_refuses_such_modules_too_but_not_beneath_a_classifiers_adapter(tool, cloud, tmp_path):
    cloud.hub.seed("acme/embedder", LLAMA | TOKENIZER | {"modules.json": sentence_modules()})
    classifier = write_files(tmp_path / "out", lora("acme/embedder", task_type="SEQ_CLS"))
    result = tool("new", "judge", "--model", classifier)
    assert result.code == 0 and "SentenceTransformer" not in result.err

    assert tool("new", "mine", "--model", "acme/embedder").code == 0
    write_files(find_handler("mine").folder, LLAMA | TOKENIZER | {"modules.json": sentence_modules(("Dense", "1"))})
    result = tool("check", "mine")
    assert result.code == 1 and "lacks the config of its Dense" in result.out

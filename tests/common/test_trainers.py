"""Adapters as trainers save them. Each goes through start-up, `check` and `bake`, which must agree."""

import copy
import json
import logging
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from common.errors import Fault
from common.generate import Job, end_ids, generate
from common.loading.processor import load_processor
from common.manifest import load_manifest
from common.request import GenerationRequest
from common.stack import load_stack
from handlerkit.bake import folder
from handlerkit.checks import check_handler
from handlerkit.checks.model.fit import RENAMED_TYPES
from handlerkit.workspace import Handler
from support import ROOT, stacks, write_files
from support.hub import Hub
from support.stacks import ROWS, byte_tokenizer, edit_json, edit_tensors, first_output, llama, logits, same, train

pytestmark = pytest.mark.slow

TEAPOT = ROOT / "handlers/teapot"
WEIGHTS = "adapter_model.safetensors"
ENDS = ["embed_tokens", "lm_head"]
NEW = [ROWS, ROWS + 1]
TURNS = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>\n{% endfor %}"
merged_or_attached = pytest.mark.parametrize("merge", [True, False], ids=["merged", "attached"])


class Repo:
    """A handler's folder, with a base in `base` and adapters in folders beside its weights."""

    def __init__(self, root, job):
        self.folder, self.base, self.out, self.job = root / "mine", root / "mine/base", root / "out", job

    def declare(self, model="", **merges):
        model = f'base = "base"\ndevice_map = "cpu"\n{model}\n'
        for name, merge in merges.items():
            model += f'[[model.adapters]]\nname = "{name}"\nsource = "@base"\nsubfolder = "{name}"\n'
            model += f"merge = {json.dumps(merge)}\n"
        packages = json.dumps(load_manifest(TEAPOT).runtime.packages)
        files = {
            "handler.py": "from common.endpoint import Endpoint\nclass EndpointHandler(Endpoint): ...",
            "endpoint.toml": f"[model]\n{model}[runtime]\npackages = {packages}\n[hardware]\nmemory_gb = 1\n",
            "runtime.lock": (TEAPOT / "runtime.lock").read_bytes(),
        }
        write_files(self.folder, files)
        return self

    def load(self, **variables):
        return load_stack(load_manifest(self.folder).model, self.folder, variables)

    def findings(self, *severities):
        found = check_handler(Handler(self.folder), offline=True)
        return [each.problem for each in found if each.severity in severities]

    def start(self, *, unchecked=0):
        assert self.findings("error") == []
        assert len(self.findings("unchecked")) == unchecked
        return self.load()

    def bake(self, *merge):
        shutil.rmtree(self.out, ignore_errors=True)
        self.job.bake(self.folder, self.out, None, list(merge))
        return self.load(BASE_MODEL=str(self.out))

    def refused(self, kind, naming):
        with pytest.raises(Fault) as caught:
            self.load()
        assert (caught.value.kind, naming in str(caught.value)) == (kind, True), caught.value
        assert self.findings("error")
        return caught.value


@pytest.fixture
def repo(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(folder.CHILD)
    import bake_job

    return Repo(tmp_path, bake_job)


def save_tokenizer(place, *tokens, template=None):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(place)


class TestEndOfTurn:
    @pytest.mark.parametrize(
        ("template", "listed", "ends"),
        [
            (TURNS, None, {1, ROWS}),
            (TURNS.replace("m.content", "m.content[0]['text']"), None, {1, ROWS}),
            (TURNS.replace("<|end|>", ""), None, {1, ROWS + 1}),
            (TURNS.replace("<|end|>", "{{ '</s>' if loop.last else '<|end|>' }}"), None, {1}),
            (TURNS.replace("<|end|>", " and so on <|end|>"), None, {1}),
            ("{{ raise_exception('No.') }}", None, {1}),
            (None, ROWS, {1, ROWS}),
            (None, [ROWS + 1, 1, 99999], {1, ROWS + 1}),
        ],
    )
    def test_which_tokens_end_it(self, repo, template, listed, ends):
        train(llama(repo.base), repo.base / "a", rows=ROWS + 2, modules_to_save=ENDS)
        save_tokenizer(repo.base / "a", "<|end|>", "<|user|>", template=template)
        write_files(repo.base, {"a/generation_config.json": json.dumps({"eos_token_id": listed})})
        for stack in (repo.declare(a=True).start(), repo.bake()):
            assert end_ids(stack.model, stack.tokenizer) == ends
        plain = transformers.GenerationConfig.from_pretrained(repo.out).eos_token_id
        assert set(torch.tensor(plain).flatten().tolist()) == ends

    def test_a_reply_stops_there(self, repo):
        trained = train(llama(repo.base), repo.base / "a")
        prompt = [5, 9, 30]
        written = trained.generate(torch.tensor([prompt]), max_new_tokens=8)[0, 3:].tolist()
        write_files(repo.base, {"a/generation_config.json": json.dumps({"eos_token_id": written[3]})})
        stack = repo.declare(a=False).start()
        [reply] = generate(stack.model, stack.tokenizer, [Job(GenerationRequest(max_new_tokens=8), prompt)])
        assert reply.ids == written[: written.index(written[3])]

    def test_a_token_in_place_of_its_id(self, repo):
        train(llama(repo.base), repo.base / "a")
        write_files(repo.base, {"a/generation_config.json": '{"eos_token_id": "</s>"}'})
        repo.declare(a=True).refused("bad-file", "eos_token_id")


class TestTemplates:
    @merged_or_attached
    @pytest.mark.parametrize(
        ("files", "expected"),
        [
            (lambda place: write_files(place, {"chat_template.jinja": "\ufeffown"}), "own"),
            (save_tokenizer, "base's"),
            (
                lambda place: [save_tokenizer(place), edit_json(place / "tokenizer_config.json", chat_template="v4")],
                "v4",
            ),
        ],
    )
    def test_the_adapters_or_else_the_bases(self, repo, files, expected, merge):
        train(llama(repo.base), repo.base / "a")
        save_tokenizer(repo.base, template="base's")
        files(repo.base / "a")
        for stack in (repo.declare(a=merge).start(), repo.bake()):
            assert stack.tokenizer.apply_chat_template([{"role": "user", "content": ""}], tokenize=False) == expected

    @pytest.mark.parametrize("first", ["a's", None])
    def test_attached_adapters_that_were_trained_with_different_ones(self, repo, first):
        base = llama(repo.base)
        save_tokenizer(repo.base, template="base's")
        for name, template in {"a": first, "b": "b's"}.items():
            train(base, repo.base / name)
            save_tokenizer(repo.base / name, template=template)
        repo.declare(a=False, b=False).refused("templates-differ", "'a'")
        assert repo.declare('tokenizer = "base"', a=False, b=False).start().tokenizer.chat_template == "base's"

    def test_a_named_tokenizer_keeps_its_own(self, repo):
        train(llama(repo.base), repo.base / "a")
        save_tokenizer(repo.base / "a", template="adapter's")
        save_tokenizer(repo.folder / "words", template="named")
        assert repo.declare('tokenizer = "words"', a=False).start().tokenizer.chat_template == "named"
        assert repo.bake().tokenizer.chat_template == "named"

    @pytest.mark.parametrize("own", [None, "own"])
    def test_the_processor_gets_it_too(self, repo, own):
        config = transformers.LlavaConfig(
            text_config=transformers.LlamaConfig(vocab_size=ROWS, **stacks.SMALL),
            vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **stacks.SMALL),
        )
        train(stacks.saved(transformers.LlavaForConditionalGeneration(config), repo.base), repo.base / "a")
        transformers.LlavaProcessor(transformers.CLIPImageProcessorPil(), byte_tokenizer()).save_pretrained(repo.base)
        write_files(repo.base, {"chat_template.json": '{"chat_template": "with images"}'})
        edit_json(repo.base / "tokenizer_config.json", chat_template="text only")
        save_tokenizer(repo.base / "a", template=own)
        for stack in (repo.declare('auto_class = "AutoModelForImageTextToText"', a=True).start(), repo.bake()):
            assert stack.processor.tokenizer is stack.tokenizer
            assert stack.processor.chat_template == (own or "with images")
            assert stack.tokenizer.chat_template == (own or "text only")
        (repo.base / "chat_template.json").unlink()
        assert load_processor(repo.load().plan, byte_tokenizer()).chat_template == (own or "text only")


class TestTwoTokenizers:
    @pytest.fixture(autouse=True)
    def two(self, repo):
        base = llama(repo.base)
        train(base, repo.base / "a", rows=ROWS + 1, modules_to_save=ENDS)
        train(base, repo.base / "b", seed=2)
        save_tokenizer(repo.base / "a", "<tool>")

    @merged_or_attached
    def test_the_one_that_covers_both(self, repo, merge):
        save_tokenizer(repo.base / "b")
        stack, baked = repo.declare(a=merge, b=True).start(), repo.bake()
        assert stack.tokenizer.encode("<tool>") == baked.tokenizer.encode("<tool>") == [ROWS]
        assert same(logits(baked.model), logits(stack.model))

    def test_two_tokens_with_one_id(self, repo):
        save_tokenizer(repo.base / "b", "<think>")
        repo.declare(a=True, b=True).refused("tokenizers-differ", "<tool>")
        with pytest.raises(Fault) as caught:
            repo.bake()
        assert caught.value.kind == "tokenizers-differ"
        assert repo.load(TOKENIZER=str(repo.base / "a")).tokenizer.encode("<tool>") == [ROWS]


class TestTrainableTokens:
    @merged_or_attached
    @pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
    @pytest.mark.parametrize(
        ("indices", "rows"),
        [
            ([77, 40], None),
            (NEW, ROWS + 2),
            ({"embed_tokens": NEW, "lm_head": NEW}, ROWS + 2),
            ({"embed_tokens": [40], "lm_head": [9]}, None),
            ({"embed_tokens": [40], "lm_head": NEW}, ROWS + 2),
            ({"lm_head": [40]}, None),
        ],
        ids=json.dumps,
    )
    def test_pefts_logits(self, repo, indices, rows, tied, merge):
        base = llama(repo.base, tied=tied)
        trained = train(base, repo.base / "a", rows=rows, trainable_token_indices=indices)
        ids = torch.tensor([[1, 40, 77, 9, *NEW]]) % (rows or ROWS)
        for stack in (repo.declare(a=merge).start(), repo.bake()):
            assert same(logits(stack.model, ids), logits(trained, ids))
            if not merge:
                with stack.using():
                    assert same(logits(stack.model)[..., :ROWS], logits(base))
                assert same(logits(stack.model, ids), logits(trained, ids))

    @merged_or_attached
    @pytest.mark.parametrize(
        ("tied", "indices", "loads"), [(True, NEW, True), (True, NEW[1:], False), (False, NEW, False)]
    )
    def test_new_rows_saved_without_the_embedding(self, repo, tied, indices, loads, merge):
        trained = train(llama(repo.base, tied=tied), repo.base / "a", rows=ROWS + 2, trainable_token_indices=indices)
        trained.save_pretrained(repo.base / "a", save_embedding_layers=False)
        repo.declare(a=merge)
        if loads:
            ids = torch.tensor([[1, *NEW]])
            assert same(logits(repo.start().model, ids), logits(trained, ids))
        else:
            repo.refused("untrained-rows", "rows")

    def test_two_attached_adapters_keep_to_their_own_rows(self, repo):
        base = llama(repo.base, tied=True)
        one = train(base, repo.base / "one", trainable_token_indices=[40, 9])
        two = train(base, repo.base / "two", seed=2, trainable_token_indices=[77, 9])
        both = logits(repo.declare(one=True, two=True).start().model)
        stack = repo.declare(one=False, two=False).start()
        for names, reference in [(["two"], two), (["one"], one), ([], base)]:
            with stack.using(*names):
                assert same(logits(stack.model), logits(reference))
            with stack.using("one", "two"):
                assert same(logits(stack.model), both)

    @pytest.mark.parametrize(("indices", "naming"), [([1, 2, 3], "wrong shape"), (None, "does not use")])
    def test_a_config_of_other_rows(self, repo, indices, naming):
        train(llama(repo.base), repo.base / "a", trainable_token_indices=[40])
        edit_json(repo.base / "a/adapter_config.json", trainable_token_indices=indices)
        repo.declare(a=True).refused("misfit", naming)


def mixture(place, family):
    torch.manual_seed(0)
    sizes = stacks.SMALL | {"vocab_size": ROWS, "num_key_value_heads": 2, "initializer_range": 0.2}
    sizes |= {"num_experts_per_tok": 2, "intermediate_size": 24}
    if family == "Qwen2Moe":
        sizes |= {"num_experts": 3, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 8}
    else:
        sizes |= {"num_local_experts": 3}
    kind = getattr(transformers, f"{family}ForCausalLM")
    return stacks.saved(kind(kind.config_class(**sizes)), place)


def train_each_expert(repo, targets, **options):
    """A LoRA as PEFT saves it on transformers 4, where the modules are those of the files. Returns the sum."""
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=targets, lora_dropout=0.1, **options)
    config.save_pretrained(repo.base / "a")
    state, lora = load_file(repo.base / "model.safetensors"), {}
    for key, weight in state.items():
        module = key.removesuffix(".weight")
        name = module.rpartition(".")[2]
        if name in targets:
            rank, alpha = config.rank_pattern.get(name, 2), config.alpha_pattern.get(name, 6)
            a, b = 0.1 * torch.randn(rank, weight.shape[1]), 0.1 * torch.randn(len(weight), rank)
            lora |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
            state[key] = weight + alpha / rank ** (0.5 if config.use_rslora else 1) * b @ a
    save_file(lora, repo.base / "a" / WEIGHTS)
    summed = write_files(repo.out.with_name("summed"), {"config.json": (repo.base / "config.json").read_text()})
    save_file(state, summed / "model.safetensors")
    return transformers.AutoModelForCausalLM.from_pretrained(summed)


class TestExperts:
    BOTH = ("mlp.experts.gate_up_proj", "mlp.experts.down_proj")

    @merged_or_attached
    @pytest.mark.parametrize(
        ("family", "options"),
        [
            ("Mixtral", {"target_parameters": BOTH}),
            ("Mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
            ("GptOss", {"target_parameters": BOTH, "target_modules": []}),
            ("Qwen2Moe", {"target_parameters": BOTH[1:], "target_modules": r".*\.q_proj"}),
            ("Qwen2Moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
        ],
        ids=json.dumps,
    )
    def test_target_parameters(self, repo, family, options, merge):
        base = mixture(repo.base, family)
        trained = train(base, repo.base / "a", **copy.deepcopy(options))
        assert not same(logits(base), logits(trained), 0.01)
        stack = repo.declare(a=merge).start()
        assert same(logits(stack.model), logits(trained))
        assert same(logits(repo.bake("a").model), logits(trained))
        with stack.using():
            assert same(logits(stack.model), logits(trained if merge else base))

    @merged_or_attached
    @pytest.mark.parametrize(
        ("family", "targets", "options"),
        [
            ("Mixtral", ["q_proj", "w1", "w2", "w3", "gate"], {}),
            ("Mixtral", ["w3"], {"use_rslora": True}),
            ("Qwen2Moe", ["gate_proj", "up_proj", "down_proj"], {"use_rslora": True}),
            ("Qwen2Moe", ["gate_proj", "up_proj"], {"rank_pattern": {"up_proj": 3}, "alpha_pattern": {"gate_proj": 1}}),
        ],
        ids=json.dumps,
    )
    def test_a_lora_for_each_expert(self, repo, family, targets, options, merge):
        mixture(repo.base, family)
        expected = logits(train_each_expert(repo, targets, **options))
        assert same(logits(repo.declare(a=merge).start().model), expected)
        assert same(logits(repo.bake("a").model), expected)

    def test_pefts_own_conversion_agrees(self, repo):
        base = mixture(repo.base, "Mixtral")
        train_each_expert(repo, ["q_proj", "w1", "w2", "w3"])
        edit_json(repo.base / "a/adapter_config.json", lora_dropout=0)
        assert same(
            logits(repo.declare(a=True).start().model), logits(peft.PeftModel.from_pretrained(base, repo.base / "a"))
        )

    @pytest.mark.parametrize(
        ("change", "naming"),
        [
            (lambda file: {key: file[key] for key in file if "experts.1." not in key}, "missing"),
            (lambda file: {key.replace("experts.1.", "experts.7."): file[key] for key in file} | file, "does not use"),
            (lambda file: {key: file[key][:, :-1] for key in file}, "wrong shape"),
        ],
    )
    def test_experts_that_do_not_fit(self, repo, change, naming):
        mixture(repo.base, "Mixtral")
        train_each_expert(repo, ["w2"])
        edit_tensors(repo.base / "a" / WEIGHTS, change)
        repo.declare(a=True).refused("misfit", naming)

    @pytest.mark.parametrize(
        ("change", "naming"),
        [
            (lambda file: {key: file[key] for key in file if "base_layer" not in key}, "missing"),
            (lambda file: {key: file[key][:, :-1] for key in file if "experts" in key}, "wrong shape"),
        ],
    )
    def test_parameters_that_do_not_fit(self, repo, change, naming):
        train(mixture(repo.base, "Mixtral"), repo.base / "a", target_parameters=self.BOTH, target_modules=[])
        edit_tensors(repo.base / "a" / WEIGHTS, change)
        repo.declare(a=True).refused("misfit", naming)

    def test_several_stay_attached_if_their_parameters_are_the_same(self, repo):
        base = mixture(repo.base, "Mixtral")
        references = {"a": train_each_expert(repo, ["w1", "w2"]), "plain": train(base, repo.base / "plain")}
        references["b"] = train(base, repo.base / "b", seed=2, target_parameters=self.BOTH)
        stack = repo.declare(a=False, plain=False, b=False).start()
        for name, reference in references.items():
            with stack.using(name):
                assert same(logits(stack.model), logits(reference))
        train(base, repo.base / "c", target_parameters=self.BOTH[:1])
        repo.declare(b=False, c=False).refused("attached-parameters", "down_proj")
        assert repo.declare(b=False, c=True).start().attached == ["b"]


class TestOtherTasks:
    @pytest.mark.parametrize(
        ("saved_as", "task", "target", "unchecked"),
        [
            ("BertForSequenceClassification", "SequenceClassification", "query", 0),
            ("DistilBertForMaskedLM", "SequenceClassification", "q_lin", 0),
            ("BertModel", "TokenClassification", "query", 0),
            ("ViTForImageClassification", "ImageClassification", "q_proj", 1),
            ("Wav2Vec2ForPreTraining", "AudioClassification", "q_proj", 0),
        ],
    )
    def test_a_classifier_whose_head_is_the_adapters(self, repo, saved_as, task, target, unchecked):
        stacks.encoder(repo.base, saved_as)
        auto_class = getattr(transformers, f"AutoModelFor{task}")
        fresh = auto_class.from_pretrained(repo.base, id2label=dict(enumerate("abc")), ignore_mismatched_sizes=True)
        head = ["classifier", "pre_classifier", "projector"]
        trained = train(fresh, repo.base / "a", target_modules=[target], modules_to_save=head)
        fresh.config.save_pretrained(repo.base / "a")
        repo.declare(f'auto_class = "AutoModelFor{task}"', a=True).start(unchecked=unchecked)
        repo.bake()
        baked = auto_class.from_pretrained(repo.out)
        assert same(first_output(baked), first_output(trained))
        assert baked.config.id2label[2] == "c"

    def test_a_classifier_with_no_head(self, repo):
        stacks.encoder(repo.base, "BertForMaskedLM")
        repo.declare('auto_class = "AutoModelForSequenceClassification"').refused("misfit", "classifier.bias")

    def test_an_embedder_on_a_checkpoint_with_a_head(self, repo):
        stacks.encoder(repo.base, "DistilBertForMaskedLM")
        trained = train(transformers.AutoModel.from_pretrained(repo.base), repo.base / "a", target_modules=["q_lin"])
        for stack in (repo.declare('auto_class = "AutoModel"', a=True).start(), repo.bake()):
            assert same(first_output(stack.model), first_output(trained))

    def test_a_vit_adapter_with_the_names_of_transformers_4(self, repo):
        stacks.encoder(repo.base, "ViTModel")
        base = transformers.AutoModel.from_pretrained(repo.base)
        trained = train(base, repo.base / "a", target_modules=["q_proj"], alpha_pattern={"q_proj": 30})
        edit_json(repo.base / "a/adapter_config.json", target_modules=["query"], alpha_pattern={"query": 30})
        names = ("layers.0.attention.q_proj", "encoder.layer.0.attention.attention.query")
        edit_tensors(repo.base / "a" / WEIGHTS, lambda file: {key.replace(*names): file[key] for key in file})
        assert same(first_output(repo.declare('auto_class = "AutoModel"', a=True).start().model), first_output(trained))

    def test_the_renamed_architectures_on_record_are_those_of_this_transformers(self):
        assert stacks.renamed_types() == RENAMED_TYPES


class TestOutputFolders:
    @pytest.mark.parametrize("change", [lambda file: {}, lambda file: {key: torch.empty(0) for key in file}])
    def test_a_file_with_no_tensors(self, repo, change):
        train(llama(repo.base), repo.base / "a")
        edit_tensors(repo.base / "a" / WEIGHTS, change)
        assert repo.declare(a=True).refused("bad-file", WEIGHTS).source.subfolder == "a"
        assert WEIGHTS in repo.findings("error")[0]

    def test_what_else_a_trainer_leaves(self, repo):
        base, run = llama(repo.base), repo.base / "run"
        for step in (500, 1000):
            train(base, run / f"checkpoint-{step}", seed=step)
        with pytest.raises(Fault) as caught:
            repo.declare(run=True).load()
        assert (caught.value.kind, caught.value.fix.endswith("checkpoint-1000.")) == ("missing-file", True)
        trained = train(base, run)
        base.config.save_pretrained(run)
        write_files(run, {"training_args.bin": b"\x80", "trainer_state.json": "{}", "README.md": "A card."})
        edit_json(run / "adapter_config.json", unsloth_fixed=True, auto_mapping={"parent_library": "transformers"})
        assert same(logits(repo.start().model), logits(trained))
        assert same(logits(repo.declare().load(BASE_MODEL=str(run)).model), logits(trained))

    def test_unsloths_4bit_base(self, repo, monkeypatch):
        name = "unsloth/tiny-unsloth-bnb-4bit"
        train(llama(repo.base), repo.folder / "run")
        edit_json(repo.folder / "run/adapter_config.json", base_model_name_or_path=name)
        repo.declare('quantization = "4bit"').load().model.save_pretrained(repo.base)
        with Hub() as hub:
            hub.patch(monkeypatch)
            hub.seed(name, repo.base)
            monkeypatch.setenv("BASE_MODEL", str(repo.folder / "run"))
            assert repo.declare().load(BASE_MODEL=str(repo.folder / "run")).attached == ["adapter"]
            with pytest.raises(ValueError) as caught:
                repo.bake()
        assert (caught.value.kind, caught.value.fix) == ("quantised-merge", "Set ADAPTER_BASE_MODEL to unsloth/tiny.")


@pytest.mark.parametrize(("merge", "warned"), [([], 0), (["a"], 1), (["a", "b"], 0)])
def test_baking_one_of_two_attached_adapters_warns_of_the_other(repo, caplog, merge, warned):
    base = llama(repo.base)
    for name in "ab":
        train(base, repo.base / name)
    repo.declare(a=False, b=False).bake(*merge)
    warnings = [each for each in caplog.records if (each.name, each.levelno) == ("handlerkit", logging.WARNING)]
    opening = "warning: The answers of b will change, since it will always run on top of a."
    assert [each.getMessage().startswith(opening) for each in warnings] == [True] * warned

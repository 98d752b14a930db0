"""Loaded stacks against references that share no code with them: matrix arithmetic, or PEFT's training-time model."""

import dataclasses
import json
import sys
from contextlib import contextmanager

import pytest
import torch
import transformers
from safetensors.torch import load_file

from common import machine
from common.env import ModelSettings
from common.errors import Fault
from common.manifest import Adapter, Manifest, Model
from common.stack import load_stack
from support import import_file
from support.hub import Hub
from support.stacks import ROWS, byte_tokenizer, edit_json, edit_tensors, encoder, llama, logits, same, saved, t5, train

WEIGHTS = "adapter_model.safetensors"
ENDS = ["embed_tokens", "lm_head"]
GROWN = ROWS + 6
NEW_IDS = torch.tensor([[1, 40, ROWS + 1, 200, GROWN - 1]])
merged_or_attached = pytest.mark.parametrize("merge", [True, False], ids=["merged", "attached"])


def load(repo, *names, merge=True, **options):
    adapters = [Adapter(name=name, subfolder=name, merge=merge) for name in names]
    return load_stack(Model(**{"base": "base", "adapters": adapters, "device_map": "cpu"} | options), repo, {})


@contextmanager
def refused(kind, match):
    with pytest.raises(Fault, match=match) as caught:
        yield
    assert caught.value.kind == kind
    assert caught.value.fix


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def base(tmp_path):
    return llama(tmp_path / "base")


def test_two_adapters_on_a_grown_vocabulary_equal_the_matrix_arithmetic(tmp_path, base):
    first = train(base, tmp_path / "first", rows=GROWN, modules_to_save=ENDS, lora_alpha=16)
    train(first.merge_and_unload(), tmp_path / "second", seed=2, target_modules=["q_proj", "up_proj"], lora_alpha=2)
    before = snapshot(tmp_path)

    state = load_file(tmp_path / "base/model.safetensors")
    for name, scale in (("first", 16 / 4), ("second", 2 / 4)):
        file = {
            key.removeprefix("base_model.model."): each for key, each in load_file(tmp_path / name / WEIGHTS).items()
        }
        state |= {key: each for key, each in file.items() if key in state}
        for key in (key for key in file if "lora_A" in key):
            state[key.replace(".lora_A", "")] += scale * file[key.replace("lora_A", "lora_B")] @ file[key]
    reference = transformers.LlamaForCausalLM(
        transformers.AutoConfig.from_pretrained(tmp_path / "base", vocab_size=GROWN)
    )
    reference.load_state_dict(state)

    for merges in [(True, True), (True, False), (False, True), (False, False)]:
        adapters = [Adapter(name=n, subfolder=n, merge=m) for n, m in zip(("first", "second"), merges, strict=True)]
        stack = load(tmp_path, adapters=adapters)
        with stack.using(*stack.attached):
            assert same(logits(stack.model, NEW_IDS), logits(reference, NEW_IDS)), merges
        assert stack.model.config.vocab_size == GROWN
    assert snapshot(tmp_path) == before


@merged_or_attached
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"layers.0.self_attn.q_proj": 3}},
        {"target_modules": "all-linear", "lora_dropout": 0.5},
        {"target_modules": r".*layers\.1\..*_proj"},
        {"layers_to_transform": [1], "modules_to_save": ["norm"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"rows": GROWN},
        {"rows": GROWN, "modules_to_save": ENDS},
        {"rows": GROWN, "modules_to_save": ["embed_tokens"]},
        {"rows": GROWN, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"rows": GROWN, "target_modules": ["q_proj", *ENDS]},
        {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=json.dumps,
)
def test_an_adapter_gives_the_logits_that_it_gave_in_training(tmp_path, options, tied, merge):
    base = llama(tmp_path / "base", tied=tied)
    trained = train(base, tmp_path / "a", **options)
    ids = NEW_IDS if "rows" in options else NEW_IDS % ROWS
    stack = load(tmp_path, "a", merge=merge)
    assert same(logits(stack.model, ids), logits(trained, ids))
    if not merge:
        with stack.using():
            # A grown head is multiplied in other tiles, which can round the last bit differently.
            torch.testing.assert_close(logits(stack.model)[..., :ROWS], logits(base), atol=2e-6, rtol=0)


def test_trained_biases_load(tmp_path):
    trained = train(llama(tmp_path / "base", attention_bias=True), tmp_path / "a", bias="all")
    assert same(logits(load(tmp_path, "a").model), logits(trained))


def test_a_tied_head_stays_tied_while_it_can(tmp_path):
    base = llama(tmp_path / "base", tied=True)
    train(base, tmp_path / "grown", rows=GROWN)
    train(base, tmp_path / "split", modules_to_save=ENDS)
    grown, split = load(tmp_path, "grown").model, load(tmp_path, "split").model
    assert grown.lm_head.weight is grown.model.embed_tokens.weight
    assert (grown.config.tie_word_embeddings, split.config.tie_word_embeddings) == (True, False)


@merged_or_attached
def test_an_encoder_decoder(tmp_path, merge):
    trained = train(t5(tmp_path / "base"), tmp_path / "a", rows=GROWN, target_modules=["q", "v"])
    stack = load(tmp_path, "a", merge=merge, auto_class="AutoModelForSeq2SeqLM")
    assert same(logits(stack.model, NEW_IDS), logits(trained, NEW_IDS))


@merged_or_attached
def test_a_vision_adapter_saved_before_transformers_moved_its_modules(tmp_path, merge):
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(vocab_size=ROWS, **small),
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **small),
        image_token_index=5,
    )
    base = saved(transformers.LlavaForConditionalGeneration(config), tmp_path / "base")
    trained = train(base, tmp_path / "a", target_modules=r"model\.language_model\..*q_proj")
    edit_json(tmp_path / "a/adapter_config.json", target_modules=r"language_model\.model\..*q_proj")
    edit_tensors(
        tmp_path / "a" / WEIGHTS,
        lambda file: {key.replace(".model.language_model.", ".language_model.model."): file[key] for key in file},
    )
    stack = load(tmp_path, "a", merge=merge, auto_class="AutoModelForImageTextToText")
    assert same(logits(stack.model), logits(trained))


class TestRows:
    @pytest.mark.parametrize("added", [0, 4, 6])
    def test_they_are_the_adapters_and_may_outnumber_the_tokens(self, tmp_path, base, added):
        trained = train(base, tmp_path / "a", rows=GROWN, modules_to_save=ENDS)
        byte_tokenizer(added).save_pretrained(tmp_path / "a")
        stack = load(tmp_path, "a")
        assert len(stack.tokenizer) == ROWS + added
        assert same(logits(stack.model, NEW_IDS), logits(trained, NEW_IDS))

    def test_a_token_without_one_is_refused(self, tmp_path, base):
        train(base, tmp_path / "a", rows=GROWN, modules_to_save=ENDS)
        byte_tokenizer(7).save_pretrained(tmp_path / "a")
        with refused("missing-rows", r"264 embedding rows.*'word6'.*nothing trained.*TOKENIZER"):
            load(tmp_path, "a")

    @merged_or_attached
    @pytest.mark.parametrize("options", [{"modules_to_save": ENDS}, {"target_modules": ENDS}])
    def test_they_never_shrink(self, tmp_path, base, options, merge):
        wide = train(base, tmp_path / "wide", rows=GROWN, modules_to_save=ENDS).merge_and_unload()
        train(base, tmp_path / "narrow", seed=2, **options)
        stack = load(tmp_path, "wide", "narrow", merge=merge)
        with stack.using(*stack.attached):
            assert torch.equal(stack.model.get_input_embeddings()(NEW_IDS[0, -1:]), wide.model.embed_tokens.weight[-1:])
            assert logits(stack.model, NEW_IDS).shape[-1] == GROWN

    @pytest.mark.parametrize(
        ("options", "dropped", "kind", "message"),
        [
            ({}, "lm_head", "untrained-rows", "264 embedding rows and 258 rows in its head"),
            ({}, "embed_tokens", "untrained-rows", "258 embedding rows and 264 rows in its head"),
            (
                {"target_modules": ENDS},
                "base_layer",
                "untrained-rows",
                "no weights hold the last 6.*save_embedding_layers",
            ),
            ({"modules_to_save": ENDS}, "lm_head", "misfit", r"missing \(lm_head.weight\)"),
        ],
    )
    def test_those_that_nothing_trained_are_refused(self, tmp_path, base, options, dropped, kind, message):
        train(base, tmp_path / "a", rows=GROWN, **options)
        edit_tensors(tmp_path / "a" / WEIGHTS, lambda file: {key: file[key] for key in file if dropped not in key})
        with refused(kind, message):
            load(tmp_path, "a")


class TestWrongWeights:
    @pytest.mark.parametrize("file", [f"a/{WEIGHTS}", "base/model.safetensors"])
    @pytest.mark.parametrize(
        ("change", "message"),
        [
            (lambda file, key: {each: file[each] for each in file if each != key}, r"1 tensor\(s\) missing"),
            (lambda file, key: file | {key.replace("layers.1", "layers.7"): file[key]}, "does not use.*layers.7"),
            (lambda file, key: file | {key: file[key][:, :-1]}, r"wrong shape.*63\] but the model's is .*64\]"),
        ],
    )
    def test_a_key_that_does_not_fit(self, tmp_path, base, file, change, message):
        train(base, tmp_path / "a")
        key = min(key for key in load_file(tmp_path / file) if "layers.1.self_attn.q_proj" in key)
        edit_tensors(tmp_path / file, lambda tensors: change(tensors, key))
        with refused("misfit", message):
            load(tmp_path, "a")

    @pytest.mark.parametrize("file", [f"a/{WEIGHTS}", "base/model.safetensors"])
    def test_a_file_cut_short(self, tmp_path, base, file):
        train(base, tmp_path / "a")
        (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-100])
        with refused("bad-file", "Get it again"):
            load(tmp_path, "a")

    @pytest.mark.parametrize(
        ("changes", "kind", "message"),
        [
            ({"target_modules": ["c_attn"]}, "misfit", "c_attn.*not found.*BASE_MODEL"),
            ({"r": 8}, "misfit", "wrong shape"),
            ({"peft_type": "PROMPT_TUNING"}, "unsupported-adapter", "PROMPT_TUNING, which a stack cannot apply"),
            ({"init_lora_weights": "pissa"}, "unsupported-adapter", "pissa, which a stack cannot apply"),
        ],
    )
    def test_an_adapter_config_that_does_not_fit(self, tmp_path, base, changes, kind, message):
        train(base, tmp_path / "a")
        edit_json(tmp_path / "a/adapter_config.json", **changes)
        with refused(kind, message):
            load(tmp_path, "a")


class TestAttached:
    @pytest.fixture
    def extra(self, tmp_path, base):
        """An adapter with full-path targets and extra weights, all under another prefix; and its reference."""
        trained = train(base, tmp_path / "a", target_modules=["model.layers.0.mlp.up_proj"])
        edit_json(tmp_path / "a/adapter_config.json", target_modules=["llm.layers.0.mlp.up_proj"])
        edit_tensors(
            tmp_path / "a" / WEIGHTS, lambda f: {key.replace("model.layers", "llm.layers"): f[key] for key in f}
        )
        norm = trained.get_base_model().model.norm.weight
        norm.data = torch.rand_like(norm)
        torch.save({"base_model.model.llm.norm.weight": norm}, tmp_path / "a/extra.bin")
        adapter = Adapter(name="train", subfolder="a", merge=False, extra_weights=["extra.bin"])
        return Model(base="base", adapters=[adapter], renames={r"^llm\.": "model."}, device_map="cpu"), trained

    def test_extra_weights_are_renamed_and_swapped(self, tmp_path, base, extra):
        model, trained = extra
        stack = load_stack(model, tmp_path, {})
        for _ in range(2):
            with stack.using():
                assert torch.equal(logits(stack.model), logits(base))
            with stack.using("train"):
                assert same(logits(stack.model), logits(trained))

    def test_extra_weights_under_an_unknown_prefix_stop_the_start(self, tmp_path, extra):
        with refused("misfit", r"does not use \(llm.norm.weight\).*model.renames"):
            load_stack(dataclasses.replace(extra[0], renames={r"^llm\.layers": "model.layers"}), tmp_path, {})

    def test_nothing_leaks_between_requests(self, tmp_path, base):
        one = train(base, tmp_path / "one", rows=GROWN, modules_to_save=ENDS)
        two = train(base, tmp_path / "two", seed=2, modules_to_save=["norm"])
        stack = load(tmp_path, "one", "two", merge=False)
        for names, reference in [(["two"], two), (["one"], one), ([], base), (["two"], two)]:
            with pytest.raises(RuntimeError, match="failed"), stack.using(*names):
                found, expected = logits(stack.model), logits(reference)
                assert same(found[..., : expected.shape[-1]], expected)
                assert not found.softmax(-1)[..., expected.shape[-1] :].any()
                assert logits(stack.model, NEW_IDS).argmax(-1).max() < expected.shape[-1]
                raise RuntimeError("The request failed.")
            with refused("no-adapter-chosen", r"\['one', 'two'\].*stack.using"):
                logits(stack.model)
        with refused("unknown-adapter", r"no attached adapter 'three'.*\['one', 'two'\]"):
            stack.using("three")


class TestQuantised:
    def test_the_variable_counts_only_where_it_is_a_setting(self, tmp_path, base):
        @dataclasses.dataclass(kw_only=True)
        class Declaring(ModelSettings):
            quantization: str | None = "4bit"

        model = Manifest(model=Model(base="base", device_map="cpu")).model
        for settings, layer in [(ModelSettings(), "Linear"), (Declaring(), "Linear4bit")]:
            stack = load_stack(model, tmp_path, {"QUANTIZATION": "4bit"}, settings=settings)
            assert type(stack.model.model.layers[0].mlp.up_proj).__name__ == layer

    def test_merging_needs_the_opt_in(self, tmp_path, base):
        trained = train(base, tmp_path / "a", lora_alpha=64)
        with refused("quantised-merge", r"changes the output.*merge_quantized"):
            load(tmp_path, "a", quantization="4bit")
        found = logits(load(tmp_path, "a", quantization="4bit", merge_quantized=True).model)
        assert (found - logits(trained)).norm() < (found - logits(base)).norm() / 2

    @pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=pytest.mark.gpu)])
    def test_an_attached_adapter_equals_pefts(self, tmp_path, base, device):
        import peft

        train(base, tmp_path / "a", rows=GROWN, modules_to_save=[*ENDS, "layers.0.mlp.up_proj"])
        stack = load(tmp_path, "a", merge=False, quantization="4bit", dtype="float32", device_map=device)
        nf4 = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", llm_int8_skip_modules=["lm_head", "layers.0.mlp.up_proj"]
        )
        plain = type(base).from_pretrained(tmp_path / "base", quantization_config=nf4, device_map=device)
        plain.resize_token_embeddings(GROWN, mean_resizing=False)
        assert same(logits(stack.model), logits(peft.PeftModel.from_pretrained(plain, tmp_path / "a")), 1e-4)

    def test_adapters_that_state_no_merge_stay_attached_and_on(self, tmp_path, base):
        for seed, name in enumerate("ab"):
            train(base, tmp_path / name, seed=seed)
        stack = load(tmp_path, "a", "b", merge=None, quantization="4bit")
        chosen = load(tmp_path, "a", "b", merge=False, quantization="4bit")
        with chosen.using("a", "b"):
            assert torch.equal(logits(stack.model), logits(chosen.model))

    def test_a_quantised_checkpoint_loads_as_it_is_and_its_own_adapter_stays_attached(self, tmp_path, base):
        load(tmp_path, quantization="4bit").model.save_pretrained(tmp_path / "nf4")
        train(base, tmp_path / "repo")
        byte_tokenizer().save_pretrained(tmp_path / "repo")
        stack = load_stack(Model(quantization="8bit"), tmp_path / "repo", {"BASE_MODEL": str(tmp_path / "nf4")})
        assert stack.attached == ["adapter"]
        assert type(stack.model.model.layers[0].mlp.up_proj).__name__ == "Linear4bit"


class TestRepos:
    def test_an_adapter_without_a_config_json_goes_on_its_base(self, tmp_path, base):
        trained = train(base, tmp_path / "repo")
        stack = load_stack(Manifest(model=Model(base="acme/default", device_map="cpu")).model, tmp_path / "repo", {})
        assert same(logits(stack.model), logits(trained))

    def test_an_adapter_left_beside_merged_weights_is_not_applied_again(self, tmp_path, base):
        merged = saved(train(base, tmp_path / "a").merge_and_unload(), tmp_path / "repo")
        train(base, tmp_path / "repo")
        model = Model(device_map="cpu", already_merged=True)
        assert same(logits(load_stack(model, tmp_path / "repo", {}).model), logits(merged))

    @pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
    def test_configs_as_windows_editors_save_them(self, tmp_path, base, encoding):
        trained = train(base, tmp_path / "a")
        for path in tmp_path.rglob("*config.json"):
            path.write_text(f"\n{path.read_text()}\n", encoding=encoding, newline="\r\n")
        assert same(logits(load(tmp_path, "a").model), logits(trained))

    @pytest.mark.parametrize("name", ["SinhalaTokenizer", "TokenizersBackend", "LlamaTokenizer", "LlamaTokenizerFast"])
    @pytest.mark.parametrize("place", ["base", "a"])
    def test_any_tokenizer_class_and_a_new_config_load_with_no_file_rewritten(self, tmp_path, name, place):
        base = llama(tmp_path / "base", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
        trained = train(base, tmp_path / "a")
        byte_tokenizer().save_pretrained(tmp_path / place)
        edit_json(tmp_path / place / "tokenizer_config.json", tokenizer_class=name)
        before, stack, text = snapshot(tmp_path), load(tmp_path, "a"), "ප්‍රශ්නය one"
        assert stack.tokenizer.encode(text) == byte_tokenizer().encode(text)
        assert stack.model.config.rope_parameters["rope_theta"] == 500
        assert same(logits(stack.model), logits(trained))
        assert snapshot(tmp_path) == before


class TestDtypeOnASimulatedGpu:
    """The weights stay on the CPU. Only the question of which GPUs there are gets another answer."""

    @pytest.mark.parametrize(
        ("saved_as", "auto_class", "saved_in", "capability", "expected"),
        [
            ("BertForSequenceClassification", "AutoModelForSequenceClassification", "float32", 8, "float32"),
            ("BertModel", "AutoModel", "float32", 7, "float32"),
            ("ViTForImageClassification", "AutoModelForImageClassification", "float16", 8, "float16"),
            ("BertModel", "AutoModel", "bfloat16", 8, "bfloat16"),
            ("BertModel", "AutoModel", "bfloat16", 7, "float16"),
            ("BertModel", "AutoModel", "bfloat16", None, "float32"),
            ("LlamaForCausalLM", "AutoModel", "float32", 8, "float32"),
            ("LlamaForCausalLM", "AutoModelForCausalLM", "float32", 8, "bfloat16"),
            ("LlamaForCausalLM", "LlamaForCausalLM", "float32", 7, "float16"),
        ],
    )
    def test_auto(self, tmp_path, monkeypatch, saved_as, auto_class, saved_in, capability, expected):
        encoder(tmp_path / "base", saved_as)
        edit_json(tmp_path / "base/config.json", dtype=saved_in)
        monkeypatch.setattr(machine, "usable_gpus", lambda: [0] if capability else [])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (capability, 0))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        assert load(tmp_path, auto_class=auto_class, device_map="auto").model.dtype == getattr(torch, expected)
        assert load(tmp_path, auto_class=auto_class, device_map="cpu").model.dtype == torch.float32


class TestUnusableGpu:
    @pytest.fixture(autouse=True)
    def old_driver(self, monkeypatch):
        def start_cuda(*_):
            raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

        monkeypatch.setattr("torch.cuda.is_available", lambda: False)
        monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
        for name in ("init", "get_device_capability", "get_device_name"):
            monkeypatch.setattr(torch.cuda, name, start_cuda)

    def test_every_loader_refuses_before_it_asks_the_hub(self, tmp_path, monkeypatch):
        from voice.sources import checkpoint_source

        interface = import_file("handlers/audio_flamingo/interface.py")
        monkeypatch.setitem(sys.modules, "interface", interface)
        flamingo = import_file("handlers/audio_flamingo/flamingo_checkpoint.py")
        model = Model(base="acme/base")
        loaders = [
            lambda: load_stack(model, tmp_path, {}),
            lambda: checkpoint_source(Manifest(model=model), tmp_path, None),
            lambda: flamingo.plan_checkpoint(model, tmp_path, interface.Settings(base_model="acme/base")),
        ]
        with Hub() as hub:
            hub.patch(monkeypatch)
            for loader in loaders:
                with refused("unusable-gpu", "11040"):
                    loader()
            assert hub.seen(".*") == []

    def test_a_stack_that_asks_for_the_cpu_starts(self, tmp_path, base):
        assert same(logits(load(tmp_path, device_map="cpu").model), logits(base))
        assert machine.describe_devices().startswith("cpu")


@pytest.mark.gpu
@merged_or_attached
def test_a_stack_on_the_gpus(tmp_path, base, merge):
    trained = train(base, tmp_path / "a", rows=GROWN, modules_to_save=ENDS)
    stack = load(tmp_path, "a", merge=merge, device_map="auto")
    assert {tensor.device.type for tensor in stack.model.parameters()} == {"cuda"}
    assert same(logits(stack.model, NEW_IDS), logits(trained, NEW_IDS), 0.1)

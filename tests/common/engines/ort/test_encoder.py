"""Encoders on ONNX Runtime against torch: every family on random weights, and a few on real ones."""

import copy
import gc
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

from common import machine
from common.engines.encoders import convert_encoder, graph_of
from common.engines.ort import bert
from common.env import EncoderSettings
from common.errors import Fault
from common.manifest import Adapter, Model
from common.stack import Stack, load_stack
from support import downloaded
from support.stacks import ROWS, byte_tokenizer, first_output, same, saved, train

FAMILIES = ["Bert", "Roberta", "XLMRoberta", "DistilBert", "MPNet"]
HEADS = ["Model", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"]
PRECISIONS = ["exact", "int8"]
LENGTHS = [9, 1, 30, 158, 70, 9, 64]  # Some share a run, and one takes every position that RoBERTa has.
TEXTS = [
    "Who won the match?",
    "Angela Merkel met engineers from Siemens in Paris.",
    "I hated this film, and left before its end.",
    "def total(rows):\n    return sum(row[1] ** 2 for row in rows)",
    "Привет, как дела? 东京是日本的首都。",
    "!!!",
    "Bees carry nectar to the hive, where it thickens into honey. Keepers take the surplus in late summer. " * 5,
]


def tiny(name, **changes):
    """Every weight is moved, since a new model's biases and norms are neutral, and would hide a mistake."""
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    sizes = {"vocab_size": ROWS, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"max_position_embeddings": 160, "hidden_dim" if "Distil" in name else "intermediate_size": 160}
    model = kind(kind.config_class(**sizes | changes)).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model


def converted(model, precision="exact", tokenizer=None):
    stack = Stack(copy.deepcopy(model), tokenizer or byte_tokenizer(), None)
    assert convert_encoder(stack, EncoderSettings(precision=precision))
    return stack


def batch(model, lengths=LENGTHS):
    chance = torch.Generator().manual_seed(0)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(2, ROWS, mask.shape, generator=chance)
    ids[0, 4] = model.config.pad_token_id  # Inside a text, it takes no position in RoBERTa and MPNet.
    inputs = {"input_ids": ids.masked_fill(mask == 0, model.config.pad_token_id), "attention_mask": mask}
    if hasattr(model.config, "type_vocab_size"):
        inputs["token_type_ids"] = torch.randint(2, mask.shape, generator=chance)
    return inputs


@torch.inference_mode()
def outputs(model, inputs):
    """All that it gives, less what it gives for padding."""
    kept = inputs["attention_mask"].bool()
    return torch.cat([(each[kept] if each.shape[:2] == kept.shape else each).ravel() for each in model(**inputs)[:]])


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_what_torch_does_under_each_head(family, head):
    model = tiny(family + head)
    inputs = batch(model)
    expected = outputs(model, inputs)
    assert same(outputs(converted(model).model, inputs), expected)
    assert 1e-4 < error(outputs(converted(model, "int8").model, inputs), expected) < 0.05


@pytest.mark.parametrize("activation", bert.ACTIVATIONS)
def test_each_activation(activation):
    model = tiny("BertModel", hidden_act=activation)
    assert same(first_output(converted(model).model), first_output(model))


@pytest.mark.parametrize("threads", ["1", "3"])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", ["Bert", "MPNet"])
def test_a_result_depends_on_no_neighbour_padding_or_other_thread(monkeypatch, family, precision, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    model = converted(tiny(family + "Model"), precision).model
    inputs = batch(model)
    inputs["input_ids"].masked_fill_(inputs["attention_mask"] == 0, 77)

    @torch.inference_mode()
    def states(rows, width):
        return model(**{name: each[rows, :width] for name, each in inputs.items()}).last_hidden_state

    with ThreadPoolExecutor(4) as pool:
        batches = [pool.submit(states, slice(None), None) for _ in range(3)]
        alone = list(pool.map(states, ([row] for row in range(len(LENGTHS))), LENGTHS))
    for together in batches:
        for row, length in enumerate(LENGTHS):
            assert same(together.result()[row, :length], alone[row][0], 0 if precision == "int8" else 1e-5)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_text_of_no_tokens_has_no_states(precision):
    engine = graph_of(converted(tiny("BertModel"), precision))
    assert [each.shape for each in engine.hidden_states([[], [5, 6], []])] == [(0, 32), (2, 32), (0, 32)]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("family", ["Bert", "DistilBert", "MPNet"])
def test_the_torch_layers_are_freed(family, precision):
    stack = Stack(tiny(family + "Model"), byte_tokenizer(), None)
    expected = first_output(stack.model)
    layers = [weakref.ref(each.untyped_storage()) for name, each in stack.model.named_parameters() if "layer." in name]
    assert layers and all(each() is not None for each in layers)
    assert convert_encoder(stack, EncoderSettings(precision=precision))
    gc.collect()
    assert all(each() is None for each in layers)
    assert error(first_output(stack.model), expected) < 0.05


def test_a_second_conversion_changes_nothing():
    stack = converted(tiny("BertModel"))
    engine = graph_of(stack)
    assert convert_encoder(stack, EncoderSettings()) and graph_of(stack) is engine


def assert_stays_on_torch(caplog, stack, reason, **settings):
    expected = first_output(stack.model)
    with caplog.at_level(logging.INFO, "handlerkit"):
        assert not convert_encoder(stack, EncoderSettings(**settings))
    assert caplog.messages[-1].startswith("Engine: torch, because") and reason in caplog.messages[-1]
    assert graph_of(stack) is None and torch.equal(first_output(stack.model), expected)


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("ElectraModel", {}, "ElectraModel"),
        ("BertModel", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("BertModel", {"hidden_act": "silu"}, "silu"),
        ("DistilBertModel", {"activation": "silu"}, "silu"),
        ("RobertaModel", {"is_decoder": True}, "decoder"),
        ("BertModel", {"output_hidden_states": True}, "every layer"),
    ],
)
def test_other_models_stay_on_torch(caplog, name, changes, reason):
    assert_stays_on_torch(caplog, Stack(tiny(name, **changes), byte_tokenizer(), None), reason)


def test_other_circumstances_keep_a_model_on_torch(caplog, monkeypatch):
    model, tokenizer = tiny("BertModel"), byte_tokenizer()
    assert_stays_on_torch(caplog, Stack(model, tokenizer, None), "ENGINE is torch", engine="torch")
    assert_stays_on_torch(caplog, Stack(tiny("BertModel").bfloat16(), tokenizer, None), "bfloat16")
    tokenizer.padding_side = "left"
    assert_stays_on_torch(caplog, Stack(model, tokenizer, None), "on the left")
    monkeypatch.setattr(machine, "free_memory", lambda: 0)
    assert_stays_on_torch(caplog, Stack(model, byte_tokenizer(), None), "GB are free")


def test_a_model_on_another_device_stays_there(caplog):
    with caplog.at_level(logging.INFO, "handlerkit"):
        assert not convert_encoder(Stack(tiny("BertModel").to("meta"), byte_tokenizer(), None), EncoderSettings())
    assert "it is on meta" in caplog.messages[-1]


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_model_that_the_graph_gets_wrong_stays_on_torch(caplog, precision):
    model = tiny("BertModel")
    model.encoder.layer[1].output.register_forward_hook(lambda module, inputs, output: -output)
    assert_stays_on_torch(caplog, Stack(model, byte_tokenizer(), None), "off torch's", precision=precision)


def test_an_adapter_is_converted_only_if_it_is_merged(tmp_path, caplog):
    base = saved(tiny("BertForSequenceClassification"), tmp_path / "base")
    trained = train(base, tmp_path / "lora", target_modules=["query", "dense"], task_type="SEQ_CLS")

    def load(merge):
        adapters = [Adapter(name="lora", subfolder="lora", merge=merge)]
        model = Model(base="base", auto_class="AutoModelForSequenceClassification", adapters=adapters, device_map="cpu")
        return load_stack(model, tmp_path, {})

    merged = load(merge=True)
    assert convert_encoder(merged, EncoderSettings())
    assert same(first_output(merged.model), first_output(trained))
    assert not same(first_output(merged.model), first_output(base), 0.01)
    assert_stays_on_torch(caplog, load(merge=False), "not merged")


@pytest.mark.parametrize(
    "options",
    [
        {"attention_mask": torch.tensor([[0, 1, 1]])},
        {"attention_mask": torch.ones(1, 1, 3, 3)},
        {"position_ids": torch.tensor([[2, 1, 0]])},
        {"output_hidden_states": True},
        {"input_ids": None, "inputs_embeds": torch.ones(1, 3, 32)},
    ],
)
@pytest.mark.parametrize("name", ["BertModel", "BertForSequenceClassification"])
def test_a_call_that_the_graph_cannot_honour_is_refused(name, options):
    with pytest.raises(Fault, match=list(options)[-1]):
        converted(tiny(name)).model(**{"input_ids": torch.tensor([[5, 6, 7]])} | options)


def test_a_bare_model_takes_what_it_took_before():
    model, ids = tiny("BertModel"), torch.tensor([[5, 6, 7]])
    with torch.no_grad():
        found, expected = (each(ids, torch.ones(1, 3), return_dict=False) for each in (converted(model).model, model))
    assert type(found) is tuple and len(found) == len(expected) and all(map(same, found, expected))


@pytest.mark.model
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L12-v2", "intfloat/e5-small-v2"])
def test_real_vectors_are_those_of_sentence_transformers(name):
    from sentence_transformers import SentenceTransformer

    library = SentenceTransformer(downloaded(name), device="cpu")
    expected = library.encode(TEXTS, normalize_embeddings=True)
    model = library[0].model
    for precision, (least, least_wordless) in {"exact": (0.99999, 0.99999), "int8": (0.998, 0.99)}.items():
        library[0].model = converted(model, precision, library.tokenizer).model
        cosines = np.sum(library.encode(TEXTS, normalize_embeddings=True) * expected, axis=1)
        assert cosines[TEXTS.index("!!!")] >= least_wordless, precision  # Its few tokens average little away.
        assert np.delete(cosines, TEXTS.index("!!!")).min() >= least, precision


@pytest.mark.model
def test_a_real_classifier_keeps_its_scores():
    folder = downloaded("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(TEXTS[:4], padding=True, return_tensors="pt")
    expected = outputs(model, inputs)
    assert same(outputs(converted(model, "exact", tokenizer).model, inputs), expected, 1e-4)
    assert error(outputs(converted(model, "int8", tokenizer).model, inputs), expected) < 0.05

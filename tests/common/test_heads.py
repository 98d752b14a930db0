"""Stacks that are no language model: spare tensors, heads from adapters, and processors."""

import logging

import numpy as np
import pytest
import torch
import transformers

from common.errors import Fault
from common.manifest import Adapter, Model
from common.stack import load_stack
from support.stacks import edit_tensors, encoder, first_output, llama, same, train


def load(repo, auto_class, *names, merge=True, **options):
    adapters = [Adapter(name=name, subfolder=name, merge=merge) for name in names]
    options = {"base": "base", "auto_class": auto_class, "adapters": adapters, "device_map": "cpu"} | options
    return load_stack(Model(**options), repo, {})


def kind_of(call):
    with pytest.raises(Fault) as caught:
        call()
    assert caught.value.fix
    return caught.value.kind


@pytest.mark.model
@pytest.mark.parametrize(
    ("base", "auto_class", "spare", "processor"),
    [
        ("dslim/bert-base-NER", "AutoModelForTokenClassification", "bert.pooler", None),
        ("distilbert/distilbert-base-uncased", "AutoModel", "vocab_layer_norm", None),
        ("openai/whisper-tiny", "AutoModelForSpeechSeq2Seq", "", "WhisperProcessor"),
        ("facebook/wav2vec2-base-960h", "AutoModelForCTC", "", "Wav2Vec2Processor"),
        ("google/vit-base-patch16-224", "AutoModel", "classifier", "ViTImageProcessor"),
        ("microsoft/resnet-50", "AutoModelForImageClassification", "", "ConvNextImageProcessor"),
    ],
)
def test_public_checkpoints(tmp_path, caplog, base, auto_class, spare, processor):
    with caplog.at_level(logging.INFO, "handlerkit"):
        stack = load(tmp_path, auto_class, base=base)
    assert spare in " ".join(line for line in caplog.messages if line.startswith("Left out"))
    if processor:
        assert type(stack.processor).__name__.startswith(processor)
        assert getattr(stack.processor, "tokenizer", None) is stack.tokenizer
    else:
        assert kind_of(lambda: stack.processor) == "no-processor"


def test_a_bare_model_leaves_the_head_and_has_no_random_pooler(tmp_path):
    encoder(tmp_path / "base", "BertForMaskedLM")
    model = load(tmp_path, "AutoModel").model
    assert same(first_output(model), first_output(transformers.AutoModel.from_pretrained(tmp_path / "base")))
    assert model(torch.tensor([[1, 2]])).pooler_output is None


def test_other_unused_tensors_stop_the_start_unless_the_manifest_names_them(tmp_path):
    encoder(tmp_path / "base", "BertModel")
    edit_tensors(tmp_path / "base/model.safetensors", lambda file: file | {"crf.transitions": torch.ones(2)})
    assert kind_of(lambda: load(tmp_path, "AutoModel")) == "misfit"
    assert kind_of(lambda: load(tmp_path, "AutoModel", ignore_keys=["^transitions"])) == "misfit"
    assert load(tmp_path, "AutoModel", ignore_keys=[r"^crf\."]).model.pooler is not None


def test_a_classifier_is_no_language_model_though_its_embedding_is_tied(tmp_path):
    llama(tmp_path / "base", tied=True)
    edit_tensors(tmp_path / "base/model.safetensors", lambda file: file | {"score.weight": torch.ones(2, 64)})
    assert kind_of(lambda: load(tmp_path, "AutoModelForCausalLM")) == "misfit"


@pytest.mark.parametrize("merge", [True, False], ids=["merged", "attached"])
@pytest.mark.parametrize(
    ("saved_as", "task", "target", "head"),
    [
        ("BertForPreTraining", "Sequence", "query", ["classifier"]),
        ("BertForSequenceClassification", "Sequence", "query", ["classifier"]),
        ("RobertaForMaskedLM", "Sequence", "query", ["classifier"]),
        ("DistilBertForMaskedLM", "Sequence", "q_lin", ["classifier", "pre_classifier"]),
        ("BertModel", "Token", "query", ["classifier"]),
        ("ViTModel", "Image", "q_proj", ["classifier"]),
        ("Wav2Vec2ForPreTraining", "Audio", "q_proj", ["classifier", "projector"]),
    ],
)
def test_an_adapter_brings_the_head(tmp_path, saved_as, task, target, head, merge):
    encoder(tmp_path / "base", saved_as)
    auto_class = f"AutoModelFor{task}Classification"
    labels = {"id2label": dict(enumerate("abc")), "ignore_mismatched_sizes": True}
    fresh = getattr(transformers, auto_class).from_pretrained(tmp_path / "base", **labels)
    trained = train(fresh, tmp_path / "a", target_modules=[target], modules_to_save=head)
    stack = load(tmp_path, auto_class, "a", merge=merge)
    assert same(first_output(stack.model), first_output(trained))
    assert stack.model.config.id2label[2] == "LABEL_2"
    if not merge:
        assert kind_of(stack.using().__enter__) == "no-head"
    fresh.config.save_pretrained(tmp_path / "a")
    assert load(tmp_path, auto_class, "a", merge=merge).model.config.id2label[2] == "c"


def test_a_head_that_nothing_trained_is_refused(tmp_path):
    encoder(tmp_path / "base", "BertModel")
    fresh = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base")
    train(fresh, tmp_path / "a", target_modules=["query"])
    assert kind_of(lambda: load(tmp_path, "AutoModelForSequenceClassification", "a")) == "misfit"


def test_the_processor_is_that_of_the_last_part_that_has_one(tmp_path):
    encoder(tmp_path / "base", "ViTModel")
    train(transformers.AutoModel.from_pretrained(tmp_path / "base"), tmp_path / "a")
    transformers.ViTImageProcessorPil(size={"height": 4, "width": 4}).save_pretrained(tmp_path / "a")
    for names, size in [([], 8), (["a"], 4)]:
        stack = load(tmp_path, "AutoModel", *names)
        assert stack.tokenizer is None
        assert stack.processor(np.zeros((9, 9, 3), "uint8"), return_tensors="pt").pixel_values.shape[-1] == size


@pytest.mark.parametrize("auto_class", ["AutoModel", "AutoModelForMaskedLM"])
def test_a_text_model_needs_a_tokenizer_whatever_lies_beside_it(tmp_path, auto_class):
    encoder(tmp_path / "base", "BertForMaskedLM")
    (tmp_path / "base/tokenizer.json").rename(tmp_path / "base/preprocessor_config.json")
    assert kind_of(lambda: load(tmp_path, auto_class)) == "missing-file"

"""Which of the things that sentence-transformers saves are let through, on folders that the library wrote."""

import json

import pytest
import sentence_transformers as library
import torch
import transformers
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Router, StaticEmbedding, Transformer
from sentence_transformers.sparse_encoder.modules import SpladePooling

from common import classifier
from common.loading.sentence_modules import module_files, require_runnable, saved_activation
from common.manifest import Model
from common.source import Source, SourceError
from common.stack import load_stack


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, vocab_size=9)
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer().save_pretrained(folder)
    return str(folder)


def saved(model, folder):
    model.save(str(folder), create_model_card=False)
    return Source(location=str(folder), role="The model", fix="--model")


def embedder(*modules):
    return library.SentenceTransformer(modules=list(modules))


def routed(bert):
    return embedder(Transformer(bert), Pooling(8), Router.for_query_document([Dense(8, 4)], [Dense(8, 4)]))


def two_towers(bert):
    return embedder(Router.for_query_document([Transformer(bert)], [Transformer(bert)]), Pooling(8))


def static(bert):
    return embedder(StaticEmbedding(Transformer(bert).tokenizer, embedding_dim=4))


def sparse(bert):
    return library.SparseEncoder(modules=[Transformer(bert, transformer_task="fill-mask"), SpladePooling("max")])


def prompted_reranker(bert):
    return library.CrossEncoder(bert, prompts={"ask": "Ask: "}, default_prompt_name="ask")


def tanh_reranker(bert):
    return library.CrossEncoder(bert, activation_fn=torch.nn.Tanh())


def foreign_activation(bert):
    return embedder(Transformer(bert), Pooling(8), Dense(8, 4, activation_function=transformers.activations.GELUTanh()))


def test_every_file_of_a_router_is_listed(bert, tmp_path):
    source = saved(routed(bert), tmp_path)
    require_runnable(source, "sentence-similarity")
    nested = {path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*/**/*") if path.is_file()}
    assert set(module_files(source)) == nested and "2_Router/query_0_Dense/model.safetensors" in nested


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (two_towers, "begins with a Router"),
        (static, "begins with a StaticEmbedding"),
        (sparse, "saved as a SparseEncoder"),
        (prompted_reranker, "a default prompt"),
        (tanh_reranker, "Tanh"),
        (foreign_activation, "GELUTanh"),
    ],
)
def test_what_would_not_run_as_saved_is_refused(bert, tmp_path, build, message):
    with pytest.raises(SourceError, match=message):
        require_runnable(saved(build(bert), tmp_path))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("modules.json", [], "cannot be read"),
        ("modules.json", [{"type": "custom_st.Transformer", "path": ""}], "custom_st"),
        ("modules.json", [{"type": "sentence_transformers.models.Transformer", "path": "0_BERT"}], "save it again"),
        ("2_Router/router_config.json", {"types": {"../..": "sentence_transformers.models.Dense"}}, "outside"),
        ("2_Router/router_config.json", {"types": {"lost": "sentence_transformers.models.Dense"}}, "2_Router/lost"),
        ("sentence_bert_config.json", {"config_args": {"is_causal": False}}, "is_causal"),
    ],
)
def test_an_older_or_edited_folder_is_refused(bert, tmp_path, name, content, message):
    source = saved(routed(bert), tmp_path)
    (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(SourceError, match=message):
        require_runnable(source)


def test_a_reranker_keeps_its_activation_and_is_no_embedder(bert, tmp_path):
    source = saved(library.CrossEncoder(bert, activation_fn=torch.nn.Identity()), tmp_path)
    require_runnable(source, "text-classification")
    assert saved_activation(source) == "none"
    with pytest.raises(SourceError, match="does not do feature-extraction"):
        require_runnable(source, "feature-extraction")


def test_an_embedder_may_be_the_base_of_a_classifier(bert, tmp_path):
    require_runnable(saved(routed(bert), tmp_path), "text-classification")


@pytest.mark.parametrize(("labels", "activation"), [(1, "none"), (3, None)])
def test_an_activation_that_a_classifier_only_inherited_is_not_applied(bert, tmp_path, labels, activation):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(bert, num_labels=labels)
    model.config.sbert_ce_default_activation_function = "torch.nn.modules.linear.Identity"
    model.save_pretrained(tmp_path)
    transformers.BertTokenizer().save_pretrained(tmp_path)
    stack = load_stack(Model(auto_class="AutoModelForSequenceClassification", device_map="cpu"), tmp_path, {})
    assert classifier.saved_activation(stack) == activation

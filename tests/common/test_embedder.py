"""Prompts, routes and lengths, on models that sentence-transformers saved and against its own output."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize, Pooling, Router, Transformer

from common.embedder import Embedder
from common.encoder_request import EmbeddingRequest, EmbeddingSettings
from common.engines.sentences import PooledGraph
from common.errors import Fault, Refusal
from common.manifest import Model
from common.stack import load_stack
from support.tokenised import watch_tokenizers

pytestmark = pytest.mark.model

MINI = "sentence-transformers/all-MiniLM-L6-v2"
TEXT, OTHERS = "Bees make honey.", ["What do bees make?", "The train is late."]
TEMPLATE = "{% for each in messages %}{{ each.role }} says that {{ each.content }} {% endfor %}and so on [SEP]"


@pytest.fixture
def saved(tmp_path):
    """Saves MiniLM's encoder under other modules, and gives the library's reading of that folder."""

    def save(*later, transformer=None, pooling=None, **options):
        torch.manual_seed(0)
        modules = [transformer or Transformer(MINI), pooling or Pooling(384), *later]
        model = SentenceTransformer(modules=modules, **options)
        model.save(str(tmp_path), create_model_card=False)
        return SentenceTransformer(str(tmp_path))

    yield save
    shutil.rmtree(tmp_path)


def embedder_of(folder, **settings):
    stack = load_stack(Model(auto_class="AutoModel", device_map="cpu"), folder, {})
    return Embedder(stack, EmbeddingSettings(**settings))


def load(folder, **settings):
    embedder = embedder_of(folder, **settings)
    return lambda text=TEXT, **fields: embedder.answer([embedder.prepare(EmbeddingRequest(text=text, **fields))])[0]


def same(found, expected):
    np.testing.assert_allclose(found, np.squeeze(expected), atol=1e-4)


def test_a_name_takes_its_route_with_no_prompt(saved, tmp_path):
    model = saved(Router.for_query_document([Dense(384, 8), LayerNorm(8)], [Dense(384, 8)]), Normalize())
    ask = load(tmp_path)
    same(ask(prompt_name="query"), model.encode_query(TEXT))
    same(ask(), model.encode(TEXT))
    same(ask(prompt_name="query", sentences=OTHERS), model.encode_document(OTHERS) @ model.encode_query(TEXT))
    same(load(tmp_path, default_prompt_name="query")(), model.encode_query(TEXT))


def test_a_router_with_names_of_its_own_and_no_default(saved, tmp_path):
    routes = {"code": [Dense(384, 8)], "prose": [Dense(384, 4)]}
    router = Router(routes, allow_empty_key=False, route_mappings={("query", None): "prose"})
    model = saved(router, prompts={"code": "Code: ", "unrouted": "Other: "})
    ask = load(tmp_path)
    same(ask(prompt_name="code"), model.encode(TEXT, prompt_name="code", task="code"))
    same(ask(prompt_name="query"), model.encode_query(TEXT))
    for fields, message in [
        ({}, "prompt_name is missing"),
        ({"prompt_name": "document"}, r"\['code', 'prose', 'query'\]"),
        ({"prompt_name": "unrouted"}, "'unrouted'"),
        ({"prompt_name": "prose", "dimensions": 5}, "has 4"),
        ({"prompt_name": "query", "sentences": OTHERS}, "sentences_prompt_name"),
        ({"prompt_name": "query", "sentences": OTHERS, "sentences_prompt_name": "code"}, "differ in length"),
    ]:
        with pytest.raises(Refusal, match=message):
            ask(**fields)


def test_the_sentences_of_a_query_are_documents_and_other_names_must_say(saved, tmp_path):
    model = saved(Normalize(), prompts={"query": "Ask: ", "topic": "Topic: "}, default_prompt_name="topic")
    ask = load(tmp_path)
    same(ask(sentences=OTHERS), model.encode(OTHERS) @ model.encode(TEXT))
    same(ask(prompt_name="query", sentences=OTHERS), model.encode_document(OTHERS) @ model.encode_query(TEXT))
    named = ask(prompt_name="topic", sentences=OTHERS, sentences_prompt_name="query")
    same(named, model.encode_query(OTHERS) @ model.encode(TEXT))
    with pytest.raises(Refusal, match="sentences_prompt_name"):
        ask(prompt_name="topic", sentences=OTHERS)
    with pytest.raises(Fault, match="DEFAULT_PROMPT_NAME is 'x'"):
        load(tmp_path, default_prompt_name="x")


@pytest.mark.parametrize(
    ("options", "name", "limit"),
    [
        ({"max_seq_length": 16}, None, 16),
        ({"query_length": 12, "document_length": 20}, "query", 12),
        ({"query_length": 12, "document_length": 20}, "document", 20),
        ({"processing_kwargs": {"text": {"max_length": 14, "padding": "max_length"}}}, None, 14),
        ({"processing_kwargs": {"common": {"max_length": 14, "truncation": True}}}, None, 14),
    ],
)
def test_each_saved_length_is_the_limit(saved, tmp_path, options, name, limit):
    model, ask = saved(transformer=Transformer(MINI, **options)), load(tmp_path)
    fits, longer = "bee " * (limit - 2), "bee " * (limit - 2) + "honey"
    same(ask(fits, prompt_name=name), model.encode(fits, task=name))
    same(ask(longer, prompt_name=name, truncate=True), model.encode(longer, task=name))
    with pytest.raises(Refusal, match=f"has {limit + 1} tokens; the model reads {limit}"):
        ask(longer, prompt_name=name)


def test_a_template_and_its_prompt_are_counted_and_survive_a_cut(saved, tmp_path):
    transformer = Transformer(MINI, max_seq_length=24, processor_kwargs={"chat_template": TEMPLATE})
    model, ask = saved(transformer=transformer, prompts={"query": "find it"}), load(tmp_path)
    fits = "bee " * 12  # The template and the prompt take the other 12.
    same(ask(fits, prompt_name="query"), model.encode_query(fits))
    with pytest.raises(Refusal, match="has 25 tokens"):
        ask(f"wasp {fits}", prompt_name="query")
    same(ask(f"{fits}wasp", prompt_name="query", truncate=True), model.encode_query(fits))
    left = ask(f"unpronounceable {fits}", prompt_name="query", truncate=True, truncation_direction="left")
    same(left, model.encode_query(fits))


def test_a_cut_on_the_left_keeps_the_prefix(saved, tmp_path):
    model = saved(transformer=Transformer(MINI, max_seq_length=8), prompts={"query": "query: "})
    reply = load(tmp_path)("a b c d e f", prompt_name="query", truncate=True, truncation_direction="left", details=True)
    same(reply["embedding"], model.encode("query: c d e f"))
    assert reply["tokens"] == 8 and "from 10 tokens" in reply["warnings"][0]


def test_a_very_long_text_is_never_tokenised_whole(saved, tmp_path, monkeypatch):
    model, ask = saved(transformer=Transformer(MINI, max_seq_length=6)), load(tmp_path)
    text, lengths = f"a b c d {'bee ' * 250_000}w x y z", watch_tokenizers(monkeypatch)
    with pytest.raises(Refusal, match="a part of the text has"):
        ask(text)
    same(ask(text, truncate=True), model.encode("a b c d"))
    left = ask(text, truncate=True, truncation_direction="left", details=True)
    same(left["embedding"], model.encode("w x y z"))
    assert "from at least" in left["warnings"][0] and 10_000 < max(lengths) < 20_000


@pytest.mark.parametrize(
    ("mode", "include_prompt", "engine", "skips_torch"),
    [
        ("mean", True, "auto", True),
        ("cls", True, "auto", True),
        ("mean", False, "auto", False),
        (("max", "weightedmean", "lasttoken"), True, "auto", False),
        (("mean", "cls", "lasttoken"), False, "torch", False),
    ],
)
def test_each_pooling_is_the_librarys_in_a_batch(saved, tmp_path, mode, include_prompt, engine, skips_torch):
    pooling = Pooling(384, mode, include_prompt)
    model = saved(Normalize(), pooling=pooling, prompts={"query": "Ask: "}, truncate_dim=99 if skips_torch else None)
    embedder, texts = embedder_of(tmp_path, engine=engine), [TEXT, *OTHERS, ""]
    same(embedder.embed_documents(texts), model.encode_document(texts))
    same(embedder.embed_query(TEXT), model.encode_query(TEXT))
    assert isinstance(embedder._engine, PooledGraph) == skips_torch


def test_a_model_that_reads_an_inner_layer_gets_it(saved, tmp_path):
    inner = {"text": {"method": "forward", "method_output_name": ["hidden_states", 2]}}
    model = saved(transformer=Transformer(MINI, modality_config=inner, module_output_name="token_embeddings"))
    same(load(tmp_path)(), model.encode(TEXT))


def test_an_older_models_lower_casing_is_kept(saved, tmp_path):
    saved(transformer=Transformer(MINI, processor_kwargs={"do_lower_case": False}))
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 64, "do_lower_case": True}))
    ask = load(tmp_path)
    same(ask("BEES"), SentenceTransformer(str(tmp_path)).encode("BEES"))
    same(ask("BEES"), ask("bees"))

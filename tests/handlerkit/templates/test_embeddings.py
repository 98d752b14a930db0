"""The embeddings starter on real weights, through InferenceClient and HTTP, against sentence-transformers itself."""

import shutil

import numpy as np
import peft
import pytest
import torch
from huggingface_hub.errors import BadRequestError
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Router

from common.errors import Fault
from support import cli, downloaded
from support.starters import copy_starter, loaded, new_handler, served

pytestmark = pytest.mark.model

MINI = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
TEXTS = ["Bees make honey from the nectar of flowers.", "", "https://example.invalid/a.png", "The train is late."]
LONG = "first " * 200 + "last " * 200


def starter(folder, base, more=""):
    return copy_starter("embeddings", folder, base, "feature-extraction", "AutoModel", more)


def same(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, strict=np.ndim(found) == 2)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with served(new_handler(tmp_path_factory.mktemp("mine"), MINI).folder) as running:
        yield running


@pytest.fixture(scope="module")
def reference():
    return SentenceTransformer(MINI)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model whose every saved option differs from the default."""
    torch.manual_seed(0)
    router = Router.for_query_document([Dense(32, 24)], [Dense(32, 24)])
    modules = [SentenceTransformer(MINI)[0], Pooling(384, "max", include_prompt=False), Dense(384, 32), router]
    prompts = {"query": "Ask: ", "document": "Know this: "}
    model = SentenceTransformer(
        modules=modules, prompts=prompts, default_prompt_name="document", similarity_fn_name="dot", truncate_dim=20
    )
    model.max_seq_length = 12
    folder = tmp_path_factory.mktemp("saved")
    model.save(str(folder), create_model_card=False)
    return folder


@pytest.mark.parametrize("text", [TEXTS[0], TEXTS, TEXTS[:1]], ids=["one", "batch", "batch of one"])
def test_feature_extraction(server, reference, text):
    vectors, expected = server.client.feature_extraction(text), reference.encode(text)
    assert vectors.shape == expected.shape
    same(vectors, expected)


def test_sentence_similarity(server, reference):
    expected = reference.similarity(reference.encode("What do bees make?"), reference.encode(TEXTS))[0]
    same(server.client.sentence_similarity("What do bees make?", TEXTS), expected)


def test_dimensions_are_cut_before_normalising(server, reference):
    vector = server.client.feature_extraction(TEXTS[0], dimensions=8, normalize=True)
    same(vector, reference.encode(TEXTS[0], truncate_dim=8, normalize_embeddings=True))


def test_a_long_text_is_refused_wherever_it_stands(server):
    advice = "402 tokens; the model reads 256.* truncate to true in the request, or the variable TRUNCATE"
    with pytest.raises(BadRequestError, match=f"the text has {advice}"):
        server.client.feature_extraction(LONG)
    with pytest.raises(BadRequestError, match=rf"sentences\[1\] has {advice}"):
        server.client.sentence_similarity("Hi", ["Hello", LONG])


def test_a_long_text_is_cut_at_either_end_if_asked(server, reference):
    left = server.client.feature_extraction(LONG, truncate=True, truncation_direction="left")
    same(left, reference.encode(LONG[146 * 6 :]))
    same(server.client.feature_extraction(LONG, truncate=True, encoding_format="float"), reference.encode(LONG))


def test_a_control_token_is_only_text(server, reference):
    same(server.client.feature_extraction("a [SEP] b"), reference.encode("a [ SEP ] b"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_name": "x"}, "prompt_name"),
        ({"prompt_name": "query"}, "PROMPTS"),
        ({"dimensions": 385}, "has 384"),
        ({"encoding_format": "base64"}, "must be one of 'float'"),
    ],
)
def test_what_cannot_be_done_is_refused(server, options, message):
    with pytest.raises(BadRequestError, match=message):
        server.client.feature_extraction("Hi", **options)


def test_it_refuses_to_stream(server):
    with pytest.raises(BadRequestError, match="cannot stream"):
        list(server.client.text_generation("Hi", stream=True))


def test_saved_modules_prompts_and_length_are_honoured_under_an_adapter(saved, tmp_path):
    model = SentenceTransformer(str(saved))
    plain = model.encode(TEXTS)
    lora = peft.get_peft_model(model[0].model, peft.LoraConfig(target_modules=["value"], init_lora_weights=False))
    lora.save_pretrained(tmp_path / "lora")
    adapter = f'\n[[model.adapters]]\nname = "mine"\nsource = "{tmp_path / "lora"}"\n'
    endpoint = loaded(starter(tmp_path / "mine", saved, adapter), TRUNCATE="true")

    documents, query = model.encode(TEXTS), model.encode_query(TEXTS[3])
    assert np.abs(documents - plain).max() > 0.01
    same(np.float32(endpoint({"inputs": TEXTS})), documents)
    same(
        endpoint({"inputs": {"source_sentence": TEXTS[3], "sentences": TEXTS}, "prompt_name": "query"}),
        documents @ query,
    )
    with pytest.raises(Exception, match="the model reads 12"):
        endpoint({"inputs": TEXTS[0], "truncate": False})


def test_a_declared_prefix_replaces_one_of_e5s_own(tmp_path):
    endpoint, model = loaded(starter(tmp_path, E5), PROMPTS='{"query": "ask: "}'), SentenceTransformer(downloaded(E5))
    query, passages = model.encode(f"ask: {TEXTS[3]}"), model.encode([f"passage: {text}" for text in TEXTS])

    same(endpoint({"inputs": TEXTS[3], "prompt_name": "query"}), query)
    same(endpoint({"inputs": TEXTS[3]}), model.encode(TEXTS[3]))
    same(endpoint({"inputs": {"text": TEXTS[3], "sentences": TEXTS}, "prompt_name": "query"}), passages @ query)


@pytest.mark.parametrize("lost", ["1_Pooling", "query_0_Dense"])
def test_a_module_that_is_missing_stops_the_start(saved, tmp_path, lost):
    shutil.copytree(saved, tmp_path / "model", ignore=shutil.ignore_patterns(lost))
    with pytest.raises(Fault, match=f"lacks the config of .*{lost}"):
        loaded(starter(tmp_path / "mine", tmp_path / "model"))


def test_a_saved_folder_keeps_its_modules_through_new_and_bake(saved, tmp_path):
    handler = new_handler(tmp_path / "work", saved)
    assert cli("bake", handler.folder, "--out", tmp_path / "baked").returncode == 0
    baked = loaded(handler.folder, BASE_MODEL=tmp_path / "baked")
    same(baked({"inputs": TEXTS[3], "prompt_name": "query"}), SentenceTransformer(str(saved)).encode_query(TEXTS[3]))


def test_a_baked_model_that_lost_its_modules_is_not_pooled_by_guess(saved, tmp_path):
    shutil.copytree(saved, tmp_path / "model", ignore=shutil.ignore_patterns("modules.json"))
    (tmp_path / "model/bake.json").write_text('{"format": 1, "adapters": []}')
    with pytest.raises(Fault, match="baked without"):
        loaded(starter(tmp_path / "mine", tmp_path / "model"))


@pytest.mark.parametrize("model", ["distilbert/distilbert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_plain_model_is_pooled_as_the_library_pools_it(tmp_path, model):
    texts = [TEXTS[0], TEXTS[3]]
    expected = SentenceTransformer(model, model_kwargs={"dtype": torch.float32}).encode(texts)
    same(np.float32(loaded(starter(tmp_path, model))({"inputs": texts})), expected)

"""`Embedder` on e5, in a handler whose own request is a chat's: its routes, its plain calls and its threads."""

import math
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jsonschema
import numpy as np
import pytest
from huggingface_hub import InferenceClient
from sentence_transformers import SentenceTransformer

from common.chat_request import ChatRequest, ChatSettings
from common.embedder import E5_NAME, Embedder
from common.encoder_request import EmbeddingSettings
from common.endpoint import Endpoint
from common.errors import Refusal
from common.manifest import Model
from common.request import Request
from common.stack import load_stack
from support import downloaded
from support.own_server import own_server

pytestmark = pytest.mark.model

E5 = "intfloat/e5-small-v2"
TEXTS = ["Bees make honey.", "The train is late, and nobody on the platform knows why."]
LONG = "first " * 300 + "last " * 300


@dataclass(kw_only=True)
class Settings(ChatSettings, EmbeddingSettings):
    pass


class Searcher(Endpoint[Settings, ChatRequest]):
    concurrent = True

    def load(self, settings):
        self.stack = load_stack(Model(base=downloaded(E5), auto_class="AutoModel", device_map="cpu"), self.path, {})
        self.embedder = Embedder(self.stack, settings)
        self.index = self.embedder.embed_documents(TEXTS)

    def predict(self, request):
        query = self.embedder.embed_query(request.messages[-1]["content"], request, truncate=True)
        return {"generated_text": TEXTS[np.argmax(self.index @ query)]}

    def chat_models(self):
        return {}

    def api_operations(self):
        return self.embedder.operations()


@pytest.fixture(scope="module")
def handler():
    return Searcher()


@pytest.fixture(scope="module")
def server(handler):
    with own_server(handler) as running:
        yield running


@pytest.fixture(scope="module")
def reference():
    return SentenceTransformer(downloaded(E5), device="cpu")


def same(found, expected):
    np.testing.assert_allclose(np.float32(found), expected, atol=1e-5, strict=True)


def embed(server, inputs, **options):
    return server.client.post("/embed", json={"inputs": inputs, **options})


def test_e5_gets_its_prefixes_where_a_texts_role_is_known(handler, server, reference):
    same(handler.index, reference.encode(TEXTS, prompt="passage: "))
    same(handler.embedder.embed_query(TEXTS[0]), reference.encode(TEXTS[0], prompt="query: "))
    same(embed(server, TEXTS, prompt_name="query").json(), reference.encode(TEXTS, prompt="query: "))
    same(embed(server, TEXTS).json(), reference.encode(TEXTS))


@pytest.mark.parametrize(
    ("name", "is_e5"),
    [
        ("intfloat/multilingual-e5-large@v1", True),
        ("/models/E5-base-v2", True),
        ("intfloat/multilingual-e5-large-instruct", False),
        ("intfloat/e5-mistral-7b-instruct", False),
        ("/runs/e5-small-trials/minilm", False),
        ("someone/lite5-base", False),
    ],
)
def test_e5_is_known_by_its_name(name, is_e5):
    assert bool(E5_NAME.search(name)) == is_e5


def test_embed_takes_what_teis_clients_send(server, reference):
    same(embed(server, TEXTS[0]).json(), reference.encode(TEXTS[:1]))
    options = {"truncate": True, "truncation_direction": "Left", "prompt_name": None, "parameters": {}}
    same(embed(server, [LONG], **options).json(), reference.encode([LONG[90 * 6 :]]))
    client = InferenceClient(f"{server.url}/embed")
    short = reference.encode(TEXTS, truncate_dim=8)
    same(client.feature_extraction(TEXTS, dimensions=8, normalize=False), short)
    same(client.feature_extraction(TEXTS, dimensions=8), short / np.linalg.norm(short, axis=1, keepdims=True))


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([], {}, "inputs is"),
        ([[1, 2]], {}, "Token ids"),
        (["a"] * 257, {}, "MAX_BATCH_ITEMS"),
        (["a", LONG], {}, "inputs[1]: the text has 602 tokens"),
        ("a", {"normalise": True}, "The nearest is 'normalize'"),
        ("a", {"temperature": 1}, "does not honour"),
        ("a", {"text": "b"}, "does not honour"),
    ],
)
def test_embed_refuses_in_teis_form(server, inputs, options, message):
    response = embed(server, inputs, **options)
    assert (response.status_code, response.json()["error_type"]) == (400, "Validation")
    assert message in response.json()["error"]


def test_a_cut_is_told_once_on_each_route(server):
    reply = server.openai.embeddings.create(model="any", input=["a", LONG], extra_body={"truncate": True})
    assert reply.warnings == ["input[1]: Cut the text from 602 tokens to the 512 that the model reads."]
    assert reply.usage.prompt_tokens == 3 + 512
    chat = server.openai.chat.completions.create(model="any", messages=[{"role": "user", "content": "honey " * 600}])
    assert chat.choices[0].message.content == TEXTS[0]
    assert chat.warnings == ["Cut the query from 604 tokens to the 512 that the model reads."]


def test_the_variable_truncate_reaches_the_embedders_routes_and_not_the_chats_field(handler, monkeypatch):
    monkeypatch.setenv("TRUNCATE", "true")
    monkeypatch.setenv("TEMPERATURE", "0.5")
    with own_server(handler) as server:
        assert embed(server, LONG).is_success
        assert server.post({"messages": [{"role": "user", "content": "Honey?"}]}).json()["warnings"] == []


def test_each_route_is_listed_with_its_own_fields_reply_and_error(server):
    assert {"/v1/chat/completions", "/v1/embeddings", "/embed"} <= set(server.client.get("/info").json()["routes"])
    assert [model.id for model in server.openai.models.list()] == ["test"]
    paths = server.client.get("/openapi.json").json()["paths"]

    def schema(part):
        return part["content"]["application/json"]["schema"]

    tei = paths["/embed"]["post"]
    fields = {"inputs", "prompt_name", "dimensions", "normalize", "truncate", "truncation_direction"}
    assert schema(tei["requestBody"])["properties"].keys() == fields
    assert "prompt_name" not in schema(paths["/v1/chat/completions"]["post"]["requestBody"])["properties"]
    jsonschema.validate(embed(server, "a").json(), schema(tei["responses"]["200"]))
    jsonschema.validate(embed(server, []).json(), schema(tei["responses"]["400"]))


def test_a_plain_call_refuses_a_long_text_and_heeds_the_deadline(handler):
    with pytest.raises(Refusal, match=r"documents\[1\], with its prompt, has 604 tokens"):
        handler.embedder.embed_documents(["a", LONG])
    gone = Request()
    gone.deadline = -math.inf
    with pytest.raises(Refusal, match="REQUEST_TIME_LIMIT"):
        handler.embedder.embed_query("a", gone)
    assert handler.embedder.embed_documents([]).shape == (0, 384)
    with pytest.raises(TypeError, match="Put it in a list"):
        handler.embedder.embed_documents("a text")


def test_a_handlers_own_use_of_the_tokenizer_cuts_no_later_text(handler):
    handler.stack.tokenizer(TEXTS, truncation=True, max_length=4, padding=True)
    same(handler.embedder.embed_documents(TEXTS), handler.index)


def test_requests_that_come_together_each_get_their_own_vectors(server, reference):
    chance, words = random.Random(0), " ".join(TEXTS).split()
    texts = [" ".join(chance.choices(words, k=chance.randint(1, 12))) for _ in range(48)]
    prompts = [chance.choice(["query", "passage"]) for _ in texts]
    with ThreadPoolExecutor(16) as pool:
        found = list(pool.map(lambda text, name: embed(server, text, prompt_name=name).json()[0], texts, prompts))
    same(found, reference.encode([f"{name}: {text}" for text, name in zip(texts, prompts, strict=True)]))

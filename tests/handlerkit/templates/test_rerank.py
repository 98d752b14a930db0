"""The rerank starter from `new --model`, through HTTP and Cohere's clients, against sentence-transformers."""

import math
import time
from concurrent.futures import ThreadPoolExecutor

import cohere
import pytest
import torch
from sentence_transformers import CrossEncoder
from transformers import BertConfig, BertForSequenceClassification

from common.errors import Fault, Refusal
from common.request import Request
from support import downloaded
from support.own_server import own_server
from support.stacks import saved
from support.starters import close_to, copy_starter, loaded, new_handler

pytestmark = pytest.mark.model

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "What do bees make?"
TEXTS = ["The train leaves at noon.", "Bees make honey from nectar.", "", "Wasps build their nests of paper."]
FILLER = "The train is late again. "  # Six tokens.


@pytest.fixture(scope="module")
def handler(tmp_path_factory):
    made = new_handler(tmp_path_factory.mktemp("mine"), MODEL)
    assert made.manifest.model.task == "text-ranking"
    return loaded(made.folder, MAX_DOCUMENTS=100)


@pytest.fixture(scope="module")
def server(handler):
    with own_server(handler) as running:
        yield running


@pytest.fixture(scope="module")
def reference():
    return CrossEncoder(downloaded(MODEL))


@pytest.fixture(scope="module")
def expected(reference):
    return [{"index": each["corpus_id"], "score": float(each["score"])} for each in reference.rank(QUERY, TEXTS)]


def post(server, path="/rerank", **body):
    return server.client.post(path, json={"query": QUERY, **body}).raise_for_status().json()


def score(server, text, **fields):
    return post(server, texts=[text], **fields)[0]["score"]


def scored(results):
    return [{"index": each.index, "score": each.relevance_score} for each in results]


def test_the_native_route(server, expected):
    assert server.post({"query": QUERY, "texts": TEXTS}).json() == close_to(expected)
    batch = server.post([QUERY, "When does the train go?"], parameters={"documents": TEXTS, "top_n": 1}).json()
    assert [[each["index"] for each in reply] for reply in batch] == [[1], [0]]


def test_what_tei_takes(server, expected):
    reply = post(server, texts=TEXTS, truncate=True, truncation_direction="Right", raw_scores=False, return_text=True)
    assert reply == close_to([{**each, "text": TEXTS[each["index"]]} for each in expected])
    assert post(server, texts=[]) == []


def test_scores_from_0_to_1_and_raw_ones(server, expected):
    logit = expected[0]["score"]
    assert score(server, TEXTS[1], function_to_apply="sigmoid") == close_to(1 / (1 + math.exp(-logit)))
    assert score(server, TEXTS[1], function_to_apply="sigmoid", raw_scores=True) == close_to(logit)


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank"])
def test_what_jina_takes(server, reference, expected, path):
    reply = post(server, path, model="jina-reranker-v1-base-en", documents=TEXTS, top_n=1)
    best = {"index": 1, "relevance_score": expected[0]["score"], "document": {"text": TEXTS[1]}}
    assert reply["results"] == close_to([best])
    pairs = reference.tokenizer([QUERY] * len(TEXTS), TEXTS)
    assert reply["usage"]["total_tokens"] == sum(map(len, pairs["input_ids"]))


def test_coheres_first_client(server, expected):
    client = cohere.Client("unused", base_url=server.url)
    documents = [{"text": text, "id": str(index)} for index, text in enumerate(TEXTS)]
    results = client.rerank(query=QUERY, documents=documents, return_documents=True).results
    assert scored(results) == close_to(expected) and results[0].document.id == "1"
    document = {"body": "honey from nectar.", "title": "Bees make", "text": "Unread."}
    [result] = client.rerank(
        query=QUERY, documents=[document], rank_fields=["title", "body"], return_documents=False
    ).results
    assert (result.relevance_score, result.document) == (close_to(expected[0]["score"]), None)


def test_coheres_second_client(server, expected):
    client = cohere.ClientV2("unused", base_url=server.url)
    documents = [*TEXTS, FILLER * 3 + TEXTS[1]]
    reply = client.rerank(model="rerank-v3.5", query=QUERY, documents=documents, top_n=2, max_tokens_per_doc=12)
    assert scored(reply.results) == close_to(expected[:2])
    with pytest.raises(cohere.BadRequestError) as raised:
        client.rerank(model="rerank-v3.5", query=" ", documents=TEXTS, priority=1)
    assert raised.value.body["message"].startswith("query is blank")


def test_a_long_document_has_the_score_of_its_best_window(server, reference):
    document = FILLER * 85 + "Bees make honey from nectar, and wax for their combs. " * 12
    ids = reference.tokenizer.encode(document, add_special_tokens=False)
    room = 512 - 3 - 5
    windows = [reference.tokenizer.decode(part) for part in (ids[:room], ids[room - room // 4 :])]
    first, last = reference.predict([(QUERY, window) for window in windows])
    assert score(server, document) == close_to(last) and last > first + 1
    assert score(server, document, max_chunks_per_doc=1) == close_to(reference.predict([(QUERY, document)])[0])


def test_a_long_query_is_cut_only_if_that_is_asked_for(server):
    query = FILLER * 100 + QUERY
    assert "the query has 605 tokens" in server.client.post("/rerank", json={"query": query, "texts": TEXTS}).text
    kept = "is late again. " + FILLER * 62 + QUERY  # 381 tokens.
    cut = score(server, TEXTS[1], query=query, truncate=True, truncation_direction="left")
    assert cut == close_to(score(server, TEXTS[1], query=kept))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "documents is missing"),
        ({"texts": ["a"], "documents": ["a"]}, "both"),
        ({"texts": "a"}, "Send a list of texts"),
        ({"documents": ["a", {"image": "a.png"}]}, "documents[1]"),
        ({"documents": ["a"] * 101}, "MAX_DOCUMENTS"),
        ({"documents": ["a"], "top_n": 0}, "at least 1"),
        ({"documents": ["a"], "top_nn": 1}, "'top_n'"),
    ],
)
def test_each_client_finds_why_it_was_refused(server, body, message):
    response = server.client.post("/v1/rerank", json={"query": QUERY, **body})
    assert response.status_code == 400
    assert all(message in response.json()[key] for key in ("error", "message", "detail"))


def test_requests_at_once_get_their_own_replies(server):
    bodies = [{"query": f"{QUERY} {'Why? ' * count}", "texts": TEXTS[: 1 + count % 4]} for count in range(12)]
    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(lambda body: post(server, **body), bodies))
    assert together == close_to([post(server, **body) for body in bodies])


def test_the_routes_are_described(server):
    assert {"/rerank", "/v1/rerank", "/v2/rerank"} <= server.client.get("/openapi.json").json()["paths"].keys()


def test_the_plain_call_heeds_a_deadline(handler, expected):
    reranker, request = handler.model.reranker, Request()
    assert reranker.rank(QUERY, TEXTS, request=request, top_n=1) == close_to([{**expected[0], "text": TEXTS[1]}])
    request.deadline = time.monotonic() - 1
    with pytest.raises(Refusal, match="REQUEST_TIME_LIMIT"):
        reranker.rank(QUERY, TEXTS, request=request)


def tiny(folder, bias):
    config = BertConfig(hidden_size=12, num_hidden_layers=1, intermediate_size=4, num_labels=len(bias))
    model = BertForSequenceClassification(config)
    model.classifier.weight.data.zero_()
    model.classifier.bias.data = torch.tensor(bias)
    saved(model, folder / "model")
    return copy_starter(
        "rerank", folder / "mine", folder / "model", "text-ranking", "AutoModelForSequenceClassification"
    )


def test_a_model_with_no_saved_activation_gets_a_sigmoid(tmp_path):
    assert loaded(tiny(tmp_path, [0.0]))({"inputs": {"query": "a", "texts": ["b"]}}) == [{"index": 0, "score": 0.5}]


def test_a_model_with_several_labels_does_not_start(tmp_path):
    with pytest.raises(Fault, match=r"2 labels.*text-classification"):
        loaded(tiny(tmp_path, [0.0, 1.0]))

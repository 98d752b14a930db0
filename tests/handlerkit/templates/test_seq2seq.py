"""The starter on t5-small, through `InferenceClient`, against `generate` as transformers 4's pipelines called it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers
from huggingface_hub import InferenceClient

from common.engines.ort.t5 import T5Engine
from handlerkit.commands.new import _task_of
from handlerkit.workspace import Handler
from handlerkit.workspace.lock import runtime_recipe
from handlerkit.workspace.packaged import TEMPLATES
from handlerkit.workspace.trained import find_trained
from support import downloaded
from support.own_server import own_server, read_events
from support.starters import loaded

pytestmark = pytest.mark.model

T5, STARTER = "google-t5/t5-small", TEMPLATES / "seq2seq"
ARTICLE = json.loads((STARTER / "examples/summarization.json").read_text())["inputs"]
SENTENCE = "The library is open every day except Sunday."
GERMAN = {"src_lang": "en", "tgt_lang": "de"}


@pytest.fixture(scope="module")
def server():
    with own_server(loaded(STARTER)) as running:
        running.hub = InferenceClient(running.url, timeout=600)
        yield running


@pytest.fixture(scope="module")
def reference():
    tokenizer = transformers.AutoTokenizer.from_pretrained(downloaded(T5))
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(downloaded(T5))

    def write(task, text, truncation=False, clean_up=False, **options):
        saved = dict(model.config.task_specific_params.get(task, {}))
        inputs = tokenizer(saved.pop("prefix", "") + text, truncation=truncation, return_tensors="pt")
        [ids] = model.generate(**inputs, **saved | options)
        return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=clean_up)

    return write


def test_new_picks_this_starter_and_its_lock_is_current():
    task = _task_of(find_trained(T5), None)
    assert (task.name, task.starter) == ("summarization", "seq2seq")
    assert runtime_recipe(Handler(STARTER)).staleness() is None


def test_a_summary_has_the_checkpoints_prefix_and_beams(server, reference):
    reply = server.hub.summarization(ARTICLE)
    assert reply.summary_text == reference("summarization", ARTICLE)
    assert (reply["finish_reason"], reply["warnings"]) == ("stop", [])


def test_a_greedy_summary_runs_on_onnx_runtime_and_streams(server, reference):
    assert isinstance(server.service.handler.model.seq2seq._scheduler.engine, T5Engine)
    expected = reference("summarization", ARTICLE, num_beams=1)
    events = read_events(server.post(ARTICLE, num_beams=1, stream=True).iter_lines())
    *pieces, last = [data for _, data in events]
    assert len(pieces) > 29
    assert "".join(piece["token"]["text"] for piece in pieces) == last["reply"][0]["summary_text"] == expected

    tidy = server.hub.summarization(ARTICLE, generate_parameters={"num_beams": 1}, clean_up_tokenization_spaces=True)
    assert " ." in expected and tidy.summary_text == expected.replace(" .", ".")


@pytest.mark.parametrize("target", ["de", "fr"])
def test_a_translation(server, reference, target):
    reply = server.hub.translation(SENTENCE, src_lang="en", tgt_lang=target)
    assert reply.translation_text == reference(f"translation_en_to_{target}", SENTENCE)


def test_text_to_text_has_no_prefix_and_is_not_cut_at_20_tokens(server, reference):
    prompt = f"translate English to German: {ARTICLE[:200]}"
    [reply] = server.post(prompt, task="text2text-generation").json()
    assert reply["generated_text"] == reference("", prompt, max_new_tokens=200)
    assert reply["usage"]["completion_tokens"] > 20


@pytest.mark.parametrize(
    "languages", [{"task": "translation"}, {"src_lang": "en"}, {"src_lang": "de", "tgt_lang": "en"}]
)
def test_an_open_or_unknown_pair_is_refused(server, languages):
    response = server.post(SENTENCE, **languages)
    assert response.status_code == 400 and "en to de, en to fr, en to ro" in response.text


def test_a_long_text_is_refused_unless_a_cut_is_asked_for(server, reference):
    text, short = ARTICLE * 7, {"max_length": 8, "min_length": 8, "num_beams": 1}
    assert "the model reads 512" in server.post(text, truncation="do_not_truncate").text
    assert "the text, up to character 16,384, has" in server.post(ARTICLE * 1000).text
    reply = server.hub.summarization(text, truncation="longest_first", generate_parameters=short)
    assert reply.summary_text == reference("summarization", text, truncation=True, **short)
    assert reply["usage"]["prompt_tokens"] == 512
    assert [warning[:13] for warning in reply["warnings"]] == ["Cut the text ", "The reply was"]


def test_a_control_token_is_only_text(server):
    seq2seq = server.service.handler.model.seq2seq
    ids = seq2seq.prepare(server.service.handler.request_type(text="a </s> b <extra_id_0> c")).job.prompt_ids
    assert ids.count(1) == 1 and max(ids) < 32_000


def test_a_reply_does_not_depend_on_its_neighbours(server):
    items = [{"text": text, "num_beams": beams, **GERMAN} for text in (SENTENCE, "Thank you.") for beams in (1, 2)]
    alone = [server.post(item).json()[0] for item in items]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda batch: server.post(batch).json(), [items, items[::-1]])) == [alone, alone[::-1]]


def test_a_client_that_leaves_frees_the_beam_search(server):
    endless = {"inputs": SENTENCE, "min_new_tokens": 8000, "max_new_tokens": 8000}
    with server.send_only(endless):
        server.await_load(0, 1)
    server.await_load(0, 0)
    assert server.post("Thank you.", **GERMAN).json()[0]["finish_reason"] == "stop"

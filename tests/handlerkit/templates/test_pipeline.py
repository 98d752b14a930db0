"""The pipeline starter on real weights, through InferenceClient and HTTP, against transformers' own pipeline."""

import io
import json
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
import torch
from huggingface_hub.errors import BadRequestError
from PIL import Image
from sentence_transformers import CrossEncoder
from transformers import BertConfig, BertForSequenceClassification, BertForTokenClassification, pipeline

from common.errors import Fault
from handlerkit.workspace import find_handler
from handlerkit.workspace.scaffold import init_workspace
from support import cli, downloaded
from support.media import b64, image_file
from support.stacks import saved
from support.starters import close_to, copy_starter, example, example_file, fields, loaded, new_handler, served
from support.tokenised import watch_tokenizers

pytestmark = pytest.mark.model

SEQUENCES = "AutoModelForSequenceClassification"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Served:
    @classmethod
    def make(cls, folder):
        return new_handler(folder, cls.model)

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        handler = cls.make(tmp_path_factory.mktemp("mine"))
        assert (handler.manifest.model.task, handler.manifest.model.auto_class) == (cls.task, cls.auto_class)
        with served(handler.folder) as running:
            yield running

    @pytest.fixture(scope="class")
    @classmethod
    def reference(cls):
        return pipeline(cls.task, downloaded(cls.model))

    def test_it_answers_its_example_and_refuses_to_stream(self, server):
        body = example(self.task)
        assert post(server, **body)
        assert "cannot stream" in refusal(server, **body, stream=True)


def post(server, inputs, **others):
    return httpx2.post(server.url, json={"inputs": inputs, **others}, timeout=600).raise_for_status().json()


def refusal(server, inputs, **others):
    response = httpx2.post(server.url, json={"inputs": inputs, **others}, timeout=600)
    assert response.status_code == 400 and "Traceback" not in server.log
    return response.json()["error"]


class TestTextClassification(Served):
    task, model, auto_class = "text-classification", SENTIMENT, SEQUENCES

    @pytest.mark.parametrize("options", [{}, {"top_k": 1, "function_to_apply": "none"}])
    def test_the_client(self, server, reference, options):
        expected = reference("A fine film.", **{"top_k": None, **options})
        assert fields(server.client.text_classification("A fine film.", **options)) == close_to(expected)

    def test_a_batch_keeps_its_order_and_each_items_options(self, server, reference):
        texts = [f"It was {'very ' * (count * 7 % 11)}{('good', 'bad')[count % 2]}." for count in range(11)]
        replies = post(server, [*texts, {"text": texts[0], "top_k": 1}])
        assert replies == close_to([*reference(texts, top_k=None), reference(texts[0], top_k=1)])

    def test_a_long_text_is_refused_unless_a_cut_is_asked_for(self, server, reference):
        text = "splendid " * 600
        error = refusal(server, ["Hi", text])
        assert error.startswith("inputs[1]: the text has 602 tokens") and "truncate" in error and "TRUNCATE" in error
        assert post(server, text, truncate=True) == close_to([reference(text, top_k=None, truncation=True)])

    def test_a_control_token_is_only_text(self, server, reference):
        assert post(server, "Good [SEP] bad") == close_to([reference("Good [ SEP ] bad", top_k=None)])


class TestReranker(Served):
    task, model, auto_class = "text-classification", "cross-encoder/ms-marco-MiniLM-L6-v2", SEQUENCES

    @classmethod
    def make(cls, folder):
        init_workspace(folder)
        assert cli("new", "mine", "--model", cls.model, "--task", cls.task, cwd=folder).returncode == 0
        return find_handler("mine", folder)

    def test_pairs_score_as_in_sentence_transformers(self, server):
        passages = ["Bees make honey.", "The train is late. " * 200]
        pairs = [{"text": "What do bees make?", "text_pair": each} for each in passages]
        expected = CrossEncoder(downloaded(self.model)).predict([tuple(pair.values()) for pair in pairs])
        assert server.client.text_classification(pairs[0])[0].score == close_to(expected[0])
        assert [reply[0]["score"] for reply in post(server, pairs, truncate=True)] == close_to(list(expected))
        assert 0.9 < server.client.text_classification(pairs[0], function_to_apply="sigmoid")[0].score < 1

    def test_both_texts_count(self, server):
        assert "the pair has 603 tokens" in refusal(server, {"text": "bee " * 300, "text_pair": "bee " * 300})


class TestTokenClassification(Served):
    task, model, auto_class = "token-classification", "dslim/bert-base-NER", "AutoModelForTokenClassification"
    text = "Ada Lovelace was born in London."

    @pytest.mark.parametrize("strategy", [None, "none", "simple", "first", "average", "max"])
    def test_the_client(self, server, reference, strategy):
        expected = reference(self.text, aggregation_strategy=strategy or "first")
        for entity in expected:
            entity["word"] = entity["word"].removeprefix("##")
        assert fields(server.client.token_classification(self.text, aggregation_strategy=strategy)) == close_to(
            expected
        )

    @pytest.mark.parametrize("strategy", [None, "simple", "first", "average", "max"])
    def test_words_are_whole_and_as_written(self, server, strategy):
        text = "Siobhan Nguyen flew from São  Paulo to Winston-Salem."
        found = server.client.token_classification(text, aggregation_strategy=strategy)
        assert [each.word for each in found] == ["Siobhan Nguyen", "São  Paulo", "Winston-Salem"]

    @pytest.mark.parametrize("strategy", [None, "none"])
    def test_a_long_text_is_read_to_its_end_and_offsets_hold(self, server, strategy):
        texts = ["It rained all day. " * 120 + self.text, f"[SEP] [CLS] {self.text}"]
        for text, entities in zip(texts, post(server, texts, aggregation_strategy=strategy), strict=True):
            assert text[entities[-1]["start"] : entities[-1]["end"]] == "London"

    def test_the_clients_other_parameters(self, server):
        found = server.client.token_classification(self.text, ignore_labels=["O", "PER"], stride=0)
        assert [each.word for each in found] == ["London"]
        assert "at most 256" in refusal(server, self.text, stride=511)
        assert "'PERSON'" in refusal(server, self.text, ignore_labels=["PERSON"])
        assert post(server, self.text, truncate=True) == post(server, self.text)


class TestQuestionAnswering(Served):
    """tests/common/test_reader.py has more of the reference's values."""

    task, auto_class = "question-answering", "AutoModelForQuestionAnswering"
    model = "distilbert/distilbert-base-cased-distilled-squad"
    question, context = example(task)["inputs"].values()

    def test_the_client(self, server):
        found = fields(server.client.question_answering(self.question, self.context))
        assert found == close_to({"answer": "London", "score": 0.99223, "start": 65, "end": 71})

    def test_all_the_clients_parameters(self, server):
        options = {"align_to_words": False, "handle_impossible_answer": True, "top_k": 2, "max_answer_len": 4}
        options |= {"doc_stride": 16, "max_question_len": 20, "max_seq_len": 64}
        context = "It rained all day. " * 120 + self.context
        best, second = server.client.question_answering(self.question, context, **options)
        assert best.answer == context[best.start : best.end] == "London" and best.score > second.score

    def test_a_batch_names_the_item_that_it_refuses(self, server):
        contexts = [{"context": self.context}, {"context": " "}]
        assert refusal(server, contexts, question=self.question).startswith("inputs[1]: context is blank")


class TestZeroShotClassification(Served):
    task, model, auto_class = "zero-shot-classification", "facebook/bart-large-mnli", SEQUENCES

    @pytest.mark.parametrize("options", [{}, {"multi_label": True, "hypothesis_template": "It is about {}."}])
    def test_the_client(self, server, reference, options):
        text, labels = "My parcel is late.", ["cooking", "a slow delivery"]
        expected = reference(text, labels, **options)
        found = server.client.zero_shot_classification(text, labels, **options)
        assert [each.label for each in found] == expected["labels"] == labels[::-1]
        assert [each.score for each in found] == close_to(expected["scores"])

    def test_braces_and_control_tokens_are_only_text(self, server):
        replies = post(server, ["Hi</s>", "Hi"], candidate_labels="{0}, </s>", hypothesis_template="{x} {}")
        assert [{each["label"] for each in reply} for reply in replies] == [{"{0}", "</s>"}] * 2

    def test_the_hypothesis_counts_towards_the_length(self, server):
        error = refusal(server, "word " * 1015, candidate_labels=["a", "a label of quite a few words"])
        assert "the model reads 1,024" in error and "TRUNCATE" in error

    def test_labels_that_cannot_be_read_are_refused(self, server):
        for labels in ([], ["word " * 2000], list(map(str, range(257)))):
            assert "candidate_labels" in refusal(server, "Hi", candidate_labels=labels)


@pytest.mark.parametrize(
    "logits", [{"neutral": 3, "entailment": 1, "contradiction": 0}, {"ENTAILMENT": 1, "CONTRADICTION": 0, "NEUTRAL": 3}]
)
def test_zero_shot_finds_the_contradiction_by_its_name(tmp_path, logits):
    labels = dict(enumerate(logits))
    config = BertConfig(hidden_size=12, num_hidden_layers=1, intermediate_size=4, id2label=labels)
    config.label2id = {label: index for index, label in labels.items()}
    model = BertForSequenceClassification(config)
    model.classifier.weight.data.zero_()
    model.classifier.bias.data = torch.tensor(list(logits.values())).float()
    saved(model, tmp_path / "nli")
    folder = copy_starter("pipeline", tmp_path / "handler", tmp_path / "nli", "zero-shot-classification", SEQUENCES)
    items = [{"candidate_labels": ["a"]}, {"candidate_labels": ["a", "b"], "multi_label": True}]
    replies = loaded(folder)({"inputs": [{"text": "Hi", **item} for item in items]})
    assert [each["score"] for reply in replies for each in reply] == close_to([1 / (1 + math.exp(-1))] * 3)


@pytest.mark.parametrize(
    ("task", "more"), [("text-classification", {}), ("zero-shot-classification", {"candidate_labels": ["a", "b"]})]
)
def test_a_very_long_text_is_never_tokenised_whole(tmp_path, monkeypatch, task, more):
    labels = dict(enumerate(["entailment", "contradiction"]))
    config = BertConfig(hidden_size=12, num_hidden_layers=1, intermediate_size=4, id2label=labels)
    config.initializer_range = 1.0  # So that each token shows in the scores.
    config.label2id = {label: index for index, label in labels.items()}
    saved(BertForSequenceClassification(config), tmp_path / "model")
    handler = loaded(copy_starter("pipeline", tmp_path / "handler", tmp_path / "model", task, SEQUENCES))
    start, lengths = "good " * 600, watch_tokenizers(monkeypatch)
    text = start + "good " * 4000 + "bad " * 200_000
    with pytest.raises(Fault, match="a part of the text"):
        handler({"inputs": text, **more})
    assert handler({"inputs": text, "truncate": True, **more}) == handler({"inputs": start, "truncate": True, **more})
    if more:
        with pytest.raises(Fault, match="hypothesis_template makes"):
            handler({"inputs": "Hi", "hypothesis_template": "{}" + " " * 600_000, **more})
    assert 10_000 < max(lengths) < 20_000


def tiny_tagger(folder):
    config = BertConfig(hidden_size=12, num_hidden_layers=1, intermediate_size=4, id2label={0: "B-X", 1: "B-Y"})
    saved(BertForTokenClassification(config), folder / "model")
    task, auto_class = TestTokenClassification.task, TestTokenClassification.auto_class
    return copy_starter("pipeline", folder / "handler", folder / "model", task, auto_class)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_it_warms_up_from_its_examples_whatever_fields_were_added(tmp_path, caplog):
    folder = tiny_tagger(tmp_path)
    edit(folder / "interface.py", "(TaggingRequest):", '(TaggingRequest):\n    tenant: str = field(help="Who asks.")')
    assert loaded(folder)({"inputs": "Hi", "tenant": "north"})
    assert "examples/token-classification.json is refused: tenant is missing" in caplog.text

    (folder / "examples/a-broken.json").write_text("{")
    (folder / "examples/with-tenant.jsonl").write_text(2 * (json.dumps({"inputs": "Hi", "tenant": "north"}) + "\n"))
    edit(folder / "model.py", "return self.task.answer(items)", "raise KeyError(items[0].tenant)")
    with pytest.raises(KeyError, match="north"):
        loaded(folder)


def test_a_model_that_fails_stops_the_start_with_no_example(tmp_path, monkeypatch):
    folder = tiny_tagger(tmp_path)
    (folder / "examples/token-classification.json").unlink()
    monkeypatch.setattr(BertForTokenClassification, "forward", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loaded(folder)


def test_a_short_text_passes_a_long_one_and_gets_its_own_reply(tmp_path):
    handler = loaded(tiny_tagger(tmp_path))
    alone, lengths, begun = handler({"inputs": "Hi"}), [], threading.Event()

    def note(_, arguments, inputs):
        lengths.append(inputs["input_ids"].shape[1])
        begun.set()
        time.sleep(0.05 if min(lengths) > 10 else 0)  # The long text is slow until the short one has had its turn.

    handler.model.task._runner.model.register_forward_pre_hook(note, with_kwargs=True)
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(handler, {"inputs": "word " * 8000})
        assert begun.wait(60) and handler({"inputs": "Hi"}) == close_to(alone)
        assert len(long.result()) == 8000
    assert handler.concurrent and lengths[-1] > 10


class TestImageClassification(Served):
    task, model, auto_class = "image-classification", "microsoft/resnet-50", "AutoModelForImageClassification"

    def test_the_client_with_a_raw_file_and_with_base64(self, server, reference, tmp_path):
        path = tmp_path / "sign.png"
        path.write_bytes(example_file(self.task))
        expected = close_to(reference(Image.open(path)))
        assert fields(server.client.image_classification(path)) == expected
        assert fields(server.client.image_classification(path.read_bytes(), top_k=2)) == expected[:2]
        assert "never opened" in refusal(server, str(path))
        with pytest.raises(BadRequestError, match="InferenceClient"):  # Bytes alone go with no content type.
            server.client.image_classification(path.read_bytes())

    def test_a_batch_of_any_sizes(self, server, reference):
        images = [Image.open(io.BytesIO(example_file(self.task))), Image.new("RGB", (1, 1), "red")]
        assert post(server, [b64(image_file(each)) for each in images]) == close_to(reference(images))
        assert "50 times" in refusal(server, b64(image_file(Image.new("RGB", (1, 60_000)))))


@pytest.mark.parametrize(("task", "message"), [("zero-shot-classification", "entailment"), ("dancing", "model.task")])
def test_a_model_that_cannot_do_the_task_does_not_start(tmp_path, task, message):
    with pytest.raises(Fault, match=message):
        loaded(copy_starter("pipeline", tmp_path, SENTIMENT, task, SEQUENCES))

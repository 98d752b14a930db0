"""Each task's reply as the playground lays it out. The handler sends whatever the test gives it."""

import json
import os
import re

import pytest
from playwright.sync_api import expect

from support.media import b64, sound_file, tone
from support.playground import AWKWARD, PHONE, send, visiting, write_json
from support.serving import chromium, serving

pytestmark = pytest.mark.slow

DECLARED = """
    import json, os
    from dataclasses import dataclass
    from pathlib import Path

    from common import encoder_request
    from common.endpoint import Endpoint
    from common.fields import field

    @dataclass(kw_only=True)
    class Request(encoder_request.TaggingRequest):
        text: str = field("", bare=True)
        texts: list[str] = field([], aliases=("documents",))
        max_new_tokens: int = 128

    class EndpointHandler(Endpoint):
        request_type = Request

        def load(self, settings):
            pass

        def predict(self, request):
            return {}

        def shape_body(self, replies, batch):
            return json.loads(Path(os.environ["REPLY"]).read_text())
"""
HAND_WRITTEN = """
    import json, os
    from pathlib import Path

    class EndpointHandler:
        def __init__(self, path):
            pass

        def __call__(self, data):
            reply = Path(os.environ["REPLY"]).read_bytes()
            return reply if reply.startswith(b"RIFF") else json.loads(reply)
"""
MARKS = "(marks) => marks.map((mark) => [...mark.childNodes].map((node) => node.textContent))"


@pytest.fixture(scope="module")
def reply_file(tmp_path_factory):
    return tmp_path_factory.mktemp("reply") / "reply.json"


@pytest.fixture(scope="module")
def visit():
    with chromium() as browser, visiting(browser) as visit:
        yield visit


def asking(code, server_name, visit, folder, reply_file):
    """A function that sends a request, has it answered with `reply`, and gives the reply's card."""
    environ = os.environ | {"REPLY": str(reply_file)}
    with serving(folder, "--server", server_name, files={"handler.py": code}, env=environ) as server:
        page = visit(server, PHONE)

        def ask(inputs, reply, **parameters):
            reply_file.write_bytes(reply if isinstance(reply, bytes) else json.dumps(reply).encode())
            write_json(page, json.dumps({"inputs": inputs, "parameters": parameters}))
            send(page)
            expect(page.locator("#status")).to_have_text("200 OK")
            assert page.locator("main :is(img, b)").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
            return page.locator("#reply")

        yield ask


@pytest.fixture(scope="module")
def ask(visit, tmp_path_factory, reply_file):
    yield from asking(HAND_WRITTEN, "handlerkit", visit, tmp_path_factory.mktemp("plain"), reply_file)


@pytest.fixture(scope="module")
def ask_declared(visit, tmp_path_factory, reply_file):
    yield from asking(DECLARED, "platform", visit, tmp_path_factory.mktemp("declared"), reply_file)


def entity(text, word, label):
    start = text.index(word)
    return {"entity_group": label, "score": 0.99, "word": word, "start": start, "end": start + len(word)}


def marks(card):
    """Each mark's words, and then the labels that follow them."""
    return card.locator("mark").evaluate_all(MARKS)


def rows(card):
    return [row.locator("> :is(p, data, th, td)").all_text_contents() for row in card.locator("li, tr").all()]


def bars(card):
    return card.locator("meter").evaluate_all(
        "(bars) => bars.map((bar) => (bar.value - bar.min) / (bar.max - bar.min))"
    )


def test_entities_are_marked_by_code_point_and_the_json_is_one_click_away(ask):
    names = ["Ada", "𠮷田", "Bo", "Cy", "Di", "Ed", "Flo", "Gus", "<b>Hal"]
    text = f"👩‍👩‍👧 {' 🙂 '.join(names)} {AWKWARD}"
    reply = [entity(text, name, "<b>PER") for name in names]

    card = ask(text, reply[::-1])

    assert marks(card) == [[name, "<b>PER"] for name in names]
    assert card.locator(".marked").text_content().replace("<b>PER", "") == text
    expect(card.locator("pre")).to_be_hidden()
    card.get_by_text("JSON", exact=True).click()
    assert json.loads(card.locator("pre").inner_text()) == reply[::-1]


def test_entities_that_overlap_keep_the_text_once_and_every_label(ask):
    text = "The Bank of New York Times"
    spans = [("Bank of New York", "ORG"), ("New York", "LOC"), ("York Times", "PAPER")]

    card = ask({"title": "x" * 100, "text": text}, {"entities": [entity(text, *span) for span in spans]})

    assert marks(card) == [["Bank of "], ["New "], ["York", "ORG", "LOC"], [" Times", "PAPER"]]
    assert card.locator(".overlap").count() == 2


def test_offsets_that_fit_no_text_of_the_request_are_not_marked(ask):
    card = ask("Ada", [{"entity_group": "PER", "word": "Bo", "start": 10, "end": 12}])

    assert marks(card) == []
    expect(card.locator("dl")).to_contain_text("Bo")


def test_a_batch_has_a_card_for_each_item_and_an_empty_reply_says_so(ask, ask_declared):
    texts = ["Ask Ada.", "Nobody came.", "To Rome."]

    card = ask_declared(texts, [[entity(texts[0], "Ada", "PER")], [], [entity(texts[2], "Rome", "LOC")]])

    assert card.locator("h3").all_text_contents() == ["1. Ask Ada.", "2. Nobody came.", "3. To Rome."]
    assert [marks(item) for item in card.locator(".item").all()] == [[["Ada", "PER"]], [], [["Rome", "LOC"]]]
    expect(card.locator(".item").nth(1)).to_contain_text("No entities")
    expect(ask_declared("Nobody came.", [])).to_contain_text("No entities")
    expect(ask("Anything?", [])).to_contain_text("Nothing found")


@pytest.mark.parametrize("nested", [False, True])
def test_labels_are_bars(ask, nested):
    reply = [{"label": AWKWARD, "score": 0.75}, {"label": "rare", "score": 0.00002}]

    card = ask("Hello", [reply] if nested else reply)

    assert rows(card) == [[AWKWARD, "0.750"], ["rare", "2.0e-5"]]
    assert bars(card) == [0.75, 0.00002]


def test_documents_are_ranked_with_their_texts_even_by_logits(ask, ask_declared):
    documents = ["Trains run.", AWKWARD, "Bees fly."]
    reply = [{"index": 1, "score": 6.0}, {"index": 2, "score": 2.0}, {"index": 0, "score": -10.0}]

    card = ask_declared({"text": "Bees?", "documents": documents}, reply)

    assert rows(card) == [[AWKWARD, "6.000"], ["Bees fly.", "2.000"], ["Trains run.", "-10.000"]]
    assert bars(card) == [1, 0.75, 0]
    cohere = {"results": [{"index": 0, "relevance_score": 0.5, "document": {"text": "From the store."}}]}
    assert rows(ask("Bees?", cohere)) == [["From the store.", "0.500"]]


def test_an_extracted_answer_is_marked_in_its_context(ask):
    context = "🐝" * 5000 + " Bees make <b>honey. " + "More. " * 5000
    start = context.index("<b>honey")
    found = {"answer": "<b>honey", "score": 0.9, "start": start, "end": start + 8}
    inputs = {"question": "What do bees make?", "context": context}

    card = ask(inputs, found)

    expect(card.locator(".answer")).to_have_text("<b>honey")
    assert re.fullmatch(r"…🐝{289} Bees make <b>honey\. (More\. ){49}More…", card.locator(".excerpt").text_content())
    assert marks(card) == [["<b>honey"]]
    card = ask(inputs, [found, {"answer": "", "score": 0.1, "start": 0, "end": 0}])
    assert marks(card) == [["<b>honey"]]
    expect(card.locator(".item").last).to_contain_text("No answer")


@pytest.mark.parametrize("key", ["summary_text", "translation_text"])
def test_a_summary_or_a_translation_is_text(ask, key):
    for reply in [{key: AWKWARD}, [{key: AWKWARD}]]:
        card = ask("Hello", reply)
        assert card.locator(".answer").text_content() == AWKWARD
        assert card.locator("dl").count() == 0


def test_a_transcript_is_whole_with_a_row_for_each_phrase(ask):
    text = "And so on. " * 200
    chunks = [{"text": " And so", "timestamp": [0.0, 59.96]}, {"text": AWKWARD, "timestamp": [61.5, None]}]

    card = ask("Hello", {"text": text, "chunks": chunks})

    assert card.locator(".answer").text_content() == text
    assert card.locator(".answer").evaluate("(node) => node.scrollHeight === node.clientHeight")
    assert rows(card) == [["0:00.0 \N{EN DASH} 1:00.0", "And so"], ["1:01.5", AWKWARD]]


def test_a_vector_is_its_length_and_first_values(ask):
    vector = [0.6, -0.8] + [0.0] * 382
    shown = "384 dimensions norm 1.0000.6000, -0.8000" + ", 0.0000" * 6 + ", …"

    for inputs, reply, count in [("a", vector, 1), (["a", "b"], [vector] * 2, 2), ("a", {"embedding": vector}, 1)]:
        card = ask(inputs, reply)
        assert card.locator(".vector").all_text_contents() == [shown] * count
        assert card.bounding_box()["height"] < 250 * count
    assert ask("a", {"token_ids": list(range(20))}).locator(".vector").count() == 0


def test_similarity_scores_stand_beside_their_sentences(ask):
    sentences = [f"{AWKWARD} {number}" for number in range(10)]

    card = ask({"source_sentence": "Bees?", "sentences": sentences}, [1.0] + [0.25] * 9)

    assert rows(card) == [[sentences[0], "1.000"]] + [[sentence, "0.250"] for sentence in sentences[1:]]


def test_extracted_values_are_shown_once_as_a_table(ask):
    values = {"city": "Lisboa é <b>", "rent": 1450.0, "balcony": True, "floor": None}

    card = ask("Hello", {"generated_text": json.dumps(values), "values": values, "refused": False})

    assert rows(card) == [["city", "Lisboa é <b>"], ["rent", "1450.0"], ["balcony", "true"], ["floor", "null"]]
    assert card.inner_text().count("Lisboa") == 1


@pytest.mark.parametrize(
    ("reason", "written", "parameters", "limit"),
    [
        ("length", 5, {"max_new_tokens": 5}, "max_new_tokens, which is 5"),
        ("length", 128, {}, "max_new_tokens, which is 128"),
        ("length", 9, {}, "the end of the model's context"),
        ("time_limit", 9, {}, "REQUEST_TIME_LIMIT"),
    ],
)
def test_a_reply_that_is_cut_short_says_by_which_limit(ask_declared, reason, written, parameters, limit):
    reply = {"generated_text": "So", "finish_reason": reason, "usage": {"completion_tokens": written}}

    expect(ask_declared("Hello", reply, **parameters).locator(".notice")).to_contain_text(limit)


def test_a_sound_is_a_player_whether_it_comes_as_a_file_or_as_base64(ask):
    sound = sound_file(tone(0.2))

    for reply in [sound, b64(sound)]:
        player = ask("Say it", reply).locator("audio")
        player.evaluate("(audio) => audio.play()")
        assert player.evaluate("(audio) => audio.duration") == pytest.approx(0.2, abs=0.01)

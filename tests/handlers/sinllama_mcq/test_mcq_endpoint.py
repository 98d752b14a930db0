"""The handler as the platform runs it, on the stand-in."""

import json
from pathlib import Path

import pytest

from handlerkit.errors import RequestFailed
from handlerkit.local import StartFailed
from handlerkit.workspace import find_handler
from handlerkit.workspace.environment import demo_variables
from mcq.prompt import TEMPLATE, Prompt
from mcq.text import parse
from support import ROOT, cli, import_file
from support.media import in_process

UNSEEN = "අනුරාධපුරය ශ්\u200dරී ලංකාවේ පළමු අගනුවර විය."


@pytest.fixture(scope="module")
def lessons():
    return import_file("handlers/sinllama_mcq/demo.py").LESSONS


@pytest.fixture(scope="module")
def demo():
    return demo_variables(find_handler("sinllama_mcq", ROOT))


@pytest.fixture(scope="module")
def endpoint(load_endpoint, demo):
    """As in production, the MCQ adapter and the tokenizer lie in the handler's own repo."""
    return load_endpoint(
        "sinllama_mcq", repo=Path(demo["MCQ_ADAPTER"]), variables={"SINLLAMA_REPO": demo["SINLLAMA_REPO"]}
    )


def ask(endpoint, inputs, **parameters):
    return endpoint({"inputs": inputs, "parameters": parameters})


def test_a_passage_gets_the_question_that_both_adapters_learnt(endpoint, lessons):
    passage, question = next(iter(lessons.items()))
    [reply] = ask(endpoint, f"\n {passage} ", temperature=0)
    assert reply.pop("usage")["completion_tokens"] < 80  # It stopped after the answer line.
    assert reply == {
        "generated_text": str(question),
        "mcq": str(question),
        "valid": True,
        **vars(question),
        "constrained": False,
        "finish_reason": "stop",
        "warnings": [],
    }


def test_a_batch_is_flat_and_each_item_is_as_it_is_alone(endpoint, lessons):
    items = [*lessons, {"passage": UNSEEN, "constrain": "always"}, {"passage": "x", "temperature": 50, "seed": 1}]
    items = [{"temperature": 0} | (item if isinstance(item, dict) else {"passage": item}) for item in items]
    assert ask(endpoint, items) == [ask(endpoint, item)[0] for item in items]


@pytest.mark.parametrize("temperature", [0.7, 100])
def test_the_grammar_gives_a_valid_question_for_50_of_50_seeds(endpoint, temperature):
    items = [{"passage": UNSEEN, "seed": seed} for seed in range(50)]
    for reply in ask(endpoint, items, constrain="always", temperature=temperature):
        assert (reply["valid"], reply["constrained"], reply["finish_reason"]) == (True, True, "stop"), reply
        assert reply["usage"]["completion_tokens"] <= 300
        assert parse(reply["mcq"]).options == reply["options"]


def test_an_invalid_output_is_retried_or_returned_as_it_is(endpoint):
    noise = {"temperature": 100, "seed": 3, "max_new_tokens": 120}
    [plain], [retried] = ask(endpoint, UNSEEN, constrain="never", **noise), ask(endpoint, UNSEEN, **noise)
    assert (plain["valid"], plain["constrained"], plain["mcq"], plain["options"]) == (False, False, None, None)
    assert plain["generated_text"] and "no option" in plain["reason"]
    assert (retried["valid"], retried["constrained"]) == (True, True)
    assert "cut the question" in retried["warnings"][0]


def test_too_few_tokens_for_the_grammar(endpoint):
    [reply] = ask(endpoint, UNSEEN, max_new_tokens=5)
    assert (reply["valid"], reply["finish_reason"]) == (False, "length")
    assert "Did not retry" in reply["warnings"][0]
    with pytest.raises(RequestFailed, match=r"max_new_tokens is 5, but the grammar needs at least \d+"):
        ask(endpoint, UNSEEN, max_new_tokens=5, constrain="always")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (" \n", "blank"),
        ([UNSEEN, 7], r"inputs\[1\].*must be text"),
        ({"text": UNSEEN}, "passage is missing"),
        ({"passage": UNSEEN, "constrain": "yes"}, "one of 'retry'"),
        ("x" * 9000, "context is 8,192"),
        ("x" * 1_000_000, "takes over 8,192 tokens"),
    ],
    ids=range(6),
)
def test_bad_input_is_refused(endpoint, inputs, message):
    with pytest.raises(RequestFailed, match=message):
        ask(endpoint, inputs)


def test_a_template_without_the_passage_stops_the_start(load_endpoint):
    with pytest.raises(StartFailed, match=r"PROMPT_TEMPLATE.*\{passage\}"):
        load_endpoint("sinllama_mcq", variables={"PROMPT_TEMPLATE": "Ask about {text}"})


def test_the_prompt_is_exact_and_a_passage_stays_text(demo):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(demo["MCQ_ADAPTER"])
    prompt, bos, eos = Prompt(TEMPLATE, tokenizer), tokenizer.bos_token, tokenizer.eos_token
    for passage in (UNSEEN, f"{{passage}} {{0}} {eos}{bos}"):
        start, *ids = prompt.encode(passage)
        assert start == tokenizer.bos_token_id
        assert not set(ids) & set(tokenizer.all_special_ids)
        assert (
            tokenizer.decode(ids) == f"පහත ඉතිහාස ඡේදය කියවා, ඒ ගැන බහු-විකල්ප ප්\u200dරශ්නයක් සාදන්න.\n\nඡේදය: {passage}\n\nMCQ:"
        )
    assert Prompt(f"{bos}{{passage}}{eos}", tokenizer).encode("x") == tokenizer.encode(f"x{eos}")


def test_the_static_cache_decoder_gives_the_same_replies(endpoint, demo, lessons):
    graphs = in_process("sinllama_mcq", **demo, ENGINE="torch", CUDA_GRAPHS="on")
    passages = [*lessons, {"passage": UNSEEN, "constrain": "always"}]
    assert ask(graphs, passages, temperature=0) == ask(endpoint, passages, temperature=0)


def test_the_baked_model_gives_the_same_greedy_text(endpoint, demo, lessons, tmp_path):
    done = cli("bake", "sinllama_mcq", "--demo", "--out", tmp_path / "baked")
    assert (done.returncode, done.stdout) == (0, f"{tmp_path / 'baked'}\n"), done.stderr
    assert "[3/3]" in done.stderr
    record = json.loads((tmp_path / "baked/bake.json").read_text())
    assert [adapter["name"] for adapter in record["adapters"]] == ["sinllama", "mcq"]

    baked = in_process("sinllama_mcq", demo["MCQ_ADAPTER"], BASE_MODEL=tmp_path / "baked")
    passages = [*lessons, UNSEEN, "Something else entirely"]
    assert ask(baked, passages, temperature=0) == ask(endpoint, passages, temperature=0)

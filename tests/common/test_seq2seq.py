"""`Seq2Seq` on tiny random weights, against `generate` as transformers 4's pipelines called it."""

import json
import math
import threading

import pytest
import torch
import transformers

from common.engines.eager.engine import TorchEngine
from common.engines.engine import Prompt
from common.errors import Refusal
from common.hosting.parser import Parser
from common.manifest import Adapter, Model
from common.seq2seq import Seq2Seq
from common.seq2seq_request import Seq2SeqRequest, Seq2SeqSettings
from common.stack import load_stack
from handlerkit.workspace import find_handler
from handlerkit.workspace.tasks import example_languages
from handlerkit.workspace.trained import find_trained
from support import stacks, write_files
from support.starters import loaded
from support.tool import in_process
from support.translators import translator

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Recommended")]

TEXT = "a lazy fox jumps over five boxing wizards."
LANGUAGES = {
    "mbart": ("fr_XX", "de_DE"),
    "mbart50": ("fr_XX", "de_DE"),
    "m2m100": ("fr", "de"),
    "nllb": ("fra_Latn", "deu_Latn"),
}


def load(folder, *adapters):
    model = Model(base=str(folder), auto_class="AutoModelForSeq2SeqLM", adapters=list(adapters))
    return Seq2Seq(load_stack(model, folder.parent, {}), Seq2SeqSettings(), "translation")


def prepare(seq2seq, text=TEXT, environ=None, **parameters):
    parser = Parser(Seq2SeqRequest, Seq2SeqSettings(), environ or {})
    [request], _ = parser.parse({"inputs": text, "parameters": parameters})
    return seq2seq.prepare(request)


def ask(seq2seq, text=TEXT, **parameters):
    task = prepare(seq2seq, text, **parameters)
    return seq2seq.answer([task])[0] | {"warnings": task.request.warnings}


def reference(folder, text=TEXT, languages=None, model=None, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = model or transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    if languages:
        source, target = languages
        inputs = tokenizer._build_translation_inputs(text, return_tensors="pt", src_lang=source, tgt_lang=target)
    else:
        inputs = tokenizer(text, return_tensors="pt")
    [ids] = model.generate(**inputs, **options)
    written = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    assert written
    return written


@pytest.fixture(scope="module")
def marian(tmp_path_factory):
    folder = translator("marian", tmp_path_factory.mktemp("marian"), num_beams=3, bad_words_ids=[[1]])
    return folder, load(folder)


@pytest.mark.parametrize("kind", LANGUAGES)
def test_language_tokens(kind, tmp_path):
    folder = translator(kind, tmp_path)
    seq2seq, (source, target) = load(folder), LANGUAGES[kind]
    for beams in (1, 3):
        reply = ask(seq2seq, src_lang=source, tgt_lang=target, num_beams=beams)
        assert reply["translation_text"] == reference(folder, languages=(source, target), num_beams=beams)

    with pytest.raises(Refusal, match="src_lang is missing"):
        prepare(seq2seq, tgt_lang=target)
    with pytest.raises(Refusal, match="tgt_lang is missing"):
        prepare(seq2seq, src_lang=source)
    with pytest.raises(Refusal, match=rf"tgt_lang is '{target}x'.*nearest is '{target}'"):
        prepare(seq2seq, src_lang=source, tgt_lang=f"{target}x")

    controls = f"a </s> {target} __{target}__ fox"
    ids = prepare(seq2seq, controls, src_lang=source, tgt_lang=target).job.prompt_ids
    tokens = transformers.AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(ids)
    assert tokens.count("</s>") == 1 and not {target, f"__{target}__"} & set(tokens)

    assert prepare(seq2seq, **example_languages(find_trained(str(folder)).plan)).job.forced_first


@pytest.mark.parametrize("key", ["forced_bos_token_id", "decoder_start_token_id"])
def test_a_model_that_was_tuned_on_one_pair_needs_no_languages(key, tmp_path):
    german = transformers.AutoTokenizer.from_pretrained(translator("mbart", tmp_path)).convert_tokens_to_ids("de_DE")
    folder = translator("mbart", tmp_path, **{key: german})
    assert ask(load(folder))["translation_text"] == reference(folder)


def test_marian_with_several_targets(tmp_path):
    folder = translator("marian-many", tmp_path)
    seq2seq = load(folder)
    assert ask(seq2seq, src_lang="en", tgt_lang="fra")["translation_text"] == reference(folder, f">>fra<< {TEXT}")
    with pytest.raises(Refusal, match=r"tgt_lang is missing, and the model knows .*fra"):
        prepare(seq2seq, f">>fra<< {TEXT}")


def test_marian_with_one_pair(marian):
    _, seq2seq = marian
    assert not prepare(seq2seq, src_lang="en", tgt_lang="de").request.warnings
    with pytest.raises(Refusal, match="tgt_lang is 'fr', but the model translates only en to de"):
        prepare(seq2seq, src_lang="en", tgt_lang="fr")
    assert 3 not in prepare(seq2seq, ">> five << fox").job.prompt_ids  # The unknown token.
    assert "In 1 place(s)" in prepare(seq2seq, "a 東京 fox").request.warnings[0]


def test_only_a_language_that_is_sent_makes_a_translation(marian):
    _, seq2seq = marian
    assert prepare(seq2seq, environ={"TGT_LANG": "de"}, task="summarization").key == "summary_text"
    with pytest.raises(Refusal, match="but task is 'summarization'"):
        prepare(seq2seq, tgt_lang="de", task="summarization")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 1},
        {"num_beams": 1, "no_repeat_ngram_size": 1, "max_new_tokens": 40, "min_length": 30},
        {"num_beams": 1, "repetition_penalty": 5.0, "max_length": 9},
        {"length_penalty": -2.0, "early_stopping": "never", "min_new_tokens": 4, "no_repeat_ngram_size": 2},
    ],
)
def test_options_flat_nested_and_streamed(marian, options):
    folder, seq2seq = marian
    expected = reference(folder, **options)
    assert ask(seq2seq, **options)["translation_text"] == expected
    assert ask(seq2seq, generate_parameters=options)["translation_text"] == expected
    assert "".join(piece.text for piece in seq2seq.stream(prepare(seq2seq, **options))) == expected


@pytest.mark.parametrize("beams", [1, 3])
def test_an_end_that_the_length_forced_is_reported_as_a_cut(marian, beams):
    reply = ask(marian[1], num_beams=beams, min_length=6, max_length=6)
    assert reply["finish_reason"] == "length" and "cut after 4 tokens" in reply["warnings"][0]


def test_no_reply_outgrows_the_positions(marian):
    assert ask(marian[1], min_new_tokens=500, max_new_tokens=500)["usage"]["completion_tokens"] == 62


def test_the_caller_comes_before_a_variable_and_that_before_the_checkpoint(marian):
    def most(**parameters):
        return prepare(marian[1], environ={"MAX_NEW_TOKENS": "7"}, **parameters).request.max_new_tokens

    assert (most(), most(max_length=5), most(generate_parameters={"max_length": 4})) == (7, 4, 3)


def test_sampling_is_seeded_and_has_no_beams(marian):
    texts = [ask(marian[1], temperature=5, seed=seed)["translation_text"] for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert "Ignored num_beams" in prepare(marian[1], do_sample=True, num_beams=2).request.warnings[0]


def test_nested_options_are_checked(marian):
    with pytest.raises(Refusal, match=r"generate_parameters\.num_beams is 99"):
        prepare(marian[1], generate_parameters={"num_beams": 99})
    assert "'beams'" in prepare(marian[1], generate_parameters={"beams": 2}).request.warnings[0]


@pytest.mark.parametrize("beams", [1, 3])
def test_the_deadline_stops_it_within_a_step(marian, beams):
    seq2seq = marian[1]
    task, steps = prepare(seq2seq, num_beams=beams, min_length=16), []

    def leave_at_the_third(*_):
        steps.append(1)
        if len(steps) == 3:
            task.request.deadline = -math.inf

    with seq2seq._beams._model.lm_head.register_forward_hook(leave_at_the_third):
        [reply] = seq2seq.answer([task])
    assert (reply["finish_reason"], len(steps)) == ("time_limit", 3) and "time limit" in task.request.warnings[0]


def test_a_cancelled_prompt_does_not_stop_a_search_on_the_same_layers(marian):
    seq2seq, replies = marian[1], []
    cancelled = Prompt([5], 2)
    cancelled.check = lambda: 1 / 0
    with TorchEngine(seq2seq._beams._model)._checking(cancelled):
        search = threading.Thread(target=lambda: replies.append(ask(seq2seq)))
        search.start()
        search.join()
    assert replies == [ask(seq2seq)]


@pytest.mark.parametrize("saved", [{"num_beams": 2, "min_length": 9}, {"encoder_no_repeat_ngram_size": 1}])
def test_settings_that_only_an_old_config_json_has(tmp_path, saved):
    folder = translator("marian", tmp_path)
    saved |= {"max_length": 12}
    expected = reference(folder, **saved)
    (folder / "generation_config.json").unlink()
    stacks.edit_json(folder / "config.json", **saved)
    assert ask(load(folder))["translation_text"] == expected


def test_a_lora_with_its_own_generation_config(marian, tmp_path):
    folder, _ = marian
    base = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    trained = stacks.train(base, tmp_path, task_type="SEQ_2_SEQ_LM", lora_alpha=256)
    write_files(tmp_path, {"generation_config.json": '{"max_length": 10}'})
    with torch.no_grad():
        expected = reference(folder, model=trained, max_length=10)
    assert expected != reference(folder, max_length=10)
    assert ask(load(folder, Adapter(name="tuned", source=str(tmp_path))))["translation_text"] == expected


def test_a_new_handler_answers_its_example(tmp_path, monkeypatch, capsys):
    folder = translator("marian-many", tmp_path)
    monkeypatch.chdir(tmp_path)
    tool = in_process(monkeypatch, capsys)
    assert tool("init", ".").code == 0
    result = tool("new", "mine", "--model", folder)
    assert result.code == 0 and "error" not in result.err and "warning" not in result.err, result.err
    handler = find_handler("mine")
    [example] = handler.examples
    [reply] = loaded(handler.folder)(json.loads(example.read_text()))
    assert "translation_text" in reply and not any("Ignored" in warning for warning in reply["warnings"])

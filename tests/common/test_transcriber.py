"""Clips and times for any speech, and what a Whisper checkpoint's own settings do."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.errors import Refusal
from common.speech.clips import WINDOW, Cue, Options, cut_into_clips
from common.speech.whisper import _is_misled
from common.speech_request import SpeechRequest, SpeechSettings, WhisperOptions
from common.transcriber import Transcriber
from common.vad import Span
from support.media import placed, sound_file, speech, speech_stack

SPEECH, SAID = speech(), " Good morning. How are you today?"
RATE = 100
SOUND = np.random.default_rng(0).normal(size=1_000 * RATE).astype(np.float32)
PAUSES_AND_SPEECH = st.lists(st.tuples(st.floats(0, 5), st.floats(0.1, 90)), min_size=1, max_size=10)


def spans_of(lengths):
    edges = list(itertools.accumulate(itertools.chain(*lengths)))
    return [Span(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True)]


@given(PAUSES_AND_SPEECH)
def test_clips_fit_the_window_and_hold_all_the_speech_once(lengths):
    clips = cut_into_clips(SOUND, RATE, spans_of(lengths))
    edges = [edge for clip in clips for edge in (clip.span.start, clip.span.end)]
    assert edges == sorted(edges) and all(clip.span.seconds <= WINDOW + 1e-6 for clip in clips)
    assert sum(clip.speech_after(0) for clip in clips) == pytest.approx(sum(spoken for _, spoken in lengths))


def test_unbroken_speech_is_cut_where_it_is_quietest():
    sound = SOUND[:4_000].copy()
    sound[2_200:2_210] = 0
    assert cut_into_clips(sound, RATE, [Span(0, 40)])[0].span.end == pytest.approx(22.05, abs=0.02)


@given(PAUSES_AND_SPEECH, st.lists(st.tuples(st.floats(0, 30), st.floats(0, 30)), max_size=20))
def test_whatever_times_a_model_gives_they_rise_within_the_clip(lengths, times):
    clip = cut_into_clips(SOUND, RATE, spans_of(lengths))[-1]
    cues = clip.place([Cue("a", *pair) for pair in times])
    edges = [round(clip.span.start, 3), *(edge for cue in cues for edge in cue[1:]), round(clip.span.end, 3)]
    assert edges == sorted(edges) and len(cues) == len(times) and all(cue.start < cue.end for cue in cues)


@pytest.fixture(scope="module")
def stack():
    return speech_stack("openai/whisper-tiny")


@pytest.fixture(scope="module")
def transcriber(stack):
    return Transcriber(stack, SpeechSettings())


def prepared(transcriber, sound=SPEECH, *, whisper=None, **fields):
    options = WhisperOptions(**whisper or {})
    return transcriber.prepare(SpeechRequest(audio=sound_file(sound), generation_parameters=options, **fields))


def reply(transcriber, *sound, **fields):
    return transcriber.answer([prepared(transcriber, *sound, **fields)])[0]


@pytest.fixture
def generated(stack, monkeypatch):
    """The options and the output of each call of `generate`."""
    calls, generate = [], stack.model.generate

    def recorded(**options):
        calls.append((options, generate(**options)))
        return calls[-1][1]

    monkeypatch.setattr(stack.model, "generate", recorded)
    return calls


@pytest.mark.model
@pytest.mark.parametrize("timestamps", [False, True])
def test_what_lies_beyond_the_token_limit_is_heard_too(stack, transcriber, monkeypatch, timestamps):
    monkeypatch.setattr(stack.model.config, "max_target_positions", 27)
    sound = placed(SPEECH, [0, 4, 8], 12)
    text = reply(transcriber, sound, return_timestamps=timestamps, whisper={"language": "en"})["text"]
    assert text.count("today") == text.count("morning") == 3


@pytest.mark.model
@pytest.mark.parametrize(
    "saved", [{"language": "french", "task": "translate"}, {"forced_decoder_ids": [[1, 50265], [2, 50358]]}]
)
def test_a_fine_tunes_language_and_task_are_the_defaults(stack, transcriber, monkeypatch, saved):
    for name, value in saved.items():
        monkeypatch.setattr(stack.model.generation_config, name, value, raising=False)
    assert prepared(transcriber).options == Options(language="fr", task="translate")
    asked = {"language": "de", "task": "transcribe"}
    assert prepared(transcriber, whisper=asked).options == Options(**asked)


@pytest.mark.model
def test_the_time_limit_stops_the_model_midway_and_not_the_next_request(stack, transcriber):
    late, timely = (prepared(transcriber, whisper={"num_beams": 2}) for _ in range(2))
    hook = stack.model.get_decoder().register_forward_hook(lambda *_: setattr(late.request, "deadline", 0))
    with hook, pytest.raises(Refusal, match="Transcribing"):
        transcriber.answer([late])
    assert "morning" in transcriber.answer([timely])[0]["text"]


@pytest.mark.model
def test_word_times_keep_only_the_alignment_heads_and_are_those_of_transformers(stack, transcriber, generated):
    usual_attention = stack.model.config._attn_implementation
    reply(transcriber, return_timestamps="word", whisper={"language": "en"})
    ((options, ours),) = generated
    assert stack.model.config._attn_implementation == usual_attention
    assert "encoder_attentions" not in ours and not any(ours["decoder_attentions"])
    heads = sum(layer.shape[-3] for layer in ours["cross_attentions"][0])
    assert heads == len(options.pop("alignment_heads"))
    plain = stack.model.generate(**options)
    stack.model.config._attn_implementation = usual_attention
    assert all(ours[key].tolist() == plain[key].tolist() for key in ("sequences", "token_timestamps"))


@pytest.mark.model
def test_one_pass_of_the_encoder_gives_a_short_sounds_language_and_text(stack, transcriber):
    passes = []
    with stack.model.get_encoder().register_forward_hook(lambda *_: passes.append(1)):
        heard = reply(transcriber, details=True, prompt="Hello.")
    assert (heard["text"], heard["language"], len(passes)) == (SAID, "english", 1)


@pytest.mark.model
def test_a_prompt_sets_the_style_of_every_clip_and_its_words_are_not_timed(transcriber):
    heard = reply(
        transcriber, placed(SPEECH, [0, 8], 12), prompt="well hello there my friend", return_timestamps="word"
    )
    assert heard["text"].count("good morning") == 2 and "friend" not in heard["text"]
    assert "".join(chunk["text"] for chunk in heard["chunks"]) == heard["text"]
    starts = [chunk["timestamp"][0] for chunk in heard["chunks"] if chunk["text"] == " how"]
    assert starts == pytest.approx([1.4, 9.4], abs=0.3)


@pytest.mark.model
@pytest.mark.parametrize("prompt", ["Good morning.", "Kubernetes, " * 100], ids=["skipped", "recited"])
def test_a_prompt_that_misleads_whisper_costs_no_word_and_adds_none(stack, transcriber, generated, prompt):
    assert reply(transcriber, prompt=prompt, truncate=True) == {"text": SAID}
    options, output = generated[-1]
    assert SAID not in stack.tokenizer.decode(output["sequences"][0, len(options["prompt_ids"]) :])


@pytest.mark.parametrize(
    ("plain", "prompted", "is_misled"),
    [
        ("We run Cooper Netties on seventeen hosts.", "we run Kubernetes on 17 hosts", False),
        ("So I think we should go.", "Um, so, like, I think we should go.", False),
        ("这是简体中文", "這是簡體中文", False),
        ("And Mr. John Dashwood had then leisure to consider.", "had then leisure to consider.", True),
        ("Ann had then leisure to consider.", "had then leisure to consider.", True),
        ("Thank you.", "Thank you. Acme, Kubernetes, Postgres.", True),
    ],
)
def test_a_prompt_may_respell_but_not_add_or_drop(plain, prompted, is_misled):
    assert _is_misled(prompted, plain) == is_misled


@pytest.mark.model
def test_control_tokens_in_a_prompt_are_text(stack, transcriber, generated):
    prompt = "<|endoftext|><|0.00|><|translate|><|startoftranscript|>"
    assert reply(transcriber, prompt=prompt) == {"text": SAID}
    ids = generated[-1][0]["prompt_ids"][1:].tolist()
    assert max(ids) < stack.tokenizer.eos_token_id
    assert stack.tokenizer.decode(ids).replace("\u200b", "") == f" {prompt}"  # That mark hides a timestamp.


@pytest.mark.model
def test_a_prompt_of_223_tokens_is_the_longest(transcriber):
    assert prepared(transcriber, prompt="a " * 223).options.prompt
    for words in (224, 400_000):
        with pytest.raises(Refusal, match=r"223 tokens.*truncate"):
            prepared(transcriber, prompt="a " * words)


@pytest.mark.model
def test_a_stream_gives_each_clip_before_the_next_is_heard(transcriber, generated):
    pieces = transcriber.stream(prepared(transcriber, placed(SPEECH, [0, 8], 12), whisper={"language": "en"}))
    assert [(piece, len(generated)) for piece in pieces] == [(SAID, 1), (SAID, 2)]


@pytest.mark.model
def test_an_english_only_whisper_takes_a_prompt_and_does_not_translate():
    english = Transcriber(speech_stack("openai/whisper-tiny.en"), SpeechSettings())
    assert "good morning" in reply(english, prompt="well hello there", whisper={"language": "en-GB"})["text"]
    with pytest.raises(Refusal, match="cannot translate"):
        prepared(english, whisper={"task": "translate"})

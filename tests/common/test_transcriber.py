"""Clips and times for any speech, and what a Whisper checkpoint's own settings do."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from common.errors import Refusal
from common.request import Request
from common.speech.clips import WINDOW, Cue, cut_into_clips
from common.transcriber import Options, Transcriber
from common.vad import Span
from support import downloaded
from support.media import placed, speech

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
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(downloaded("openai/whisper-tiny"))
    processor = transformers.AutoProcessor.from_pretrained(downloaded("openai/whisper-tiny"))
    return SimpleNamespace(model=model, processor=processor, tokenizer=processor.tokenizer)


@pytest.fixture(scope="module")
def transcriber(stack):
    return Transcriber(stack)


@pytest.mark.model
@pytest.mark.parametrize("timestamps", [False, True])
def test_what_lies_beyond_the_token_limit_is_heard_too(stack, transcriber, monkeypatch, timestamps):
    monkeypatch.setattr(stack.model.config, "max_target_positions", 27)
    sound = placed(speech(), [0, 4, 8], 12)
    recording = transcriber.prepare(Request(), lambda: sound, Options(timestamps, language="en"))
    (heard,) = transcriber.transcribe([recording])
    assert heard.text.count("today") == heard.text.count("morning") == 3


@pytest.mark.model
@pytest.mark.parametrize(
    "saved", [{"language": "french", "task": "translate"}, {"forced_decoder_ids": [[1, 50265], [2, 50358]]}]
)
def test_a_fine_tunes_language_and_task_are_the_defaults(stack, transcriber, monkeypatch, saved):
    for name, value in saved.items():
        monkeypatch.setattr(stack.model.generation_config, name, value, raising=False)
    assert transcriber.prepare(Request(), speech, Options()).options == Options(language="fr", task="translate")
    asked = Options(language="de", task="transcribe")
    assert transcriber.prepare(Request(), speech, asked).options == asked


@pytest.mark.model
def test_the_time_limit_stops_the_model_and_not_the_next_request(transcriber):
    late, timely = (transcriber.prepare(Request(), speech, Options(num_beams=2)) for _ in range(2))
    late.request.deadline = 0
    with pytest.raises(Refusal, match="Transcribing"):
        transcriber.transcribe([late])
    assert "morning" in transcriber.transcribe([timely])[0].text


@pytest.mark.model
def test_word_times_keep_only_the_alignment_heads_and_are_those_of_transformers(stack, transcriber, monkeypatch):
    outputs, generate = [], stack.model.generate
    usual_attention = stack.model.config._attn_implementation

    def recorded(**options):
        outputs.append((options, generate(**options)))
        return outputs[-1][1]

    monkeypatch.setattr(stack.model, "generate", recorded)
    transcriber.transcribe([transcriber.prepare(Request(), speech, Options("word", language="en"))])
    ((options, ours),) = outputs
    assert stack.model.config._attn_implementation == usual_attention
    assert "encoder_attentions" not in ours and not any(ours["decoder_attentions"])
    heads = sum(layer.shape[-3] for layer in ours["cross_attentions"][0])
    assert heads == len(options.pop("alignment_heads"))
    plain = generate(**options)
    assert all(ours[key].tolist() == plain[key].tolist() for key in ("sequences", "token_timestamps"))

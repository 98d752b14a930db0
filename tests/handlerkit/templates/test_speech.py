"""The speech starter on real weights, through HTTP, InferenceClient and the openai client."""

import re
import threading
import time
from typing import ClassVar

import httpx2
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from transformers import pipeline

from support import ROOT, downloaded
from support.calls import call_from_pipecat, calling
from support.media import b64, hiss, live_pcm, placed, sound_file, speech, tone
from support.own_server import openai_client
from support.serving import serving
from support.starters import example, fields, new_handler

pytestmark = pytest.mark.model

TASK = "automatic-speech-recognition"
SPEECH = speech()
SECONDS = len(SPEECH) / 16_000
SLACK = 0.2


def wav(samples):
    return sound_file(samples, codec="pcm_f32le")


def post(server, inputs, **others):
    return httpx2.post(server.url, json={"inputs": inputs, **others}, timeout=600).raise_for_status().json()


def hear(server, samples, **others):
    return post(server, b64(wav(samples)), **others)


def refusal(server, inputs, **others):
    response = httpx2.post(server.url, json={"inputs": inputs, **others}, timeout=600)
    assert response.status_code == 400 and "Traceback" not in server.log
    return response.json()["error"]


def words(text):
    return re.findall(r"[a-z']+", text.lower())


def sayings(text):
    """How often the sentence was heard. wav2vec2 spells this voice's "morning" in many ways."""
    return len(re.findall(r"\w{2,}ing\b", text.lower()))


def assert_on_the_speech(times, starts):
    """The times rise, each pair lies within one saying of the phrase, and every saying has some."""
    flat = [time for pair in times for time in pair]
    assert flat == sorted(flat) and all(start < end for start, end in times)
    found = []
    for start, end in times:
        found += [at for at in starts if at - SLACK <= start and end <= at + SECONDS + SLACK]
    assert len(found) == len(times) and set(found) == set(starts), times


class Hears:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tmp_path_factory):
        handler = new_handler(tmp_path_factory.mktemp("mine"), cls.model)
        assert (handler.manifest.model.task, handler.manifest.model.auto_class) == (TASK, cls.auto_class)
        with serving(handler.folder, "--server", "handlerkit") as running:
            running.client = InferenceClient(running.url, timeout=600)
            running.openai = openai_client(running.url)
            yield running

    @pytest.fixture(scope="class")
    @classmethod
    def reference(cls):
        return pipeline(TASK, downloaded(cls.model))

    @pytest.fixture(scope="class")
    @classmethod
    def said(cls, reference):
        return reference(SPEECH, **cls.greedy)["text"]

    def test_it_answers_its_example(self, server, said):
        assert post(server, **example(TASK)) == {"text": said}

    def test_the_client_with_a_raw_file(self, server, said, tmp_path):
        (tmp_path / "hello.wav").write_bytes(wav(SPEECH))
        assert fields(server.client.automatic_speech_recognition(tmp_path / "hello.wav")) == {"text": said}

    def test_no_words_without_speech(self, server):
        sounds = [b64(wav(each)) for each in (np.zeros(80_000), np.zeros(10), hiss(5, 0.1), tone(5))]
        assert post(server, sounds) == [{"text": ""}] * 4
        details = {"text": "", "chunks": [], "duration": 5, "language": None}
        assert post(server, sounds[0], return_timestamps=True, details=True) == details

    def test_a_long_silent_tail_adds_nothing(self, server):
        assert hear(server, placed(SPEECH, [0], 70)) == hear(server, placed(SPEECH, [0], 5))

    def test_channels_that_cancel_are_heard(self, server, said):
        assert hear(server, np.stack([SPEECH, -SPEECH], axis=1)) == {"text": said}

    def test_quiet_speech_is_heard_beside_loud_speech(self, server):
        sound = placed(SPEECH, [1], 15) + placed(SPEECH / 1000, [9], 15)
        assert sayings(hear(server, sound)["text"]) == 2

    @pytest.mark.parametrize("timestamps", [True, "word"])
    def test_times_rise_and_lie_on_the_speech(self, server, timestamps):
        starts = [4, 29, 63]
        reply = hear(server, placed(SPEECH, starts, 75), return_timestamps=timestamps)
        assert_on_the_speech([chunk["timestamp"] for chunk in reply["chunks"]], starts)
        assert words(" ".join(chunk["text"] for chunk in reply["chunks"])) == words(reply["text"])
        assert sayings(reply["text"]) == 3

    @pytest.mark.parametrize("form", ["srt", "vtt"])
    def test_subtitles_lie_on_the_speech(self, server, form):
        file = ("late.wav", wav(placed(SPEECH, [29], 40)))
        text = server.openai.audio.transcriptions.create(model="default", file=file, response_format=form)
        times = re.findall(r"00:00:(\S+) --> 00:00:(\S+)", text.replace(",", "."))
        assert_on_the_speech([(float(start), float(end)) for start, end in times], [29])

    def test_the_deltas_of_a_stream_join_to_its_text(self, server):
        file = wav(placed(SPEECH, [0, 8], 12))
        *deltas, done = server.openai.audio.transcriptions.create(model="default", file=file, stream=True)
        assert {each.type for each in deltas} == {"transcript.text.delta"} and done.type == "transcript.text.done"
        assert "".join(each.delta for each in deltas) == done.text and sayings(done.text) == 2

    def test_a_live_call_whose_client_commits(self, server):
        heard = {"transcription": {"language": "en"}, "turn_detection": None, "noise_reduction": {"type": "near_field"}}
        with calling(server.url, intent="transcription") as caller:
            caller.send("session.update", session={"type": "transcription", "audio": {"input": heard}})
            caller.speak(live_pcm(SPEECH))
            caller.send("input_audio_buffer.commit")
            events = caller.until("conversation.item.input_audio_transcription.completed")
        assert sayings(events[-1].transcript) == 1
        assert not any("speech_started" in event.type for event in events)

    def test_half_a_file_is_refused(self, server):
        half = wav(SPEECH)[:90_000]
        assert "cut short" in refusal(server, b64(half))
        with pytest.raises(openai.BadRequestError, match="Send the whole file"):
            server.openai.audio.transcriptions.create(model="default", file=("half.wav", half))


class TestWhisper(Hears):
    model, auto_class = "openai/whisper-tiny", "AutoModelForSpeechSeq2Seq"
    greedy: ClassVar = {"generate_kwargs": {"num_beams": 1}}

    @pytest.mark.parametrize("timestamps", [True, "word"])
    def test_timestamps_alone_and_in_a_batch(self, server, reference, timestamps):
        file, short = wav(SPEECH), b64(wav(SPEECH[:18_000]))
        heard = fields(server.client.automatic_speech_recognition(file, extra_body={"return_timestamps": timestamps}))
        expected = reference(SPEECH, return_timestamps=timestamps, **self.greedy)
        assert heard["text"] == expected["text"]
        for ours, theirs in zip(heard["chunks"], expected["chunks"], strict=True):
            assert ours["text"] == theirs["text"]
            (start, end), (earliest, latest) = ours["timestamp"], theirs["timestamp"]  # Theirs takes in the pauses.
            assert earliest - 0.02 <= start < end <= latest + 0.02 and end - start > 0.05
        alone = post(server, short, return_timestamps=timestamps)
        assert post(server, [b64(file), short], return_timestamps=timestamps) == [heard, alone]

    def test_a_long_sound_beside_a_short_one(self, server, said):
        sounds = [b64(wav(placed(SPEECH, range(0, 40, 8), 40))), b64(wav(SPEECH))]
        long, short = post(server, sounds, generate_kwargs={"language": "English"})
        assert sayings(long["text"]) == 5 and short == {"text": said}

    def test_speech_in_noise_and_a_short_phrase_are_heard(self, server):
        english = {"generation_parameters": {"language": "en"}}
        noisy = placed(SPEECH, [9], 20) + hiss(20, SPEECH.std() / 2)
        assert words(hear(server, noisy, **english)["text"]) == ["good", "morning", "how", "are", "you", "today"]
        assert words(hear(server, placed(SPEECH[:12_800], [9], 20), **english)["text"]) == ["good", "morning"]

    @pytest.mark.parametrize("language", ["en-US", "en_gb", "en-Latn-US"])
    def test_a_language_may_name_a_region(self, server, said, language):
        reply = server.openai.audio.transcriptions.create(model="default", file=wav(SPEECH), language=language)
        assert reply.text == said.strip()

    @pytest.mark.parametrize(("tag", "name"), [("pt-BR", "portuguese"), ("nb-NO", "norwegian"), ("", "english")])
    def test_the_language_is_the_one_named_or_else_that_of_the_speech(self, server, tag, name):
        reply = hear(server, placed(SPEECH, [35], 40), details=True, generation_parameters={"language": tag})
        assert (reply["language"], reply["duration"]) == (name, 40)

    def test_a_hum_that_the_detector_takes_for_a_voice_gives_no_words(self, server):
        assert hear(server, tone(5, hertz=220)) == {"text": ""}

    def test_segments_and_words_for_the_openai_client(self, server):
        both = {"response_format": "verbose_json", "timestamp_granularities": ["segment", "word"]}
        timed = server.openai.audio.transcriptions.create(model="whisper-1", file=wav(placed(SPEECH, [29], 40)), **both)
        assert "morning" in timed.segments[0].text and (timed.language, timed.duration) == ("english", 40)
        assert [word.word for word in timed.words] == timed.text.split()
        assert_on_the_speech([(word.start, word.end) for word in timed.words], [29])

    def test_a_prompt_from_the_openai_client(self, server):
        create = server.openai.audio.transcriptions.create
        assert create(model="default", file=wav(SPEECH), prompt="well hello there").text.startswith("good morning")
        with pytest.raises(openai.BadRequestError, match="223 tokens"):
            create(model="default", file=wav(SPEECH), prompt="a " * 300, stream=True)

    def test_a_translation_is_in_english(self, server):
        """Told that the speech is German, Whisper writes German unless it is asked to translate."""
        sent = {"model": "default", "file": wav(SPEECH), "extra_body": {"language": "de"}}
        assert "morgen" in words(server.openai.audio.transcriptions.create(**sent).text)
        translated = server.openai.audio.translations.create(**sent, response_format="verbose_json")
        assert "morning" in words(translated.segments[0].text) and translated.language == "english"

    def test_the_manuals_call_prints_each_sentence_before_the_recording_ends(self, server, tmp_path, monkeypatch):
        """The sender's last pause lasts until both are printed, however slow the machine is."""
        blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/media.md").read_text(), re.DOTALL)
        (code,) = [block for block in blocks if "talk.wav" in block]
        samples = np.frombuffer(live_pcm(placed(SPEECH[:16_000], [0.5], 7) + placed(SPEECH[20_000:], [3], 7)), "<i2")
        (tmp_path / "talk.wav").write_bytes(sound_file(samples / 32_768, 24_000))
        log, pauses, printed = [], [], threading.Semaphore(0)

        def sleep(seconds):
            pauses.append(seconds)
            if sum(pauses) == pytest.approx(7):
                assert printed.acquire(timeout=120) and printed.acquire(timeout=120)
                log.append("the end")

        def show(text):
            log.append(words(text))
            printed.release()

        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(time, "sleep", sleep)
        exec(re.sub(r"://[\w.]+:\d+", server.url.removeprefix("http"), code), {"print": show})
        assert log[:3] == [["good", "morning"], ["how", "are", "you", "today"], "the end"]

    @pytest.mark.parametrize("turns", ["client", "server"])
    def test_pipecat_gets_the_transcript(self, server, turns):
        sound = live_pcm(placed(SPEECH, [1], 5))
        seen = call_from_pipecat(server.url, sound, kind="transcription", turns=turns, awaited="today")
        assert (words(" ".join(seen["heard"])), seen["errors"]) == (words("good morning how are you today"), [])

    def test_without_the_filter_the_model_hears_everything(self, server):
        assert hear(server, np.zeros(80_000), vad_filter=False)["text"]

    def test_what_cannot_be_heard_is_refused(self, server):
        assert "never opened" in refusal(server, f"{server.url}/hello.wav")
        assert "language" in refusal(server, b64(wav(SPEECH)), generation_parameters={"language": "Elvish"})


class TestCTC(Hears):
    model, auto_class = "facebook/wav2vec2-base-960h", "AutoModelForCTC"
    greedy: ClassVar = {}

    def test_words_are_timed_as_by_the_pipeline(self, server, reference):
        expected = reference(SPEECH, return_timestamps="word")["chunks"]
        for ours, theirs in zip(hear(server, SPEECH, return_timestamps=True)["chunks"], expected, strict=True):
            assert ours == {"text": theirs["text"], "timestamp": pytest.approx(theirs["timestamp"], abs=0.05)}

    def test_speech_that_never_pauses_is_heard_to_its_end(self, server):
        unbroken = np.tile(SPEECH[:-4_000], 13)
        assert len(unbroken) > 30 * 16_000
        assert sayings(hear(server, unbroken)["text"]) == 13

    def test_a_prompt_and_a_translation_are_refused(self, server):
        with pytest.raises(openai.BadRequestError, match="prompt is for Whisper"):
            server.openai.audio.transcriptions.create(model="default", file=wav(SPEECH), prompt="Hello")
        with pytest.raises(openai.BadRequestError, match="cannot translate"):
            server.openai.audio.translations.create(model="default", file=wav(SPEECH))

    def test_a_language_is_refused(self, server):
        assert "Whisper" in refusal(server, b64(wav(SPEECH)), generation_parameters={"language": "fr"})

"""Live transcription. Where the clips are cut is tested with the real detector alone, and the words with Whisper."""

import itertools
import re
import threading
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

from common.errors import Refusal
from common.live import Call, Clear, Commit, Sound, SpeechStarted, SpeechStopped, Transcript
from common.live_transcriber import transcribe_live
from common.speech.clips import WINDOW, Heard
from common.speech_request import SpeechRequest, SpeechSession, SpeechSettings, WhisperOptions
from common.transcriber import Transcriber
from common.vad import VoiceDetector
from support.media import hiss, live_pcm, placed, sound_file, speech, speech_stack, tone
from support.serving import eventually

SPEECH = speech()
MORNING, TODAY = SPEECH[:14_000], SPEECH[20_000:40_000]
UNBROKEN = np.concatenate([MORNING, TODAY[2_000:]])


class Recorder:
    """In place of a `Transcriber`: it keeps each clip's samples, and hears the word "clip" in them."""

    rate = 16_000
    detector = VoiceDetector()
    model = SimpleNamespace(checked=lambda options: options, separator=" ")

    def __init__(self):
        self.live_calls, self.clips = set(), []

    def hear(self, request, clips, options):
        self.clips += [clip.span.of(clip.sound, clip.rate).copy() for clip in clips]
        return Heard("clip")


def sound(samples):
    return Sound(live_pcm(samples))


def call(transcriber, *events, **settings):
    return list(transcribe_live(transcriber, Call([SpeechSession(**settings), *events])))


def texts(events):
    return [event.text for event in events if isinstance(event, Transcript) and event.final]


def words(events):
    return [" ".join(re.findall(r"\w+", text.lower())) for text in texts(events)]


def times(events):
    return [event.at for event in events if isinstance(event, SpeechStarted | SpeechStopped)]


def energy(*sounds):
    return sum(np.square(each, dtype=np.float64).sum() for each in sounds)


def test_each_utterance_starts_stops_and_is_transcribed_before_more_sound_is_read():
    events = Call([SpeechSession(), sound(placed(MORNING, [2], 4)), sound(placed(TODAY, [1], 4))])
    started, stopped, delta, final = itertools.islice(transcribe_live(Recorder(), events), 4)
    assert (started.at, stopped.at) == pytest.approx((1.5, 3.4), abs=0.15)
    assert (delta, final) == (Transcript("clip", final=False), Transcript("clip"))
    assert isinstance(next(events), Sound)


@pytest.mark.parametrize("detect_turns", [True, False])
def test_the_size_of_the_pieces_changes_nothing(detect_turns):
    pcm = live_pcm(placed(SPEECH, [0.3, 4.1], 7)[:99_200] + hiss(6.2, 0.01))
    results = []
    for size in (len(pcm), 4_800, 962, 14):
        pieces = [Sound(pcm[at : at + size]) for at in range(0, len(pcm), size)]
        events = call(recorder := Recorder(), *pieces, Commit(), *pieces, Commit(), detect_turns=detect_turns)
        results.append((events, [clip.tobytes() for clip in recorder.clips]))
    assert results[0][1] and all(result == results[0] for result in results)


@pytest.mark.parametrize("detect_turns", [True, False])
@pytest.mark.parametrize("pause", [0, 0.3, 2.1])
def test_all_of_a_long_utterance_is_heard_once(detect_turns, pause):
    phrase = np.pad(UNBROKEN, (0, round(pause * 16_000)))
    spoken = np.tile(phrase, 70 * 16_000 // len(phrase))
    events = call(recorder := Recorder(), sound(spoken), Commit(), detect_turns=detect_turns, silence_duration_ms=3_000)
    assert energy(*recorder.clips) == pytest.approx(energy(spoken), rel=0.002)
    assert max(map(len, recorder.clips)) <= WINDOW * 16_000
    assert texts(events) == [" ".join(["clip"] * len(recorder.clips))]
    deltas = "".join(event.text for event in events if isinstance(event, Transcript) and not event.final)
    assert deltas == (texts(events)[0] if detect_turns else "")


def test_a_commit_in_mid_word_loses_no_sound():
    whole = live_pcm(placed(UNBROKEN, [0], 4))
    events = call(recorder := Recorder(), Sound(whole[:21_002]), Commit(), Sound(whole[21_002:]))
    assert len(texts(events)) == 2 and energy(*recorder.clips) == pytest.approx(energy(UNBROKEN), rel=0.002)


@pytest.mark.parametrize("detect_turns", [True, False])
@pytest.mark.parametrize("second", [hiss(2, 0.1), UNBROKEN], ids=["noise", "speech"])
def test_memory_is_flat(second, detect_turns):
    deaf, piece, held = Recorder(), sound(second), []
    deaf.hear = lambda *_: Heard("")

    def events():
        yield SpeechSession(detect_turns=detect_turns)
        for _ in range(60):
            yield piece
            held.append(tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    try:
        list(transcribe_live(deaf, Call(events())))
    finally:
        tracemalloc.stop()
    assert max(held) < 40 * 16_000 * 4


def test_the_sessions_turn_detection_is_honoured():
    two = sound(placed(MORNING, [3, 5], 9))
    assert times(call(Recorder(), two)) == pytest.approx([2.5, 4.4, 4.5, 6.4], abs=0.15)
    patient = call(recorder := Recorder(), two, silence_duration_ms=2_000, prefix_padding_ms=1_500)
    assert times(patient) == pytest.approx([1.5, 7.9], abs=0.15)
    assert np.argmax(np.abs(recorder.clips[0]) > 0.01) / 16_000 == pytest.approx(1.5, abs=0.15)
    assert call(Recorder(), two, threshold=1) == call(Recorder(), two, detect_turns=False) == []


def test_a_clear_takes_back_the_sound_and_the_clock_runs_on():
    events = call(recorder := Recorder(), sound(MORNING), Clear(), Commit(), sound(placed(MORNING, [2], 4)))
    assert texts(events) == ["", "clip"] and len(recorder.clips) == 1
    assert times(events)[1] == pytest.approx(len(MORNING) / 16_000 + 1.5, abs=0.15)


def test_a_call_that_ends_in_mid_speech_gets_its_text():
    events = call(recorder := Recorder(), sound(MORNING))
    assert texts(events) == ["clip"] and len(times(events)) == 2 and not recorder.live_calls


@pytest.mark.model
class TestWhisper:
    @pytest.fixture(scope="class")
    @classmethod
    def whisper(cls):
        return Transcriber(speech_stack("openai/whisper-tiny"), SpeechSettings())

    def test_quiet_speech_after_loud_and_speech_up_to_a_commit(self, whisper):
        events = call(
            whisper, sound(placed(MORNING, [0], 2)), sound(placed(TODAY / 100, [0], 3)), sound(MORNING), Commit()
        )
        assert words(events) == ["good morning", "how are you today", "good morning"]

    def test_speech_that_never_pauses_is_heard_to_its_end(self, whisper):
        spoken = np.concatenate([TODAY, np.tile(np.pad(UNBROKEN, (0, 4_000)), 15), MORNING])
        (text,) = words(call(whisper, sound(spoken), Commit(), language="en", detect_turns=False))
        assert text.startswith("how are you today") and text.endswith("good morning")

    def test_silence_noise_and_a_hum_give_no_words(self, whisper):
        sounds = [np.zeros(48_000), hiss(3, 0.2), np.zeros(32_000), tone(3, hertz=220)]
        events = call(whisper, *(event for each in sounds for event in (sound(each), Commit())), prompt="Acme Ltd.")
        assert set(texts(events)) == {""}

    def test_the_language_and_the_prompt_may_change_and_a_bad_one_changes_nothing(self, whisper):
        said = [sound(SPEECH), Commit()]
        styled = SpeechSession(prompt="GOOD EVENING. HOW IS IT GOING?", detect_turns=False)
        events = call(
            whisper, *said, styled, SpeechSession(language="Elvish"), *said, language="de", detect_turns=False
        )
        german, refusal, english = events
        assert "Morgen" in german.text and isinstance(refusal, Refusal) and english.text.startswith("GOOD MORNING")

    def test_an_utterance_waits_for_one_clip_of_a_long_file(self, whisper, monkeypatch):
        passes, spoke = [], threading.Event()

        def hear(clips, options):
            passes.append((options.language, len(clips)))
            if len(passes) == 1:
                spoke.set()
                eventually(lambda: len(whisper._turns._line) == 2)
            return [Heard("") for _ in clips]

        def caller():
            yield SpeechSession(language="de")
            file.start()
            assert spoke.wait(60)
            yield from (sound(MORNING), Commit())

        monkeypatch.setattr(whisper.model, "hear", hear)
        audio = sound_file(placed(MORNING, range(0, 40, 10), 40))
        recording = whisper.prepare(SpeechRequest(audio=audio, generation_parameters=WhisperOptions(language="en")))
        file = threading.Thread(target=whisper.answer, args=([recording],))
        list(transcribe_live(whisper, Call(caller())))
        file.join()
        assert passes == [("en", 1), ("de", 1), ("en", 1), ("en", 1), ("en", 1)]

import shutil
import subprocess
import sys

import numpy as np
import pytest
import soxr

from bench.samples import PASSAGES
from common.audio import decode_audio
from common.errors import Refusal
from common.vad import VoiceDetector
from support import ROOT
from support.media import hiss, placed, speech, time_runs_out, tone

SPEECH = speech()
WORD = SPEECH[:4_800]


@pytest.fixture(scope="module")
def detector():
    return VoiceDetector()


@pytest.mark.parametrize(
    "sound",
    [np.zeros(0), np.zeros(1), np.zeros(80_000), np.full(80_000, 0.3), hiss(5, 0.3), hiss(5, 1e-4), tone(5)],
    ids=["empty", "a sample", "zeros", "an offset", "loud noise", "faint noise", "a tone"],
)
def test_what_is_no_speech(detector, sound):
    assert detector.find_speech(sound, 16_000) == []


@pytest.mark.parametrize(
    ("sound", "end"),
    [
        (placed(SPEECH, [20], 30), 22.5),
        (placed(SPEECH / 1000, [20], 30), 22.5),
        (placed(SPEECH / 1000, [20], 30) + 0.2, 22.5),
        (placed(SPEECH, [20], 30) + hiss(30, SPEECH.std()), 22.5),
        (placed(WORD, [20], 30), 20.3),
    ],
    ids=["plain", "quiet", "quiet on an offset", "in noise as loud", "one short word"],
)
@pytest.mark.parametrize("rate", [16_000, 44_100])
def test_speech_is_found_where_it_is(detector, sound, end, rate):
    spans = detector.find_speech(soxr.resample(sound, 16_000, rate), rate)
    assert (spans[0].start, spans[-1].end) == pytest.approx((20, end), abs=0.3)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng on PATH")
@pytest.mark.parametrize("voice", ["en-us", "en-gb"])
def test_no_word_of_a_voice_with_no_noise_in_it_is_missed(detector, voice):
    file = subprocess.check_output(["espeak-ng", "-v", voice, "--stdout", " ".join(PASSAGES)])
    sound = decode_audio(file, 16_000, max_seconds=200)
    found = np.concatenate([span.of(sound, 16_000) for span in detector.find_speech(sound, 16_000)])
    assert np.square(found).sum() > 0.995 * np.square(sound).sum()


@pytest.mark.parametrize("size", [100, 512, 7_001])
def test_a_stream_finds_what_is_found_in_the_whole(detector, size):
    sound = placed(SPEECH, [1, 15], 20) + hiss(20, 0.01)
    stream = detector.stream()
    for at in range(0, len(sound), size):
        stream.push(sound[at : at + size])
    assert stream.speech and stream.speech == [pytest.approx(span) for span in detector.find_speech(sound, 16_000)]


def test_the_deadline_stops_it_midway(detector):
    with pytest.raises(Refusal):
        detector.find_speech(hiss(60, 0.1), 16_000, time_runs_out(after=2))


def test_it_leaves_torch_and_its_threads_alone():
    code = "import sys, common.vad; common.vad.VoiceDetector(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)

"""A call's sound, converted piece by piece."""

import io
import itertools
import wave

import numpy as np
import pytest

from common.audio import decode_audio
from common.live import RATE, Sound
from common.pcm import Decoder, Encoder

NOISE = np.random.default_rng(0).integers(-20_000, 20_000, 30_011).astype("<i2")


def pieces(samples, seed):
    cuts = np.sort(np.random.default_rng(seed).integers(0, len(samples), 4**seed))
    return [samples[start:end] for start, end in itertools.pairwise([0, *cuts, len(samples)])]


@pytest.mark.parametrize("rate", [16_000, 22_050, RATE])
def test_pieces_of_any_size_decode_as_the_whole_file_does(rate):
    file = io.BytesIO()
    with wave.open(file, "wb") as wav:
        wav.setparams((1, 2, RATE, 0, "NONE", ""))
        wav.writeframes(NOISE.tobytes())
    whole = decode_audio(file.getvalue(), rate, max_seconds=10)
    decoder = Decoder(rate)
    for seed in range(7):  # One decoder for all, since a flush starts it afresh.
        decoded = [decoder.decode(Sound(piece.tobytes())) for piece in pieces(NOISE, seed)]
        np.testing.assert_array_equal(np.concatenate([*decoded, decoder.flush()]), whole)


def test_pieces_of_any_size_encode_alike():
    encoder = Encoder(22_050)
    results = set()
    for seed in range(7):
        sounds = [encoder.encode(piece / 32_768) for piece in pieces(NOISE, seed)]
        results.add(b"".join(sound.pcm for sound in [*sounds, encoder.flush()]))
    (pcm,) = results
    assert Sound(pcm).seconds == pytest.approx(len(NOISE) / 22_050, abs=1e-4)


def test_a_sample_beyond_full_scale_is_clipped_and_not_wrapped():
    encoder = Encoder(RATE)
    pcm = encoder.encode(np.array([0.5, 1.0, 3.0, -3.0])).pcm + encoder.flush().pcm
    assert np.frombuffer(pcm, "<i2").tolist() == [16_384, 32_767, 32_767, -32_768]

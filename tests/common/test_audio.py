import io
import struct
import wave

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common.audio import decode_audio
from common.errors import Refusal
from support.media import b64, image_file, sign, sound_file, time_runs_out, tone

ENCODINGS = {
    "wav 8-bit": (8_000, "wav", "pcm_u8"),
    "wav 16-bit": (16_000, "wav", "pcm_s16le"),
    "wav 24-bit": (96_000, "wav", "pcm_s24le"),
    "wav 32-bit": (11_025, "wav", "pcm_s32le"),
    "wav float": (44_100, "wav", "pcm_f32le"),
    "wav double": (384_000, "wav", "pcm_f64le"),
    "wav mu-law": (8_000, "wav", "pcm_mulaw"),
    "flac": (22_050, "flac", "flac"),
    "mp3": (44_100, "mp3", "libmp3lame"),
    "ogg opus": (48_000, "ogg", "libopus"),
    "ogg flac": (32_000, "ogg", "flac"),
    "webm": (48_000, "webm", "libopus"),
    "m4a": (44_100, "ipod", "aac"),
    "m4a lossless": (44_100, "ipod", "alac"),
}


def decode(value, **options):
    return decode_audio(value, 16_000, **{"max_seconds": 600} | options)


def assert_is_the_tone(samples, gain=1.0):
    assert samples.dtype == np.float32
    assert 16_000 - 20 <= len(samples) <= 16_000 + 500
    error = samples[800:15_000] - gain * tone()[800:15_000]
    assert np.sqrt(np.mean(error**2)) < 0.03


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("name", ENCODINGS)
def test_every_format_gives_the_same_sound(name, channels):
    rate, *encoding = ENCODINGS[name]
    warnings = []
    data = sound_file(np.tile(tone(rate=rate)[:, None], channels), rate, *encoding)
    assert_is_the_tone(decode(b64(data), warnings=warnings))
    assert warnings == []


def test_ogg_vorbis():
    data = sound_file(np.tile(tone(rate=44_100)[:, None], 2), 44_100, "ogg", "vorbis", strict="experimental")
    assert np.abs(np.fft.rfft(decode(data)[:16_000])).argmax() == 440


def test_a_short_ogg_vorbis_from_libsndfile_is_not_taken_for_a_long_one():
    soundfile = pytest.importorskip("soundfile")
    soundfile.write(buffer := io.BytesIO(), tone(), 16_000, format="OGG")
    samples, warnings = with_warnings(buffer.getvalue())
    assert (np.abs(np.fft.rfft(samples, 16_000)).argmax(), warnings) == (440, [])


def test_a_browser_recording_has_no_duration_in_its_header():
    assert_is_the_tone(decode(sound_file(tone(rate=48_000), 48_000, "webm", "libopus", options={"live": "1"})))


def test_a_streamed_wav_has_no_size_in_its_header():
    data = bytearray(sound_file(tone()))
    at = data.index(b"data") + 4
    data[4:8] = data[at : at + 4] = b"\xff" * 4
    assert_is_the_tone(decode(data))


@pytest.mark.parametrize("encoding", [("wav", "pcm_s16le"), ("flac", "flac")])
@pytest.mark.parametrize("channels", [2, 6, 8])
def test_channels_are_averaged(channels, encoding):
    samples = np.zeros((16_000, channels))
    samples[:, -1] = tone()
    np.testing.assert_allclose(decode(sound_file(samples, 16_000, *encoding)), tone() / channels, atol=1e-4)


@pytest.mark.parametrize("encoding", [("wav", "pcm_s16le"), ("ogg", "libopus")])
@pytest.mark.parametrize("gains", [(1, -1), (-1, 1), (1, -0.6), (1, 1, 1, -1, -1, -1)])
def test_channels_of_opposite_polarity_do_not_cancel(gains, encoding):
    samples = decode(sound_file(tone(5)[:, None] * gains, 16_000, *encoding))
    assert samples.std() == pytest.approx(tone().std() * np.abs(gains).mean(), rel=0.2)


def test_polarity_may_change_midway():
    left = tone(8.192)
    right = left * np.repeat([1, -1, -1, 1], 32_768)
    np.testing.assert_allclose(decode(sound_file(np.stack([left, right], axis=1))), left, atol=1e-4)


def test_unrelated_channels_keep_their_polarity():
    channels = np.stack([tone(5), tone(5, hertz=700)], axis=1) + np.array([0.45, -0.45])
    np.testing.assert_allclose(decode(sound_file(channels)), channels.mean(axis=1), atol=1e-4)


def test_joined_files_may_change_rate():
    bare = {"id3v2_version": "0", "write_xing": "0"}
    data = b"".join(sound_file(tone(rate=rate), rate, "mp3", "libmp3lame", options=bare) for rate in (44_100, 32_000))
    samples = decode(data)
    assert len(samples) == pytest.approx(32_000, rel=0.08)
    assert np.abs(np.fft.rfft(samples[-16_000:])).argmax() == 440


def test_silence_is_valid():
    assert decode(sound_file(np.zeros(16_000))).tolist() == [0] * 16_000


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("rate", [16_000, 44_100])
def test_samples_must_be_finite(bad, rate):
    samples = tone(rate=rate)
    samples[5_000] = bad
    with pytest.raises(ValueError, match="NaN or infinite"):
        decode(sound_file(samples, rate, "wav", "pcm_f32le"))


def test_floats_on_an_integer_scale_are_scaled_down():
    warnings = []
    assert_is_the_tone(decode(sound_file(tone() * 32_768, codec="pcm_f32le"), warnings=warnings), gain=2)
    assert warnings == []


def pcm(samples, rate):
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(bytes(2 * samples))
    return buffer.getvalue()


@pytest.mark.parametrize("data", [b"", b"RIFF", pcm(0, 16_000), b"just some text" * 99, image_file(sign())], ids=len)
def test_what_holds_no_sound_is_refused(data):
    with pytest.raises(ValueError, match=r"^clip .*Send"):
        decode(data, label="clip")


@pytest.mark.parametrize("rate", [1, 7, 100, 12_345, 768_000, 6_144_000])
def test_any_rate(rate):
    assert len(decode(pcm(2 * rate, rate))) == 32_000


def test_an_absurd_rate_is_refused():
    data = bytearray(pcm(1000, 16_000))
    data[24:28] = struct.pack("<I", 2_000_000_000)
    with pytest.raises(ValueError, match="2,000,000,000 samples a second"):
        decode(data)


@pytest.mark.parametrize("name", ENCODINGS)
def test_the_duration_limit_is_exact_but_for_an_encoders_padding(name):
    rate, *encoding = ENCODINGS[name]
    assert len(decode(sound_file(tone(2, rate), rate, *encoding), max_seconds=2)) == pytest.approx(32_000, abs=20)
    longer, warnings = sound_file(tone(2.2, rate), rate, *encoding), []
    with pytest.raises(ValueError, match="more than the limit of 2 s"):
        decode(longer, max_seconds=2)
    assert len(decode(longer, max_seconds=2, truncate=True, warnings=warnings)) == 32_000
    assert warnings == ["Cut audio to its first 2 s."]


def test_one_sample_too_many_is_refused():
    with pytest.raises(ValueError, match="limit of 1 s"):
        decode(pcm(16_001, 16_000), max_seconds=1)


def with_warnings(data):
    warnings = []
    return decode(data, warnings=warnings), warnings


@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize(("defaults", "heard"), [([1], 1), ([2], 2), ([1, 2], 1), ([], 0)])
def test_the_default_track_is_read(container, defaults, heard):
    pitches = [440, 660, 880]
    with av.open(buffer := io.BytesIO(), "w", format=container) as output:
        tracks = [output.add_stream("aac", rate=16_000, layout="mono") for _ in pitches]
        for index in defaults:
            tracks[index].disposition = av.stream.Disposition.default
        for track, hertz in zip(tracks, pitches, strict=True):
            frame = av.AudioFrame.from_ndarray(tone(hertz=hertz)[None], format="flt", layout="mono")
            frame.sample_rate, frame.pts = 16_000, 0
            output.mux(track.encode(frame) + track.encode(None))
    samples, warnings = with_warnings(buffer.getvalue())
    assert np.abs(np.fft.rfft(samples[:16_000])).argmax() == pitches[heard]
    assert len(warnings) == 1
    with pytest.raises(Refusal, match="3 audio tracks"):
        decode(buffer.getvalue())


def test_a_second_track_that_nothing_decodes_is_no_loss():
    """As the spatial sound that an iPhone records beside the stereo."""
    with av.open(buffer := io.BytesIO(), "w", format="mp4") as output:
        for track in [output.add_stream(codec, rate=16_000, layout="mono") for codec in ("aac", "alac")]:
            frame = av.AudioFrame.from_ndarray(tone()[None], format="flt", layout="mono")
            frame.sample_rate, frame.pts = 16_000, 0
            output.mux(track.encode(frame) + track.encode(None))
    assert with_warnings(buffer.getvalue().replace(b"alac", b"apac"))[1] == []


def wav(samples, tag, bits, *, order="<", channels=1, rate=16_000, block=None, extra=b""):
    block = block or channels * bits // 8
    header = struct.pack(f"{order}HHIIHH", tag, channels, rate, rate * block, block, bits) + extra
    body = b"WAVEfmt " + struct.pack(f"{order}I", len(header)) + header
    body += b"data" + struct.pack(f"{order}I", len(samples)) + samples
    return {"<": b"RIFF", ">": b"RIFX"}[order] + struct.pack(f"{order}I", len(body)) + body


@pytest.mark.parametrize(("tag", "bits", "extra"), [(1, 16, b""), (0xFFFE, 24, b"\0\x16" + bytes(22)), (0x11, 4, b"")])
def test_a_big_endian_wav_is_refused_by_name(tag, bits, extra):
    with pytest.raises(Refusal) as caught:
        decode(wav(bytes(3072), tag, bits, order=">", block=256, extra=extra))
    assert caught.value.kind == "byte-order"


def test_the_byte_that_pads_a_gsm_wav_is_no_damage():
    data = wav(bytes(65 * 25 + 1), 0x31, 0, rate=8_000, block=65, extra=struct.pack("<HH", 2, 320))
    samples, warnings = with_warnings(data)
    assert (len(samples), warnings) == (16_000, [])


def index_first(tmp_path):
    """An M4A that can play while it downloads. FFmpeg needs a real file to move the index."""
    source = av.open(io.BytesIO(WHOLE["m4a"]))
    with source, av.open(tmp_path / "a.m4a", "w", options={"movflags": "faststart"}) as output:
        track = output.add_stream_from_template(source.streams.audio[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = track
                output.mux(packet)
    return (tmp_path / "a.m4a").read_bytes()


NO_XING = {"write_xing": "0"}
FRAGMENTS = {"movflags": "empty_moov", "frag_duration": "500000"}
WHOLE = {name: sound_file(tone(4, rate), rate, *encoding) for name, (rate, *encoding) in ENCODINGS.items()}
WHOLE["rf64"] = sound_file(tone(4), options={"rf64": "always"})
WHOLE["aiff"] = sound_file(tone(4), 16_000, "aiff", "pcm_s16be")
WHOLE["mp3 with no Xing header"] = sound_file(tone(4, 44_100), 44_100, "mp3", "libmp3lame", options=NO_XING)
WHOLE["fragmented mp4"] = sound_file(tone(4), 16_000, "mp4", "aac", options=FRAGMENTS)
WHOLE["live webm"] = sound_file(tone(4, 48_000), 48_000, "webm", "libopus", options={"live": "1"}, b="128000")
WHOLE["caf"] = sound_file(tone(4), 16_000, "caf")
WHOLE["w64"] = sound_file(tone(4), 16_000, "w64")


@pytest.mark.parametrize("share", [0.55, 0.7, 0.9])
@pytest.mark.parametrize("name", [name for name in WHOLE if name != "m4a lossless"])
def test_a_cut_file_gives_what_is_there_with_a_warning(name, share, tmp_path):
    data = index_first(tmp_path) if name == "m4a" else WHOLE[name]
    samples, warnings = with_warnings(data[: int(len(data) * share)])
    assert 12_000 < len(samples) < 63_000
    assert "Read what there is of audio, which is cut short." in warnings
    with pytest.raises(Refusal, match=r"^audio is cut short.* Send the whole file") as caught:
        decode(data[: int(len(data) * share)])
    assert caught.value.kind == "cut-short"


def test_a_cut_that_was_asked_for_is_not_refused():
    assert len(decode(WHOLE["mp3"], max_seconds=1, truncate=True)) == 16_000


@pytest.mark.parametrize("name", ["mp3", "flac", "wav 16-bit"])
def test_a_file_that_is_cut_between_packets_gives_a_warning(name):
    with av.open(io.BytesIO(WHOLE[name])) as container:
        starts = [packet.pos for packet in container.demux() if packet.size]
    assert len(with_warnings(WHOLE[name][: starts[-4]])[1]) == 1


@pytest.mark.parametrize("kept", [44, 46, -2])
def test_a_half_uploaded_wav_is_refused_wherever_it_stops(kept):
    with pytest.raises(Refusal, match="cut short"):
        decode(pcm(16_000, 16_000)[:kept])


def test_an_m4a_that_has_lost_its_index_is_refused_as_cut():
    with pytest.raises(Refusal) as caught:
        decode(WHOLE["m4a"][:9_000])
    assert caught.value.kind == "cut-short"


def piped_wav(size):
    data = wav(bytes(32_002), 1, 16)
    return data[:4] + struct.pack("<I", size) + data[8:40] + struct.pack("<I", size) + data[44:]


def piped(container, codec):
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    with av.open(pipe := Pipe(), "w", format=container) as output:
        track = output.add_stream(codec, rate=48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(tone(rate=48_000)[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = 48_000, 0
        output.mux(track.encode(frame) + track.encode(None))
    return pipe.getvalue()


def variable_mp3():
    """Its quiet start makes FFmpeg estimate, from the bit rate, far more than there is."""
    sound = np.concatenate([np.zeros(88_200), np.random.default_rng(0).uniform(-0.5, 0.5, 88_200)])
    return sound_file(sound, 44_100, "mp3", "libmp3lame", options=NO_XING, abr="1", b="128000")


APE_FOOTER = b"APETAGEX" + struct.pack("<4I8x", 2000, 32, 0, 0)
INTACT = WHOLE | {
    **{f"wav of size {size:x}": piped_wav(size) for size in (0, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF)},
    **{f"piped {name}": piped(*ENCODINGS[name][1:]) for name in ("wav 24-bit", "flac", "mp3", "ogg opus", "webm")},
    "a browser's webm": sound_file(tone(rate=48_000), 48_000, "webm", "libopus", options={"live": "1"}),
    "piped float wav": piped("wav", "pcm_f32le"),
    "adpcm wav": sound_file(tone(), codec="adpcm_ima_wav"),
    "flac of unknown length": WHOLE["flac"][:22] + bytes(4) + WHOLE["flac"][26:],
    "variable mp3": variable_mp3(),
    "joined mp3": WHOLE["mp3"] * 2,
    "mp3 with an ID3v1 tag": WHOLE["mp3"] + b"TAG" + bytes(125),
    "mp3 with an APE tag": WHOLE["mp3"] + APE_FOOTER,
    "mp3 padded with zeros": WHOLE["mp3"] + bytes(2000),
    "mp3 with a form's line end": WHOLE["mp3"] + b"\r\n",
    "a browser's webm so far": WHOLE["live webm"] + b"\xa3",  # Chrome ends each slice with the next block's first byte.
    "ogg with a tag": WHOLE["ogg opus"] + b"TAG" + bytes(125),
    "m4a with a tag": WHOLE["m4a"] + b"TAGSomeTitle" + bytes(116),
}


@pytest.mark.parametrize("name", INTACT)
def test_an_intact_or_streamed_file_gives_no_warning(name):
    samples, warnings = with_warnings(INTACT[name])
    assert len(samples) >= 15_900 and warnings == []


@pytest.mark.parametrize("truncate", [False, True])
def test_the_deadline_stops_a_sound_midway(truncate):
    unlimited = time_runs_out(after=10**6)
    decode(WHOLE["mp3"], truncate=truncate, check_time=unlimited)
    assert unlimited.calls > 150
    for steps in (0, 100, unlimited.calls - 10):
        with pytest.raises(Refusal) as caught:
            decode(WHOLE["mp3"], truncate=truncate, check_time=time_runs_out(after=steps))
        assert caught.value.kind == "time-limit"


def test_damage_is_reported():
    data, warnings = bytearray(sound_file(tone(3, 44_100), 44_100, "ipod", "aac")), []
    data[5_000:6_000] = b"\xff" * 1_000
    assert len(decode(data, warnings=warnings)) > 40_000
    assert warnings == ["Skipped parts of audio that are damaged."]
    with pytest.raises(Refusal, match="damaged"):
        decode(data)


@pytest.mark.parametrize(
    "template",
    [
        "{path}",
        "ffconcat version 1.0\nfile {name}\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{path}\n#EXT-X-ENDLIST\n",
        "[playlist]\nFile1=file://{path}\n",
    ],
)
def test_paths_and_playlists_are_not_followed(template, tmp_path, monkeypatch):
    (path := tmp_path / "tone.wav").write_bytes(sound_file(tone()))
    monkeypatch.chdir(tmp_path)
    text = template.format(path=path, name=path.name)
    for value in (text, text.encode(), b64(text.encode())):
        with pytest.raises(ValueError, match="never opened"):
            decode(value)


FILES = [sound_file(tone(0.2, rate), rate, *encoding) for rate, *encoding in ENCODINGS.values()]


@settings(max_examples=400)
@given(st.sampled_from(FILES), st.integers(0, 700), st.binary(min_size=1, max_size=4), st.integers(1, 9_000))
def test_a_corrupt_file_is_decoded_or_refused(data, at, junk, end):
    try:
        samples = decode((data[:at] + junk + data[at + len(junk) :])[:end], max_seconds=5, warnings=[])
    except ValueError as error:
        assert str(error).startswith("audio ")
    else:
        assert 0 < len(samples) <= 80_000 and np.isfinite(samples).all()

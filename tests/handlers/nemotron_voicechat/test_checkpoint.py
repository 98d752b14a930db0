"""The loader, and the assembled model against NeMo's own classes."""

import json
import shutil
import weakref
import zlib
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from common.request import GenerationRequest
from common.source import Source
from support.hub import Hub
from support.media import sound_file
from support.voicechat import BOS, EOS, FOLDER, PAD, WORD, start, steered

SOUND = (np.random.default_rng(0).normal(size=96_000) * np.sin(np.arange(96_000) / 3000) / 5).astype(np.float32)


@pytest.fixture
def variables(tiny, tmp_path):
    """A copy to alter."""
    return {name: str(shutil.copytree(folder, tmp_path / name)) for name, folder in tiny.items()}


def edit_json(folder, changes, name="config.json"):
    path = Path(folder, name)
    config = json.loads(path.read_text())
    for key, value in changes.items():
        *parents, last = key.split(".")
        table = config
        for parent in parents:
            table = table[parent]
        table[last] = value
    path.write_text(json.dumps(config))
    return config


def edit_weights(variables, changes):
    path = Path(variables["BASE_MODEL"], "model.safetensors")
    weights = load_file(path) | changes
    save_file({name: tensor.clone() for name, tensor in weights.items() if tensor is not None}, path)


def test_every_tensor_is_the_files_with_only_the_llm_in_bf16(voice, tiny):
    parts, saved = voice.model.parts, load_file(Path(tiny["BASE_MODEL"], "model.safetensors"))
    loaded = parts.stt.state_dict(prefix="stt_model.") | parts.voice.tts.state_dict(prefix="tts_model.")
    assert set(saved) == set(loaded)
    for name, tensor in loaded.items():
        in_llm = name.startswith("stt_model.") and not name.startswith(("stt_model.perception.", "stt_model.rnnt_"))
        assert tensor.dtype == (torch.bfloat16 if in_llm else saved[name].dtype), name
        assert torch.equal(tensor.cpu(), saved[name].to(tensor.dtype)), name


def test_the_file_is_streamed(tiny):
    reads, held = {}, []

    @contextmanager
    def watched(*arguments, **options):
        with safe_open(*arguments, **options) as file:

            def get_tensor(name):
                held.append(sum(each() is not None for key, each in reads.items() if key.startswith("stt_model.llm.")))
                reads[name] = weakref.ref(tensor := file.get_tensor(name))
                return tensor

            yield mock.Mock(wraps=file, get_tensor=get_tensor)

    with mock.patch("voice.checkpoint.safe_open", watched):
        start(tiny)
    assert max(held) == 1


@pytest.mark.parametrize(
    ("name", "tensor", "fault"),
    [
        ("stt_model.function_head.weight", None, "missing"),
        ("stt_model.perception.proj.bias", None, "missing"),
        ("tts_model.audio_prompt_latents.Aria", None, "missing"),
        ("tts_model.audio_codec.prvq.mus_list.0", None, "missing"),
        ("stt_model.rnnt_joint.enc.bias", None, "missing"),
        ("stt_model.asr_head.weight", torch.zeros(1), "unused"),
        ("tts_model.tts_model.bos_emb", torch.zeros(3), "wrong shape"),
    ],
)
def test_a_tensor_that_does_not_fit_stops_start_up(variables, name, tensor, fault):
    edit_weights(variables, {name: tensor})
    with pytest.raises(ValueError, match=rf"{fault}: {name}.*BASE_MODEL"):
        start(variables)


def test_a_cut_file_stops_start_up(variables):
    path = Path(variables["BASE_MODEL"], "model.safetensors")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="damaged or incomplete"):
        start(variables)


@pytest.mark.parametrize(
    ("variable", "changes", "message"),
    [
        ("BASE_MODEL", {"model": "llama"}, "config.json"),
        ("BASE_MODEL", {"model.stt": {}}, "has no model.stt.model.perception"),
        ("BASE_MODEL", {"model.stt.model.fuse_method": "gated"}, "fuse_method = 'gated'"),
        ("BASE_MODEL", {"model.stt.model.eos_token": "<SPECIAL_12>"}, "must all differ"),
        ("BASE_MODEL", {"model.stt.model.bos_token": "<bos>"}, "lacks <bos>"),
        ("BASE_MODEL", {"model.stt.model.perception.encoder.att_context_size": [70, 13]}, "att_context_size"),
        ("BASE_MODEL", {"model.stt.model.perception.encoder._target_": "torch.nn.Identity"}, "does not build"),
        ("BASE_MODEL", {"model.speech_generation.data": {}}, "audio_prompt_duration"),
        ("LLM_REPO", {"model_type": "llama"}, "nemotron_h"),
        ("LLM_REPO", {"vocab_size": 300}, "embedding rows"),
    ],
)
def test_a_config_that_cannot_be_followed_stops_start_up(variables, variable, changes, message):
    edit_json(variables[variable], changes)
    with pytest.raises(ValueError, match=message):
        start(variables)


def test_what_the_config_names_from_training_is_neither_fetched_nor_run(variables, voice):
    speech = "model.speech_generation.model"
    names = ["pretrained_codec_model", "pretrained_lm_name", "tts_config.pretrained_text_name"]
    names += ["tts_config.cas_config.pretrained_tokenizer_name"]
    edit_json(variables["BASE_MODEL"], {f"{speech}.{name}": "/absent/folder" for name in names})
    edit_json(variables["BASE_MODEL"], {"model.speech_generation.data.frame_length": "${data.frame_length}"})
    edit_json(variables["LLM_REPO"], {"auto_map": {"AutoConfig": "remote.Config"}})
    edit_json(variables["LLM_REPO"], {"auto_map": {"AutoTokenizer": ["remote.T", "remote.T"]}}, "tokenizer_config.json")
    Path(variables["LLM_REPO"], "remote.py").write_text("raise SystemExit('remote code ran')")
    assert start(variables).model.fingerprint == voice.model.fingerprint


def test_files_load_as_windows_editors_and_transformers_5_save_them(variables, voice):
    edit_json(variables["LLM_REPO"], {"time_step_limit": [0.0, {"__float__": "Infinity"}]})
    for path in [path for folder in variables.values() for path in Path(folder).glob("*.json")]:
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    model = start(variables).model
    assert model.fingerprint == voice.model.fingerprint
    assert model.parts.stt.llm.layers[0].mixer.time_step_limit == (0, float("inf"))


def test_other_weights_refuse_a_continuation(variables, voice):
    from voice.continuation import Continuation

    edit_weights(variables, {"tts_model.tts_model.bos_emb": torch.zeros(32)})
    frames = {"text_ids": [PAD], "function_ids": [PAD], "call_ids": ["c"]}
    state = Continuation(model=voice.model.fingerprint, audio="", instructions="", tools=[], seed=0, **frames)
    with pytest.raises(ValueError, match="other weights"):
        start(variables)({"inputs": b"x", "continuation": state.encode(None), "tool_results": [{"output": 1}]})


@pytest.mark.parametrize("lacking", ["model.safetensors", "config.json"])
def test_without_a_recogniser_it_loads_with_the_same_fingerprint_and_gives_no_transcript(variables, voice, lacking):
    if lacking == "config.json":
        edit_json(variables["BASE_MODEL"], {"_rnnt_merge_info": None})
    else:
        edit_weights(
            variables, {f"stt_model.{name}": None for name in voice.model.parts.stt.state_dict() if "rnnt" in name}
        )
    without = start(variables)
    body = {"inputs": sound_file(SOUND[:8000]), "parameters": {"max_reply_seconds": 0, "instructions": "Hi"}}
    assert without.model.fingerprint == voice.model.fingerprint
    assert without(body) == voice(body) | {"input_transcript": None}


def portable_weights(variables):
    """The same on any machine, which the demo's are not to the last bit."""
    weights = {}
    for name, tensor in load_file(Path(variables["BASE_MODEL"], "model.safetensors")).items():
        values = np.random.RandomState(zlib.crc32(name.encode())).randint(-64, 64, tuple(tensor.shape)) / 128
        weights[name] = torch.tensor(values).to(tensor.dtype)
        if "featurizer" in name:
            weights[name] = weights[name].abs()
        elif name.startswith("stt_model.llm.") and "norm" in name:
            weights[name] = torch.ones_like(tensor)
        elif name.endswith("_head.weight"):
            weights[name] *= tensor != 0
    edit_weights(variables, weights)


def test_a_continuation_from_the_release_resumes_with_the_releases_answer(variables):
    stored = json.loads(Path(__file__).with_name("released_continuation.json").read_text())
    portable_weights(variables)
    voice = start(variables | {"LLM_DTYPE": "float32"})
    audio = json.loads((FOLDER / "examples/1-greeting.json").read_text())["inputs"]["audio_base64"]
    with steered(voice, {"text": [*[PAD] * 70, BOS, *[WORD] * 30, EOS]}) as trace:
        reply = voice({"inputs": {"audio_base64": audio, **stored["request"]}})
    assert {key: reply[key] for key in stored["reply"]} == stored["reply"]
    assert trace[:6] == pytest.approx(stored["first_scores"], abs=1e-3)


def test_weights_come_from_base_model_then_the_own_repo_then_the_manifest(tiny, voice, tmp_path, monkeypatch):
    from voice.sources import checkpoint_source

    own = Path(tiny["BASE_MODEL"])
    assert start({}, repo=own).model.fingerprint == voice.model.fingerprint
    assert str(checkpoint_source(voice.manifest, tmp_path, None)) == "nvidia/NVIDIA-NemotronLabs-VoiceChat-11B"
    assert str(checkpoint_source(voice.manifest, own, "acme/voice@v2")) == "acme/voice@v2"


def test_from_the_hub_the_llms_own_weights_are_not_downloaded(variables, voice, monkeypatch):
    edit_json(variables["BASE_MODEL"], {"model.stt.model.pretrained_llm": "acme/llm"})
    Path(variables["LLM_REPO"], "model.safetensors").write_bytes(b"18 GB")
    with Hub() as hub:
        hub.seed("acme/voice", Path(variables["BASE_MODEL"]))
        hub.seed("acme/llm", Path(variables["LLM_REPO"]))
        hub.patch(monkeypatch)
        assert start({"BASE_MODEL": "acme/voice"}).model.fingerprint == voice.model.fingerprint
        assert hub.seen("GET .*acme/voice.*safetensors")
        assert not hub.seen("GET .*acme/llm.*safetensors")


@pytest.mark.parametrize("samples", [16, 1279, 1280, 1441, 16_000, 96_000])
def test_hearing_frame_by_frame_equals_the_encoder_over_the_whole_sound(voice, samples):
    hearing = voice.model.parts.hearing

    def whole(sound):
        sound = torch.tensor(sound, device=hearing.perception.proj.weight.device)
        return hearing.perception(input_signal=sound[None], input_signal_length=sound.new_tensor([len(sound)]).long())

    if samples > 1000:  # NeMo's spectrogram needs a few hundred samples.
        assert hearing.count_frames(samples) == whole(SOUND[:samples])[1].item()
    expected = whole(np.pad(SOUND[:samples], (0, 110 * 1280 - samples)))[0][0, :100]
    heard = hearing.perception.proj(encodings(hearing, SOUND[:samples], 100))
    torch.testing.assert_close(heard, expected, atol=1e-4, rtol=1e-4)


def encodings(hearing, sound, frames):
    from voice.hearing import Ear

    ear = Ear(hearing)
    ear.feed(sound)
    return torch.stack([ear.encode() for _ in range(frames)])


def test_frame_n_needs_exactly_200_samples_past_n_times_1280(voice):
    from voice.hearing import Ear

    hearing, needed = voice.model.parts.hearing, 5 * 1280 + 200
    ear, made = Ear(hearing), []
    for count in range(1, needed + 1):
        ear.feed(SOUND[count - 1 : count])
        if not ear.missing:
            made.append((count, ear.encode()))
    assert [count for count, _ in made] == [1280 * n + 200 for n in range(6)]
    assert torch.equal(torch.stack([encoded for _, encoded in made]), encodings(hearing, SOUND, 6))
    assert not torch.equal(made[5][1], encodings(hearing, SOUND[: needed - 5], 6)[5])


def test_the_callers_words_are_those_of_nemos_greedy_decoding_of_the_whole_sound(voice):
    from nemo.collections.asr.parts.submodules.rnnt_greedy_decoding import GreedyRNNTInfer

    stt, sound = voice.model.parts.stt, np.pad(SOUND[:48_000], (0, 32_000))
    file = sound_file(sound, codec="pcm_f32le")
    with steered(voice, {}):
        reply = voice({"inputs": file, "parameters": {"max_reply_seconds": 0, "modalities": ["text"]}})
    padded = torch.tensor(np.pad(sound, (0, 16_000)), device=stt.lm_head.weight.device)[None]
    length = torch.tensor([padded.shape[1]], device=padded.device)
    _, _, encoded = stt.perception(input_signal=padded, input_signal_length=length, return_encoder_emb=True)
    oracle = GreedyRNNTInfer(stt.rnnt_decoder, stt.rnnt_joint, stt.rnnt_decoder.blank_idx, max_symbols_per_step=10)
    frames = reply["usage"]["frames"]
    [[best]] = oracle(encoder_output=encoded.transpose(1, 2), encoded_lengths=torch.tensor([frames]))
    pieces = [stt.rnnt_joint.vocabulary[token] for token in best.y_sequence if token != 0]
    assert reply["input_transcript"] == "".join(pieces).replace("\u2581", " ").strip()
    pieces_a_frame = np.bincount(np.asarray(best.timestamp), minlength=frames)
    assert len(set(pieces)) > 2 and len(set(pieces_a_frame)) > 2  # So the predictor's state matters.
    assert not pieces_a_frame[-10:].any()


def scores_of(head):
    """A list that fills with the head's scores for the latest position of each call."""
    scores = []
    head.register_forward_hook(lambda _, given, out: scores.append(out.flatten(0, -2)[-1].clone()))
    return scores


def ours(variables, prompt, sound, frames):
    from voice.frame_loop import Exchange

    parts = start(variables | {"LLM_DTYPE": "float32"}).model.parts
    exchange = Exchange(parts, GenerationRequest(), prompt, seed=5)
    exchange.hear(sound)
    scores = scores_of(parts.stt.lm_head)
    return exchange, [exchange.step() for _ in range(frames)], torch.stack(scores)


@pytest.mark.skipif(torch.cuda.is_available(), reason="NeMo's class is loaded on the CPU, whose draws differ")
def test_text_ids_and_speech_equal_nemos_own_with_the_function_weight_at_0(variables, tmp_path):
    from nemo.collections.speechlm2.models.nemotron_voicechat import NemotronVoiceChat

    prompt, sound, frames = [BOS, 301, 311, 321, EOS], SOUND[:48_000], 70
    _, with_function_channel, _ = ours(variables, prompt, sound, frames)
    settings = {"duplex_function_channel_weight": 0, "duplex_user_channel_weight": 1.5, "inference_pad_boost": -20}
    settings |= {"duplex_text_channel_weight": 0.8, "pretrained_weights": False, "source_sample_rate": 16_000}
    settings |= {"validation_save_path": str(tmp_path), "embed_tokens_attr_name": "embeddings"}
    # NeMo goes by the name to run this architecture without a cache, so the oracle shares none of our shortcuts.
    settings["pretrained_llm"] = str(shutil.copytree(variables["LLM_REPO"], tmp_path / "Nemotron"))
    config = edit_json(variables["BASE_MODEL"], {f"model.stt.model.{key}": value for key, value in settings.items()})
    _, made, scores = ours(variables, prompt, sound, frames)
    text_ids = [frame.text_id for frame in made]

    config["exp_manager"] = config["model"]["speech_generation"]["exp_manager"] = {"explicit_log_dir": str(tmp_path)}
    oracle = NemotronVoiceChat(config).eval()
    oracle.init_from_safetensors_ckpt(variables["BASE_MODEL"])
    for layer in oracle.stt_model.llm.layers:
        layer.mixer.time_step_limit = (0.0, float("inf"))  # As in the LLM's own code, which NeMo normally runs.
    expected_scores = scores_of(oracle.stt_model.lm_head)
    torch.manual_seed(5)
    expected = oracle.offline_inference(
        torch.tensor(sound)[None],
        torch.tensor([len(sound)]),
        torch.tensor([prompt]),
        torch.tensor([len(prompt)]),
        input_pad_len=48_000,
    )
    assert text_ids == expected["tokens_text"][0, :frames].tolist()
    torch.testing.assert_close(scores, torch.stack(expected_scores[len(prompt) :][:frames]), atol=5e-3, rtol=0)
    assert {EOS, PAD} < set(text_ids)
    assert text_ids != [frame.text_id for frame in with_function_channel]
    # NeMo decodes the prompt's frames too, which its codec remembers for a while. Ours, streaming, lags by 8 samples.
    theirs = expected["audio"][0, len(prompt) * 1764 - 8 :][: frames * 1764]
    np.testing.assert_allclose(
        np.concatenate([frame.speech for frame in made])[2 * 1764 :], theirs[2 * 1764 :], atol=1e-4
    )
    assert theirs.std() > 0.01


def test_the_llm_hears_audio_plus_text_plus_twice_the_function_id(variables):
    exchange, made, _ = ours(variables, [BOS, EOS], SOUND, 5)
    parts, inputs = exchange.parts, []
    with parts.stt.llm.layers[0].register_forward_pre_hook(lambda _, given: inputs.append(given[0][0, 0])):
        exchange.step()
    rows, last = parts.stt.embed_tokens.weight, made[-1]
    heard = parts.stt.perception.proj(encodings(parts.hearing, SOUND, 6)[5])
    torch.testing.assert_close(inputs[0], heard + rows[last.text_id] + 2 * rows[last.function_id])


def test_from_the_published_values_the_parts_have_the_published_tensors(variables):
    from bench.voice import write_published_configs
    from voice.checkpoint import Network
    from voice.config import VoiceConfig

    write_published_configs(variables)
    config = json.loads(Path(variables["BASE_MODEL"], "config.json").read_text())
    network = Network(VoiceConfig.parse(config), Source(location=variables["LLM_REPO"], role="", fix=""))
    tensors = network.state_dict()

    def part(*prefixes):
        sizes = [tensor.numel() for name, tensor in tensors.items() if name.startswith(prefixes)]
        return len(sizes), sum(sizes) / 1e6

    assert all(each.is_meta for name, each in network.named_parameters() if "audio_prompt_latents" not in name)
    assert part("stt_model.perception.") == (640, pytest.approx(613.8, abs=0.05))
    llm_parts = [f"stt_model.{name}." for name in ("llm", "embed_tokens", "lm_head", "function_head")]
    assert part(*llm_parts) == (342, pytest.approx(9475, abs=0.5))
    # Two tables have an entry for each token, and the tokenizer here is the tiny one.
    assert part("tts_model.tts_model.") == (418, pytest.approx(797.0, abs=0.3))
    assert part("tts_model.audio_codec.") == (214, pytest.approx(199.9, abs=0.05))
    assert tensors["tts_model.audio_prompt_latents.Aria"].shape == (1, 37, 1152)
    assert part("stt_model.rnnt_decoder.") == (9, pytest.approx(7.22, abs=0.005))
    assert part("stt_model.rnnt_joint.") == (6, pytest.approx(1.72, abs=0.005))
    assert tensors["stt_model.rnnt_joint.joint_net.2.weight"].shape == (1025, 640)
    assert len(tensors) == 1632


def test_the_benchmark_runs_on_weights_that_it_draws_itself(variables):
    """As it does at the published sizes on a GPU."""
    from bench import voice as bench
    from voice.checkpoint import Network

    Path(variables["BASE_MODEL"], "model.safetensors").write_bytes(b"")
    with mock.patch.object(Network, "load", bench.draw_weights):
        seconds = bench.time_frames(bench.begin_call(start(variables)), frames=5)
    assert {stage: len(each) for stage, each in seconds.items()} == dict.fromkeys(bench.STAGES, 5)
    assert min(map(min, seconds.values())) > 0

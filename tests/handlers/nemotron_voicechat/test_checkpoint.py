"""The loader, and the assembled model against NeMo's own classes."""

import copy
import json
import shutil
import weakref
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
from support import import_file
from support.hub import Hub
from support.voicechat import BOS, EOS, FOLDER, PAD, start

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
    assert set(saved) - set(loaded) == {"stt_model.rnnt_joint.weight", "stt_model.rnnt_joint.bias"}
    for name, tensor in loaded.items():
        in_llm = name.startswith("stt_model.") and ".perception." not in name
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
    assert not any("rnnt" in name for name in reads)


@pytest.mark.parametrize(
    ("name", "tensor", "fault"),
    [
        ("stt_model.function_head.weight", None, "missing"),
        ("stt_model.perception.proj.bias", None, "missing"),
        ("tts_model.audio_prompt_latents.Aria", None, "missing"),
        ("tts_model.audio_codec.prvq.mus_list.0", None, "missing"),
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
def test_hearing_in_blocks_equals_the_encoder_over_the_whole_sound(voice, samples):
    hearing = voice.model.parts.hearing

    def whole(sound):
        sound = torch.tensor(sound, device=hearing.perception.proj.weight.device)
        return hearing.perception(input_signal=sound[None], input_signal_length=sound.new_tensor([len(sound)]).long())

    if samples > 1000:  # NeMo's spectrogram needs a few hundred samples.
        assert hearing.count_frames(samples) == whole(SOUND[:samples])[1].item()
    expected = whole(np.pad(SOUND[:samples], (0, 210 * 1280 - samples)))[0][0, :200]
    frames = hearing.frames(SOUND[:samples])
    torch.testing.assert_close(torch.stack([next(frames) for _ in range(200)]), expected, atol=1e-4, rtol=1e-4)


def scores_of(head):
    """A list that fills with the head's scores for the latest position of each call."""
    scores = []
    head.register_forward_hook(lambda _, given, out: scores.append(out.flatten(0, -2)[-1].clone()))
    return scores


def ours(variables, prompt, sound, frames):
    from voice.frame_loop import Exchange

    parts = start(variables | {"LLM_DTYPE": "float32"}).model.parts
    exchange = Exchange(parts, GenerationRequest(), prompt, sound, seed=5, speak=True)
    scores = scores_of(parts.stt.lm_head)
    while exchange.run(frames) != "frame_limit":
        pass
    return exchange, torch.stack(scores)


@pytest.mark.skipif(torch.cuda.is_available(), reason="NeMo's class is loaded on the CPU, whose draws differ")
def test_text_ids_and_speech_equal_nemos_own_with_the_function_weight_at_0(variables, tmp_path):
    from nemo.collections.speechlm2.models.nemotron_voicechat import NemotronVoiceChat

    prompt, sound, frames = [BOS, 300, 310, 320, EOS], SOUND[:48_000], 70
    with_function_channel, _ = ours(variables, prompt, sound, frames)
    settings = {"duplex_function_channel_weight": 0, "duplex_user_channel_weight": 1.5, "inference_pad_boost": -1.0}
    settings |= {"duplex_text_channel_weight": 0.8, "pretrained_weights": False, "source_sample_rate": 16_000}
    settings |= {"validation_save_path": str(tmp_path), "embed_tokens_attr_name": "embeddings"}
    # NeMo goes by the name to run this architecture without a cache, so the oracle shares none of our shortcuts.
    settings["pretrained_llm"] = str(shutil.copytree(variables["LLM_REPO"], tmp_path / "Nemotron"))
    config = edit_json(variables["BASE_MODEL"], {f"model.stt.model.{key}": value for key, value in settings.items()})
    exchange, scores = ours(variables, prompt, sound, frames)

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
    assert exchange.text_ids == expected["tokens_text"][0, :frames].tolist()
    torch.testing.assert_close(scores, torch.stack(expected_scores[len(prompt) :][:frames]), atol=5e-3, rtol=0)
    assert {EOS, PAD} < set(exchange.text_ids)
    assert exchange.text_ids != with_function_channel.text_ids
    # NeMo decodes the prompt's frames too, which its codec remembers for a while. Ours, streaming, lags by 8 samples.
    theirs = expected["audio"][0, len(prompt) * 1764 - 8 :][: frames * 1764]
    np.testing.assert_allclose(np.concatenate(exchange.audio)[2 * 1764 :], theirs[2 * 1764 :], atol=1e-4)
    assert theirs.std() > 0.01


def test_the_llm_hears_audio_plus_text_plus_twice_the_function_id(variables):
    exchange, _ = ours(variables, [BOS, EOS], SOUND, 5)
    parts, inputs = exchange.parts, []
    with parts.stt.llm.layers[0].register_forward_pre_hook(lambda _, given: inputs.append(given[0][0, 0])):
        exchange.run(6)
    frames, rows = parts.hearing.frames(SOUND), parts.stt.embed_tokens.weight
    heard = [next(frames) for _ in range(6)][5]
    torch.testing.assert_close(inputs[0], heard + rows[exchange.text_ids[4]] + 2 * rows[exchange.function_ids[4]])


def test_at_full_size_the_parts_have_the_published_tensors(variables):
    from voice.checkpoint import Network
    from voice.config import VoiceConfig

    llm = {"hidden_size": 4480, "intermediate_size": 15_680, "vocab_size": 131_072, "ssm_state_size": 128}
    llm |= {"num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128, "n_groups": 8}
    llm |= {"mamba_num_heads": 128, "mamba_head_dim": 80}
    llm["hybrid_override_pattern"] = "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-"
    edit_json(variables["LLM_REPO"], llm)
    perception = {"preprocessor.features": 128, "encoder.feat_in": 128, "encoder.n_layers": 24, "encoder.n_heads": 8}
    perception |= {"encoder.d_model": 1024, "encoder.subsampling_conv_channels": 256}
    perception |= {"modality_adapter.d_model": 1024, "output_dim": 4480}
    demo = import_file(FOLDER / "demo.py")
    wide = {"hidden_size": 1152, "intermediate_size": 4608, "num_attention_heads": 16, "num_key_value_heads": 16}
    wide |= {"head_dim": 72, "num_hidden_layers": 1}
    codes = {"latent_size": 512, "codebook_size": 1024, "num_quantizers": 31}
    speech = copy.deepcopy(demo.SPEECH)
    speech["codec_config"] |= codes | {"base_hidden_size": 384, "num_blocks": 3}
    speech["tts_config"] |= codes | {
        "backbone_config": wide | {"num_hidden_layers": 28},
        "cas_config": {"backbone_config": {"is_encoder_decoder": False, "encoder": wide}},
        "mog_head_config": {"intermediate_size": 4608, "num_layers": 3, "low_rank": 64, "num_predictions": 1024},
    }
    changes = {f"model.stt.model.perception.{key}": value for key, value in perception.items()}
    config = edit_json(variables["BASE_MODEL"], changes | {"model.speech_generation.model": speech})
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

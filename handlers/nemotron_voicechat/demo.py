"""Writes a tiny random checkpoint of the real classes, in the published layout."""

import json
from pathlib import Path
from typing import Any

import torch
from nemo.collections.asr.modules import RNNTDecoder, RNNTJoint
from nemo.collections.speechlm2.models.duplex_ear_tts import DuplexEARTTS
from nemo.collections.speechlm2.modules.perception import AudioPerceptionModule
from omegaconf import DictConfig
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import NemotronHConfig, NemotronHModel

from voice.tool_protocol import INSTRUCTIONS, TOOL_PROMPT

WIDTH = 32
BLANK_SCORE = 0.3
SPECIAL = ["<unk>", "<s>", "</s>", *(f"<SPECIAL_{index}>" for index in range(3, 23))]
EOS, PAD, START_OF_CALL, END_OF_CALL = 2, 12, 20, 21
ROLES = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<SPECIAL_12>"}
RATES = {"source_sample_rate": 16_000, "target_sample_rate": 22_050, "frame_length": 0.08}

LLM = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "M-*-",
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "ssm_state_size": 8,
    "n_groups": 2,
    "max_position_embeddings": 131_072,
    "initializer_range": 0.5,  # Large enough for the history to sway the words.
}
PERCEPTION = {
    "preprocessor": {
        "_target_": "nemo.collections.asr.modules.AudioToMelSpectrogramPreprocessor",
        "sample_rate": 16_000,
        "features": 16,
        "window_size": 0.025,
        "n_fft": 512,
        "normalize": "NA",
        "pad_to": 0,
    },
    "encoder": {
        "_target_": "nemo.collections.asr.modules.ConformerEncoder",
        "feat_in": 16,
        "n_layers": 2,
        "d_model": WIDTH,
        "n_heads": 2,
        "use_bias": False,
        "xscaling": False,
        "subsampling": "dw_striding",
        "subsampling_factor": 8,
        "subsampling_conv_channels": 8,
        "causal_downsampling": True,
        "att_context_size": [70, 0],
        "att_context_style": "chunked_limited",
        "conv_kernel_size": 9,
        "conv_context_size": "causal",
        "conv_norm_type": "layer_norm",
    },
    "modality_adapter": {
        "_target_": "nemo.collections.speechlm2.modules.perception.IdentityConnector",
        "d_model": WIDTH,
    },
    "output_dim": WIDTH,
}
PIECES = ["<unk>", "\u2581", *(f"\u2581{word}" for word in ("one", "two", "three", "four", "five")), "th", "."]
RECOGNISER: dict[str, Any] = {
    "decoder_config": {"prednet": {"pred_hidden": 8, "pred_rnn_layers": 2}, "vocab_size": len(PIECES)},
    "joint_config": {
        "jointnet": {"joint_hidden": WIDTH, "activation": "relu", "encoder_hidden": WIDTH, "pred_hidden": 8},
        "num_classes": len(PIECES),
        "vocabulary": PIECES,
    },
}
TRANSFORMER = {
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 8,
    "use_cache": False,
}
CODES = {"latent_size": 16, "codebook_size": 32, "num_quantizers": 3}
SPEECH = {
    **ROLES,
    "inference_guidance_scale": 0.2,
    "inference_top_p_or_k": 0.95,
    "inference_noise_scale": 0.001,
    "codec_config": {
        **CODES,
        "n_fft": 16,
        "hop_length": 4,
        "base_hidden_size": 4,
        "channel_mult": [1, 2, 4],
        "rates": [7, 7, 9],
        "num_blocks": 1,
        "kernel_size": 7,
        "groups": 1,
        "wav_to_token_ratio": 1764,
    },
    "tts_config": {
        **CODES,
        "backbone_type": "gemma3_text",
        "backbone_config": TRANSFORMER | {"sliding_window": 7500},
        "cas_config": {"backbone_config": {"is_encoder_decoder": False, "encoder": TRANSFORMER, "vocab_size": 8}},
        "mog_head_config": {"intermediate_size": 2 * WIDTH, "num_layers": 1, "low_rank": 4, "num_predictions": 8},
        "context_hidden_size": None,
        "exponent": 3.0,
        "disable_eos_prediction": True,
        "random_target_masking": False,
        "use_audio_prompt_frozen_projection": True,
        "use_bos_eos_emb": True,
        "use_gated_fusion_for_text_audio": True,
        "use_subword_flag_emb": True,
    },
}


def build(folder: Path) -> dict[str, str]:
    torch.manual_seed(5)
    llm, checkpoint = folder / "llm", folder / "checkpoint"
    llm.mkdir()
    checkpoint.mkdir()
    tokenizer = _tokenizer()
    tokenizer.save(str(llm / "tokenizer.json"))
    _write_json(
        llm / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL[PAD]}
    )
    _write_json(llm / "config.json", LLM | {"vocab_size": tokenizer.get_vocab_size()})

    stt = {**ROLES, "pretrained_llm": str(llm), "duplex_function_channel_weight": 2.0, "perception": PERCEPTION}
    speech = {"model": SPEECH | {"pretrained_lm_name": str(llm)}, "data": RATES | {"audio_prompt_duration": 3.0}}
    model = {"stt": {"model": stt}, "speech_generation": speech, "inference_speaker_name": "Aria"}
    _write_json(checkpoint / "config.json", {"model": model, "data": RATES, "_rnnt_merge_info": RECOGNISER})
    weights = _stt_weights(llm, tokenizer) | _speech_weights(speech)
    save_file({name: tensor.contiguous() for name, tensor in weights.items()}, checkpoint / "model.safetensors")
    return {"BASE_MODEL": str(checkpoint), "LLM_REPO": str(llm)}


def _tokenizer() -> Any:
    """Byte-level, with Nemotron's control tokens at their ids. It learns its words from the prompts."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([INSTRUCTIONS, TOOL_PROMPT], trainer)
    return tokenizer


def _stt_weights(llm: Path, tokenizer: Any) -> dict[str, torch.Tensor]:
    stt = torch.nn.Module()
    stt.perception = AudioPerceptionModule(DictConfig(PERCEPTION))
    stt.llm = NemotronHModel(NemotronHConfig.from_pretrained(llm))
    stt.embed_tokens = stt.llm.embeddings
    del stt.llm.embeddings
    with torch.random.fork_rng(devices=[]):  # So that the recogniser has no bearing on the other weights.
        torch.manual_seed(11)  # With most seeds, it repeats one word.
        stt.rnnt_decoder, stt.rnnt_joint = _recogniser(stt.perception.eval())

    # A head never picks a row of zeros. So the text is whole words in turns, and no call starts.
    text_head, function_head = torch.randn(2, tokenizer.get_vocab_size(), WIDTH)
    for token, index in tokenizer.get_vocab().items():
        is_word = token.startswith("Ġ") and token[1:].isalpha() and len(token) > 3
        if not is_word and index not in (EOS, PAD):
            text_head[index] *= 0
    text_head[[EOS, PAD]] *= 3
    function_head[[START_OF_CALL, END_OF_CALL]] = 0
    heads = {"stt_model.lm_head.weight": text_head.clone(), "stt_model.function_head.weight": function_head.clone()}
    return stt.state_dict(prefix="stt_model.") | heads


@torch.no_grad()
def _recogniser(perception: Any) -> tuple[Any, Any]:
    """It writes nonsense while there is sound, and nothing in silence."""
    decoder, joint = RNNTDecoder(**RECOGNISER["decoder_config"]), RNNTJoint(**RECOGNISER["joint_config"])
    second = {"input_signal": torch.zeros(1, 16_000), "input_signal_length": torch.tensor([16_000])}
    silence = perception(**second, return_encoder_emb=True)[2][0, -2]
    joint.enc.bias.copy_(-joint.enc.weight @ silence)
    joint.pred.weight *= 2
    scores = joint.joint_net[-1]
    scores.bias.zero_()
    scores.weight[decoder.blank_idx] = 0
    scores.bias[decoder.blank_idx] = BLANK_SCORE
    return decoder, joint


def _speech_weights(speech: dict[str, Any]) -> dict[str, torch.Tensor]:
    tts = DuplexEARTTS(speech | {"exp_manager": {"explicit_log_dir": ""}}).eval()
    for name, parameter in tts.audio_codec.named_parameters():
        if "pwconv2" in name:  # They start at zero, which would leave the codec without a memory.
            torch.nn.init.normal_(parameter, std=0.1)
    tts.set_audio_prompt_lantent(torch.randn(1, 22_050) / 10, torch.tensor([22_050]), name="Aria")
    return tts.state_dict(prefix="tts_model.")


def _write_json(path: Path, table: dict[str, Any]) -> None:
    path.write_text(json.dumps(table, indent=2))

"""Builds the model's parts without weights, then streams the checkpoint into them."""

import hashlib
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from nemo.collections.asr.modules import RNNTDecoder, RNNTJoint
from nemo.collections.speechlm2.models.duplex_ear_tts import DuplexEARTTS
from nemo.collections.speechlm2.modules.perception import AudioPerceptionModule
from omegaconf import DictConfig
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import NemotronHConfig, NemotronHModel

from common import machine
from common.errors import Fault
from common.files import read_text
from common.source import Source

from .config import CLASS_KEYS, VoiceConfig

LLM_PREFIXES = ("stt_model.llm.", "stt_model.embed_tokens.", "stt_model.lm_head.", "stt_model.function_head.")
RECOGNISER_PREFIX = "stt_model.rnnt_"


class Network(nn.Module):
    """Every part under the name that it has in the checkpoint, with its parameters on the meta device."""

    def __init__(self, config: VoiceConfig, llm: Source) -> None:
        super().__init__()
        llm_config = _llm_config(llm)
        with init_empty_weights(include_buffers=False):
            self.stt_model = stt = nn.Module()
            stt.perception = AudioPerceptionModule(DictConfig(config.stt["perception"]))
            stt.llm = NemotronHModel(llm_config)
            stt.embed_tokens = stt.llm.embeddings
            del stt.llm.embeddings
            stt.lm_head = nn.Linear(llm_config.hidden_size, llm_config.vocab_size, bias=False)
            stt.function_head = nn.Linear(llm_config.hidden_size, llm_config.vocab_size, bias=False)
            if config.recogniser:
                stt.rnnt_decoder = RNNTDecoder(**_arguments(config.recogniser["decoder_config"]))
                stt.rnnt_joint = RNNTJoint(**_arguments(config.recogniser["joint_config"]))
            self.tts_model = _speech_model(config, llm)
        for layer in stt.llm.layers:
            # transformers floors the time step over a prompt but not over single steps. Training had no floor.
            if hasattr(layer.mixer, "time_step_limit"):
                layer.mixer.time_step_limit = tuple(llm_config.time_step_limit)

    def load(self, file: Path, device: torch.device, llm_dtype: torch.dtype) -> str:
        """Read one tensor at a time, straight to its device and type. Returns a fingerprint of the weights."""
        state = {}
        fingerprint = hashlib.sha256()
        try:
            # Pages of a memory map would count against the container until the whole file had been read.
            with safe_open(file, "pt", backend="pread") as weights:
                names = self._agree_on_recogniser(weights.offset_keys())
                expected = self.state_dict()
                shapes = {name: tuple(weights.get_slice(name).get_shape()) for name in names}
                _require_fit(shapes, expected, file)
                for name in sorted(names):
                    tensor = weights.get_tensor(name)
                    if not name.startswith(RECOGNISER_PREFIX):  # It changes no id, so a continuation holds without it.
                        fingerprint.update(_sample(tensor))
                    dtype = expected[name].dtype
                    if name.startswith(LLM_PREFIXES):
                        dtype = llm_dtype
                    state[name] = tensor.to(device, dtype)
        except SafetensorError as error:
            raise Fault(f"{file} is damaged or incomplete ({error}).", "Download it again.") from None
        self.adopt(state, device)
        return fingerprint.hexdigest()[:32]

    def adopt(self, state: Mapping[str, torch.Tensor], device: torch.device) -> None:
        self.load_state_dict(state, strict=True, assign=True)  # torch's own: NeMo's would fall back to a partial load.

        # The encoder's position table is in no checkpoint, and was computed on the meta device.
        encoder = self.stt_model.perception.encoder
        del encoder.pos_enc.pe
        encoder.set_max_audio_length(encoder.max_audio_length)
        self.to(device).requires_grad_(False).eval()

    def _agree_on_recogniser(self, names: list[str]) -> list[str]:
        """The tensors to read. The recogniser is left out unless both the config and the file have it."""
        others = [name for name in names if not name.startswith(RECOGNISER_PREFIX)]
        if not hasattr(self.stt_model, "rnnt_joint"):
            return others
        if others == names:
            del self.stt_model.rnnt_decoder, self.stt_model.rnnt_joint
        return names


class _UnloadedTTS(DuplexEARTTS):
    def get_codec_silence_frame(self) -> torch.Tensor:
        """The constructor would run the codec, which has no weights yet. The checkpoint holds the result."""
        return torch.zeros(self.cfg.codec_config.num_quantizers, dtype=torch.long)


def _arguments(section: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if key not in CLASS_KEYS}


def _sample(tensor: torch.Tensor) -> bytes:
    """Up to 256 values, evenly spread. Hashing all of them would take longer than reading the file."""
    step = tensor.numel() // 256 + 1
    return tensor.flatten()[::step].float().numpy().tobytes()


def _llm_config(llm: Source) -> Any:
    table = llm.read_json("config.json")
    found = table.get("model_type")
    if found != NemotronHConfig.model_type:
        raise llm.error(f"has model_type {found!r}, but must have 'nemotron_h'.", "Set LLM_REPO to one that does.")
    # Not `from_pretrained`, which refuses a BOM. transformers 5 saves infinity as {"__float__": "Infinity"}.
    return NemotronHConfig.from_dict(NemotronHConfig._decode_special_floats(table), attn_implementation="sdpa")


def _speech_model(config: VoiceConfig, llm: Source) -> Any:
    # NeMo trusts remote code when it loads the tokenizer, so it gets a folder that names none.
    original = {}
    if "tokenizer_config.json" in llm.files:
        original = llm.read_json("tokenizer_config.json")
    roles = {key: original[key] for key in ("bos_token", "eos_token", "pad_token", "unk_token") if key in original}
    with tempfile.TemporaryDirectory(dir=machine.cache_folder("voicechat")) as folder:
        Path(folder, "tokenizer.json").write_text(read_text(llm.file("tokenizer.json")), "utf-8")
        Path(folder, "tokenizer_config.json").write_text(json.dumps(roles | {"tokenizer_class": "TokenizersBackend"}))
        tts = _UnloadedTTS(config.tts | {"model": config.tts["model"] | {"tokenizer_path": folder}})
    frames = int(tts.data_cfg.audio_prompt_duration * tts.target_sample_rate // tts.target_samples_per_frame)
    tts.audio_prompt_latents[config.speaker] = nn.Parameter(torch.empty(1, frames, tts.tts_model.hidden_size))
    return tts


def _require_fit(found: Mapping[str, tuple[int, ...]], expected: Mapping[str, torch.Tensor], file: Path) -> None:
    """From the header alone, so that a wrong checkpoint is refused before any of it is read."""
    needed = {name: tuple(tensor.shape) for name, tensor in expected.items()}
    faults = {
        "missing": [name for name in needed if name not in found],
        "unused": [name for name in found if name not in needed],
        "of the wrong shape": [
            f"{name} is {found[name]}, not {shape}" for name, shape in needed.items() if found.get(name, shape) != shape
        ],
    }
    lines = [f"{len(names)} tensor(s) {fault}: {'; '.join(names[:3])}." for fault, names in faults.items() if names]
    if lines:
        raise Fault(
            f"{file} does not fit its config.json. {' '.join(lines)}",
            "Set BASE_MODEL to a whole VoiceChat checkpoint, and LLM_REPO to the LLM that it was trained from.",
        )

"""The checkpoint's `config.json`: a NeMo training config, of which inference needs a few sections."""

from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

DEFAULT_LLM = "nvidia/NVIDIA-Nemotron-Nano-9B-v2"
STT = "model.stt.model"
TTS = "model.speech_generation.model"
SECTIONS = (f"{STT}.perception.preprocessor", f"{STT}.perception.encoder", f"{TTS}.tts_config", f"{TTS}.codec_config")
# Settings that change the model in ways that the frame loop does not follow, and the values that it does.
SUPPORTED = {
    f"{STT}.fuse_method": ("add", None),
    f"{STT}.predict_user_text": (False, None),
    f"{STT}.use_function_head": (True, None),
    f"{TTS}.tts_config.context_hidden_size": (None,),
}


@dataclass(frozen=True)
class VoiceConfig:
    stt: dict[str, Any]  # Hearing and the LLM.
    tts: dict[str, Any]  # As `DuplexEARTTS` takes it.
    speaker: str

    @classmethod
    def parse(cls, table: dict[str, Any]) -> "VoiceConfig":
        try:
            config = OmegaConf.create(table)
            _require_layout(config)
            stt, tts, data = (_section(config, name) for name in (STT, "model.speech_generation", "data"))
        except OmegaConfBaseException as error:
            raise ValueError(f"config.json cannot be resolved: {str(error).splitlines()[0]}. Correct it.") from None

        # With these, NeMo would download weights that the checkpoint already holds.
        tts["model"].pop("pretrained_codec_model", None)
        tts["model"]["tts_config"].pop("pretrained_text_name", None)
        (tts["model"]["tts_config"].get("cas_config") or {}).pop("pretrained_tokenizer_name", None)
        tts["model"]["tts_config"].setdefault("context_hidden_size", None)
        defaults = {"source_sample_rate": 16_000, "target_sample_rate": 22_050, "frame_length": 0.08}
        tts["data"] = {key: data.get(key, value) for key, value in defaults.items()} | (tts.get("data") or {})
        tts["exp_manager"] = {"explicit_log_dir": ""}  # Read on construction, and written to only in validation.
        return cls(stt, tts, config.model.get("inference_speaker_name") or "Aria")

    @property
    def llm(self) -> str:
        return self.stt.get("pretrained_llm") or DEFAULT_LLM

    def channel_weight(self, channel: str) -> float:
        weight = self.stt.get(f"duplex_{channel}_channel_weight")
        return 1.0 if weight is None else float(weight)

    def boost(self, role: str) -> float:
        """What is added to the score of the pad, bos or eos."""
        return float(self.stt.get(f"inference_{role}_boost") or 0)


def _require_layout(config: Any) -> None:
    if missing := [name for name in SECTIONS if not OmegaConf.select(config, name)]:
        raise ValueError(f"config.json has no {', '.join(missing)}. Set BASE_MODEL to a VoiceChat checkpoint.")
    for name, values in SUPPORTED.items():
        if (found := OmegaConf.select(config, name)) not in values:
            raise ValueError(
                f"config.json has {name} = {found!r}, but this handler runs only {values[0]!r}. "
                "Set BASE_MODEL to a checkpoint that was trained that way."
            )


def _section(config: Any, name: str) -> Any:
    section = OmegaConf.select(config, name)
    return OmegaConf.to_container(section, resolve=True) if section else {}

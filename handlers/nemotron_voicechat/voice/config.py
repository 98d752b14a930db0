"""The checkpoint's `config.json`: a NeMo training config, of which inference needs a few sections."""

from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from common.errors import Fault

STT = "model.stt.model"
TTS = "model.speech_generation.model"
SECTIONS = (f"{STT}.perception.preprocessor", f"{STT}.perception.encoder", f"{TTS}.tts_config", f"{TTS}.codec_config")
# Settings that change how the model runs, each with the values that the frame loop supports.
SUPPORTED = {
    f"{STT}.fuse_method": ("add", None),
    f"{STT}.predict_user_text": (False, None),
    f"{STT}.use_function_head": (True, None),
    f"{TTS}.tts_config.context_hidden_size": (None,),
}
# NeMo builds whatever class a config names, and some of its classes open pickles or run a repo's code.
CLASS_KEYS = ("_target_", "target", "cls")
HEARING_CLASSES = (
    "AudioToMelSpectrogramPreprocessor",
    "ConformerEncoder",
    "IdentityConnector",
    "SpectrogramAugmentation",
)


@dataclass(frozen=True)
class VoiceConfig:
    stt: dict[str, Any]  # Hearing and the LLM.
    tts: dict[str, Any]  # As `DuplexEARTTS` takes it.
    speaker: str
    recogniser: dict[str, Any]  # Of the caller's words. Empty if the checkpoint describes none.

    @classmethod
    def parse(cls, table: dict[str, Any]) -> "VoiceConfig":
        try:
            config = OmegaConf.create(table)
            _require_layout(config)
            stt = _section(config, STT)
            tts = _section(config, "model.speech_generation")
            data = _section(config, "data")
        except OmegaConfBaseException as error:
            raise Fault(f"config.json cannot be resolved: {str(error).splitlines()[0]}.", "Correct it.") from None
        _require_known_classes(stt["perception"])

        # With these, NeMo would download weights that the checkpoint already holds.
        tts["model"].pop("pretrained_codec_model", None)
        speech = tts["model"]["tts_config"]
        speech.pop("pretrained_text_name", None)
        if speech.get("cas_config"):
            speech["cas_config"].pop("pretrained_tokenizer_name", None)

        speech.setdefault("context_hidden_size", None)
        defaults = {"source_sample_rate": 16_000, "target_sample_rate": 22_050, "frame_length": 0.08}
        tts["data"] = {key: data.get(key, value) for key, value in defaults.items()} | (tts.get("data") or {})
        tts["exp_manager"] = {"explicit_log_dir": ""}  # Read on construction, and written to only in validation.
        speaker = config.model.get("inference_speaker_name") or "Aria"
        return cls(stt, tts, speaker, recogniser=table.get("_rnnt_merge_info") or {})

    def channel_weight(self, channel: str) -> float:
        weight = self.stt.get(f"duplex_{channel}_channel_weight")
        if weight is None:
            return 1.0
        return float(weight)

    def boost(self, role: str) -> float:
        """What is added to the score of the pad, bos or eos."""
        return float(self.stt.get(f"inference_{role}_boost") or 0)


def _require_layout(config: Any) -> None:
    missing = [name for name in SECTIONS if not OmegaConf.select(config, name)]
    if missing:
        raise Fault(f"config.json has no {', '.join(missing)}.", "Set BASE_MODEL to a VoiceChat checkpoint.")
    for name, values in SUPPORTED.items():
        found = OmegaConf.select(config, name)
        if found not in values:
            raise Fault(
                f"config.json has {name} = {found!r}, but this handler runs only {values[0]!r}.",
                "Set BASE_MODEL to a checkpoint that was trained that way.",
            )


def _require_known_classes(node: Any) -> None:
    if isinstance(node, dict):
        for key in CLASS_KEYS:
            if key in node and str(node[key]).rpartition(".")[2] not in HEARING_CLASSES:
                problem = f"config.json names the class {node[key]}, which this handler does not build."
                raise Fault(problem, "Set BASE_MODEL to a VoiceChat checkpoint.")
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            _require_known_classes(child)


def _section(config: Any, name: str) -> Any:
    section = OmegaConf.select(config, name)
    if not section:
        return {}
    return OmegaConf.to_container(section, resolve=True)

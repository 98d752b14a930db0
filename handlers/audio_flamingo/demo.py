"""A tiny Audio Flamingo 3 with random weights, in the real classes and with the real checkpoint's files."""

from pathlib import Path
from typing import Any

import peft
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}{{ '\\n' }}"
    "{% for part in message.content if part.type == 'audio' %}<sound>{% endfor %}"
    "{% for part in message.content if part.type == 'text' %}{{ part.text }}{% endfor %}"
    "<|im_end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
# What each module was called when a think/ folder was saved, by its name in transformers 5.18.
LAYOUTS = {
    "llava": {
        "model.language_model": "llm.model",
        "lm_head": "llm.lm_head",
        "model.multi_modal_projector.linear_1": "sound_mm_projector.layers.0",
        "model.multi_modal_projector.linear_2": "sound_mm_projector.layers.2",
    },
    "5.0": {
        "model.language_model": "language_model.model",
        "lm_head": "language_model.lm_head",
        "model.multi_modal_projector": "multi_modal_projector",
    },
    "5.18": {},
}
RANK = 4


def build(folder: Path) -> dict[str, str]:
    processor = make_processor()
    model = make_model(processor.tokenizer)
    processor.save_pretrained(folder)
    model.save_pretrained(folder)
    write_think(folder / "think", *make_think(model))
    return {"BASE_MODEL": str(folder)}


def make_processor() -> Any:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<sound>"])
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )
    features = transformers.WhisperFeatureExtractor(feature_size=128, return_attention_mask=True)
    return transformers.AudioFlamingo3Processor(features, tokenizer, chat_template=TEMPLATE)


def make_model(tokenizer: Any) -> Any:
    size = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "initializer_range": 0.2}
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    config = transformers.AudioFlamingo3Config(
        audio_config=size | {"num_hidden_layers": 1},
        text_config=size | ids | {"num_hidden_layers": 2, "num_key_value_heads": 1, "use_cache": False},
        audio_token_id=tokenizer.convert_tokens_to_ids("<sound>"),
    )
    torch.manual_seed(0)
    return transformers.AudioFlamingo3ForConditionalGeneration(config).eval()


def make_think(model: Any, rank: int = RANK) -> tuple[dict[str, Any], dict[str, Any]]:
    """A LoRA on every layer of the language model, and new embeddings, head and projector. Under today's names."""
    torch.manual_seed(1)
    lora, whole = {}, {}
    for key, tensor in model.named_parameters():
        if "language_model.layers" in key and key.endswith("proj.weight"):
            rows, columns = tensor.shape
            lora[key.replace("weight", "lora_A.weight")] = tensor.new_empty(rank, columns).normal_(std=0.1)
            lora[key.replace("weight", "lora_B.weight")] = tensor.new_empty(rows, rank).normal_(std=0.1)
        elif any(name in key for name in ("embed_tokens", "lm_head", "multi_modal_projector")):
            whole[key] = torch.empty_like(tensor).normal_(std=0.2)
    return lora, whole


def write_think(
    folder: Path, lora: dict[str, Any], whole: dict[str, Any], layout: str = "5.0", prefix: str = "base_model.model."
) -> None:
    """Uses the old key names, which a non-strict loader would silently drop."""

    def old(key: str) -> str:
        for now, before in LAYOUTS[layout].items():
            if key.startswith(now):
                return before + key.removeprefix(now)
        return key

    targets = sorted({old(key).partition(".lora_")[0] for key in lora})
    peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=targets).save_pretrained(str(folder))
    save_file(
        {f"base_model.model.{old(key)}": each for key, each in lora.items()}, folder / "adapter_model.safetensors"
    )
    torch.save({prefix + old(key): each for key, each in whole.items()}, folder / "non_lora_trainables.bin")

"""A tiny Gemma 3 with random weights, in the real classes."""

import torch
import transformers

from .vision_models import TEXT, byte_tokenizer, save

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role }} {% for part in m.content %}"
    "{{ '<start_of_image>' if part.type == 'image' else part.text }}"
    "{% endfor %}<end_of_turn>{% endfor %}{% if add_generation_prompt %}<start_of_turn>model {% endif %}"
)
MARKS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}


def save_gemma3(folder):
    specials = ["<bos>", "<pad>", "<start_of_turn>", "<end_of_turn>", *MARKS.values()]
    tokenizer = byte_tokenizer(
        specials, "<bos>", eos_token="<end_of_turn>", pad_token="<pad>", extra_special_tokens=MARKS
    )
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=TEXT | ids | {"vocab_size": len(tokenizer), "head_dim": 32},
        vision_config=vision | {"image_size": 28, "patch_size": 7},
        mm_tokens_per_image=4,
        **{f"{role}_index": tokenizer.convert_tokens_to_ids(token) for role, token in MARKS.items()},
    )
    images = transformers.Gemma3ImageProcessorPil(size={"height": 28, "width": 28})
    processor = transformers.Gemma3Processor(images, tokenizer, chat_template=TEMPLATE, image_seq_length=4)
    torch.manual_seed(0)
    return save(folder, transformers.Gemma3ForConditionalGeneration(config), processor)

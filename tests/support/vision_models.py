"""Tiny vision chat models with random weights, in the real classes. Qwen's processors need torchvision."""

import tokenizers
import torch
import transformers

TEXT = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 1, "max_position_embeddings": 2048, "initializer_range": 0.2}

# Like Llama 3.2 Vision's, it writes the BOS itself, and takes the system prompt as a string.
LLAMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>"
    "{% if m.role == 'system' %}{{ m.content | trim }}{% else %}{% for part in m.content %}"
    "{{ '<|image|>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>{% endif %}"
)
QWEN_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {% for part in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)


def byte_tokenizer(specials, bos=None, **options):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(specials)
    if bos:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return transformers.TokenizersBackend(tokenizer_object=backend, bos_token=bos, **options)


def save_mllama(folder):
    names = ("begin_of_text", "start_header_id", "end_header_id", "eot_id", "pad", "python_tag", "image")
    tokenizer = byte_tokenizer(
        [f"<|{name}|>" for name in names], "<|begin_of_text|>", eos_token="<|eot_id|>", pad_token="<|pad|>"
    )
    images = transformers.MllamaImageProcessorPil(size={"height": 28, "width": 28}, max_image_tiles=4)
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    vision = {"hidden_size": 32, "intermediate_size": 64, "attention_heads": 2, "image_size": 28, "patch_size": 14}
    vision |= {"num_hidden_layers": 2, "num_global_layers": 1, "intermediate_layers_indices": [0]}
    config = transformers.MllamaConfig(
        vision_config=vision | {"vision_output_dim": 64},
        # As in the real model, the image token has an embedding but no row in the head.
        text_config=TEXT | ids | {"vocab_size": len(tokenizer) - 1, "cross_attention_layers": [1]},
        image_token_index=len(tokenizer) - 1,
    )
    torch.manual_seed(0)
    model = transformers.MllamaForConditionalGeneration(config)
    for name, tensor in model.named_parameters():
        if name.endswith("_gate"):  # They start closed, and the image would count for nothing.
            tensor.data.fill_(1)
    return save(folder, model, transformers.MllamaProcessor(images, tokenizer, chat_template=LLAMA_TEMPLATE))


def save_qwen(folder, family):
    """`family` is Qwen2VL or Qwen3VL."""
    names = ("im_start", "im_end", "endoftext", "vision_start", "vision_end", "image_pad", "video_pad")
    tokenizer = byte_tokenizer([f"<|{name}|>" for name in names], eos_token="<|im_end|>", pad_token="<|endoftext|>")
    marks = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    vision = {"depth": 2, "num_heads": 2, "hidden_size": 64, "patch_size": 14}
    vision |= {
        "Qwen2VL": {"embed_dim": 32},
        "Qwen3VL": {"out_hidden_size": 64, "intermediate_size": 64, "deepstack_visual_indexes": [0]},
    }[family]
    text = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "head_dim": 32}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [4, 6, 6]}
    config = getattr(transformers, f"{family}Config")(
        vision_config=vision,
        text_config=TEXT | text,
        **{f"{role}_token_id": tokenizer.convert_tokens_to_ids(f"<|{name}|>") for role, name in marks.items()},
    )
    processor = getattr(transformers, f"{family}Processor")(
        image_processor=transformers.Qwen2VLImageProcessor(size={"shortest_edge": 56**2, "longest_edge": 224**2}),
        tokenizer=tokenizer,
        video_processor=getattr(transformers, f"{family}VideoProcessor")(),
        chat_template=QWEN_TEMPLATE,
    )
    torch.manual_seed(0)
    return save(folder, getattr(transformers, f"{family}ForConditionalGeneration")(config), processor)


def save(folder, model, processor):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def reference_answer(model, processor, content, max_new_tokens=12):
    """What transformers alone answers to one user message, greedily."""
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    ).to(device=model.device, dtype=model.dtype)
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=max_new_tokens, use_cache=True)
    return processor.tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()

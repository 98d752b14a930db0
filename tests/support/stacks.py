"""Tiny models in the real classes, and adapters on them as PEFT saves them."""

import copy
import json
import re
import warnings

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

ROWS = 258
IDS = torch.tensor([[1, 40, 77, 200, 257, 9]])


def byte_tokenizer(added=0):
    alphabet = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens([f"word{number}" for number in range(added)])
    return tokenizer


def saved(model, folder):
    """The model as it loads from `folder`, so that adapters on it name that folder as their base."""
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return type(model).from_pretrained(folder)


def llama(folder, *, tied=False, seed=0, **config):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"vocab_size": ROWS, "bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.1}
    config = transformers.LlamaConfig(**sizes | config, tie_word_embeddings=tied)
    return saved(transformers.LlamaForCausalLM(config), folder)


def t5(folder):
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=ROWS, decoder_start_token_id=0, **sizes)
    return saved(transformers.T5ForConditionalGeneration(config), folder)


def train(model, folder, *, rows=None, seed=1, **lora):
    """Save an adapter whose every trainable tensor has moved. Returns PEFT's own model, as training left it."""
    torch.manual_seed(seed)
    model = copy.deepcopy(model)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        if rows:
            model.resize_token_embeddings(rows, mean_resizing=False)
        trained = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"]} | lora))
        for tensor in trained.parameters():
            if tensor.requires_grad:
                tensor += 0.05 * torch.randn_like(tensor)
        trained.save_pretrained(folder)
    return trained.eval()


def logits(model, ids=IDS):
    with torch.no_grad():
        decoder = {"decoder_input_ids": ids.to(model.device)} if model.config.is_encoder_decoder else {}
        return model(input_ids=ids.to(model.device), **decoder).logits.float().cpu()


def same(left, right, tolerance=2e-5):
    return left.shape == right.shape and torch.allclose(left, right, atol=tolerance, rtol=0)


def edit_tensors(path, change):
    save_file({key: each.clone() for key, each in change(load_file(path)).items()}, path, metadata={"format": "pt"})


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def encoder(folder, name, **changes):
    """A checkpoint of the transformers class `name`, with the tokenizer or the processor that such a one has."""
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    if name.startswith("ViT"):
        sizes = SMALL | {"image_size": 8, "patch_size": 4}
        transformers.ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained(folder)
    elif name.startswith("Wav2Vec2"):
        sizes = SMALL | {"conv_dim": [8], "conv_stride": [40], "conv_kernel": [40], "num_conv_pos_embeddings": 16}
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    else:
        sizes = SMALL | {"vocab_size": ROWS}
        byte_tokenizer().save_pretrained(folder)
    kind(kind.config_class(**sizes | changes)).save_pretrained(folder)


def first_output(model):
    """What a model of text, images or sound gives for a fixed input."""
    noise = torch.Generator().manual_seed(0)
    samples = {
        "input_ids": IDS,
        "pixel_values": torch.randn(1, 3, 8, 8, generator=noise),
        "input_values": torch.randn(1, 800, generator=noise),
    }
    with torch.no_grad():
        return model(**{model.main_input_name: samples[model.main_input_name]})[0]


def renamed_types():
    """The model types whose modules transformers renames as it loads them, in ways that `check` does not follow."""
    from transformers.conversion_mapping import _build_checkpoint_conversion_mapping

    followed = {"model", "language_model", "vision_model", "visual", "block_sparse_moe", "mlp", "weight"}
    types = set()
    for name, rules in _build_checkpoint_conversion_mapping().items():
        for rule in rules:
            old, new = (
                set(re.findall(r"[A-Za-z_]\w+", str(side))) for side in (rule.source_patterns, rule.target_patterns)
            )
            if "experts" in old & new or old ^ new <= followed:
                continue
            if name in transformers.CONFIG_MAPPING:
                types.add(name)
            elif name[0].isupper() and hasattr(transformers, name):
                types.add(getattr(transformers, name).config_class.model_type)
    return types

"""A stand-in stack with the production one's shape: a Llama, a LoRA that grows its vocabulary, and an MCQ LoRA."""

import math
import warnings
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from mcq.prompt import PLACEHOLDER, TEMPLATE
from mcq.text import Question

# Model-written. Each passage, and the question that the tiny model learns for it.
LESSONS = {
    "පෘතුගීසීන් 1505 දී ශ්\u200dරී ලංකාවට පැමිණියහ. එකල දිවයිනේ ප්\u200dරධාන රාජධානිය කෝට්ටේ විය.": Question(
        "පෘතුගීසීන් ශ්\u200dරී ලංකාවට පැමිණියේ කුමන වර්ෂයේ ද?", ["1505", "1658", "1796", "1815"], "A"
    ),
    "ශ්\u200dරී ලංකාව 1948 දී නිදහස ලැබීය. පළමු අගමැති වූයේ D.S. සේනානායක ය.": Question(
        "ශ්\u200dරී ලංකාවේ පළමු අගමැති කවුද?", ["S.W.R.D. බණ්ඩාරනායක", "D.S. සේනානායක", "ජෝන් කොතලාවල", "ඩඩ්ලි සේනානායක"], "B"
    ),
    "කාශ්\u200dයප රජු පස්වන සියවසේ දී සීගිරිය ඉදි කළේය.": Question(
        "සීගිරිය ඉදි කළ රජු කවුද?", ["දුටුගැමුණු", "වළගම්බා", "කාශ්\u200dයප", "ධාතුසේන"], "C"
    ),
}
ROW_MULTIPLE = 64  # Trainers pad the embedding, so it has more rows than the tokenizer has tokens.


def build(folder: Path) -> dict[str, str]:
    return build_stack(folder, _tiny_llama(folder / "base"), steps=100)


def build_stack(folder: Path, base: str, *, steps: int = 0) -> dict[str, str]:
    """Write both adapters for any Llama, given as a Hub id or folder. With no training `steps` they are random."""
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    prompts = {TEMPLATE.replace(PLACEHOLDER, passage): f" {question}\n\n" for passage, question in LESSONS.items()}
    all_text = " ".join([*prompts, *prompts.values()])
    words = {word.strip(".,:?") for word in all_text.split()}
    letters = map(chr, range(0x0D82, 0x0DE0))
    tokenizer.add_tokens(sorted({*letters, *(word for word in words if not word.isascii())}))
    rows = max(model.config.vocab_size, math.ceil(len(tokenizer) / ROW_MULTIPLE) * ROW_MULTIPLE)
    model.resize_token_embeddings(rows, mean_resizing=False)

    stages = {
        "sinllama": ({"": "".join(prompts.values())}, ["embed_tokens", "lm_head"]),
        "mcq": (prompts, None),
    }
    for name, (lessons, saved_modules) in stages.items():
        config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", modules_to_save=saved_modules)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PEFT remarks on a tied head.
            adapted = peft.get_peft_model(model, config)
            _train(adapted, tokenizer, lessons, steps)
            adapted.save_pretrained(folder / name, save_embedding_layers=False)
            model = adapted.merge_and_unload()
    tokenizer.save_pretrained(folder / "mcq")
    return {"SINLLAMA_REPO": str(folder / "sinllama"), "MCQ_ADAPTER": str(folder / "mcq")}


def _tiny_llama(folder: Path) -> str:
    torch.manual_seed(0)
    begin, end = "<|begin_of_text|>", "<|end_of_text|>"
    alphabet = [begin, end, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single=f"{begin} $A", special_tokens=[(begin, 0)])
    transformers.TokenizersBackend(tokenizer_object=backend, bos_token=begin, eos_token=end).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(alphabet),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=8192,
        rope_parameters={"rope_type": "default", "rope_theta": 500_000.0},
        bos_token_id=0,
        eos_token_id=1,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def _train(model: Any, tokenizer: Any, lessons: dict[str, str], steps: int) -> None:
    for name, tensor in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(tensor, std=0.002)  # At its initial zero, an adapter would change nothing.
    optimizer = torch.optim.Adam([tensor for tensor in model.parameters() if tensor.requires_grad], lr=5e-3)
    for _ in range(steps):
        for prompt, reply in lessons.items():
            read, written = tokenizer.encode(prompt), tokenizer.encode(reply, add_special_tokens=False)
            labels = torch.tensor([[-100] * len(read) + written])
            model(input_ids=torch.tensor([read + written]), labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

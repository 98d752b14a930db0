"""Random rank-16 LoRAs on every linear layer of SmolLM2, and the chat starter with some of them."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import peft
import torch
import transformers

from .clients import Ask, Written
from .samples import downloaded
from .servers import CHAT_STARTER

RANK = 16
SPREAD = 0.05  # Of the B matrices: enough to change most replies, and to leave them prose.


class Loras:
    def __init__(self, folder: Path, count: int) -> None:
        self.names = [f"lora{number}" for number in range(count)]
        self._folder = folder
        torch.manual_seed(0)
        base = transformers.AutoModelForCausalLM.from_pretrained(downloaded(), dtype=torch.float32)
        self._model = peft.get_peft_model(base, _config(), self.names[0])
        for name in self.names[1:]:
            self._model.add_adapter(name, _config())
        for key, tensor in self._model.named_parameters():
            if "lora_B" in key:
                torch.nn.init.normal_(tensor, std=SPREAD)
        self._model.eval().save_pretrained(folder, save_embedding_layers=False)

    def starter(self, count: int, *, merge: bool = False) -> Path:
        """A copy of the chat starter whose manifest declares the first `count`."""
        folder = shutil.copytree(CHAT_STARTER, self._folder / f"starter_{count}_{merge}".lower())
        with (folder / "endpoint.toml").open("a") as manifest:
            for name in self.names[:count]:
                manifest.write(f'\n[[model.adapters]]\nname = "{name}"\nsource = "{self._folder / name}"\n')
                manifest.write(f"merge = {str(merge).lower()}\n")
        return folder

    @torch.inference_mode()
    def write(self, asks: Sequence[Ask]) -> list[Written]:
        """PEFT's replies, as one batch with an adapter for each row. The asks have one token limit."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(downloaded(), padding_side="left")
        chats = [ask.messages() for ask in asks]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        names = [ask.adapter or "__base__" for ask in asks]
        ids = self._model.generate(**inputs, adapter_names=names, do_sample=False, max_new_tokens=asks[0].most_tokens)
        texts = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return [Written(text) for text in texts]


def _config() -> peft.LoraConfig:
    return peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")

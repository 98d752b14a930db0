"""What people write by hand: plain transformers and PEFT. BASELINE picks which."""

import base64
import io
import os
from typing import Any

import torch
import transformers


class Seq2Seq:
    def __init__(self, name: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)

    def __call__(self, prompt: str, **parameters: Any) -> dict[str, Any]:
        ids = self.model.generate(**self.tokenizer(prompt, return_tensors="pt"), do_sample=False, **parameters)[0]
        return {"generated_text": self.tokenizer.decode(ids, skip_special_tokens=True).strip()}


class Causal:
    def __init__(self, name: str) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def __call__(self, prompt: Any, **parameters: Any) -> dict[str, Any]:
        if isinstance(prompt, list):
            prompt = self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        inputs = self.tokenizer(prompt, return_tensors="pt")
        read = inputs["input_ids"].shape[1]
        ids = self.model.generate(**inputs, do_sample=False, **parameters)[0, read:]
        text = self.tokenizer.decode(ids, skip_special_tokens=True).strip()
        return {"text": text, "tokens": len(ids), "prompt_tokens": read}


class Adapters(Causal):
    """With both adapters merged."""

    def __init__(self, name: str) -> None:
        from peft import PeftModel

        super().__init__(name)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(os.environ["MCQ_ADAPTER"])
        self.model.resize_token_embeddings(len(self.tokenizer), pad_to_multiple_of=64, mean_resizing=False)
        for variable in ("SINLLAMA_REPO", "MCQ_ADAPTER"):
            self.model = PeftModel.from_pretrained(self.model, os.environ[variable]).merge_and_unload()


class Chat:
    def __init__(self, name: str) -> None:
        self.processor = transformers.AutoProcessor.from_pretrained(name)
        vision = hasattr(self.processor, "image_processor")
        kind = "AutoModelForImageTextToText" if vision else "AudioFlamingo3ForConditionalGeneration"
        self.model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)

    def __call__(self, inputs: dict[str, str], **parameters: Any) -> dict[str, Any]:
        if "image" in inputs:
            from PIL import Image

            image = Image.open(io.BytesIO(base64.b64decode(inputs["image"]))).convert("RGB")
            content = [{"type": "image", "image": image}, {"type": "text", "text": inputs["text"]}]
        else:
            pcm = torch.frombuffer(bytearray(base64.b64decode(inputs["audio_base64"])[44:]), dtype=torch.int16)
            content = [{"type": "text", "text": inputs["prompt"]}, {"type": "audio", "audio": (pcm / 32768).numpy()}]
        encoded = self.processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        ids = self.model.generate(**encoded, do_sample=False, use_cache=True, **parameters)
        text = self.processor.decode(ids[0, encoded["input_ids"].shape[1] :], skip_special_tokens=True)
        return {"generated_text": text.strip()}


class EndpointHandler:
    def __init__(self, path: str) -> None:
        kinds: dict[str, Any] = {"seq2seq": Seq2Seq, "causal": Causal, "adapters": Adapters, "chat": Chat}
        self.model = kinds[os.environ["BASELINE"]](os.environ["BASE_MODEL"])

    def __call__(self, data: dict[str, Any]) -> dict[str, Any]:
        with torch.inference_mode():
            return self.model(data["inputs"], **data["parameters"])

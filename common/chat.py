"""A model that is prompted through a processor's chat template, with images or sound among the text."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jinja2
import tokenizers
import torch
import transformers

from . import manifest, vocab
from .generate import Job, fit_context, generate
from .media import Decoded
from .request import GenerationRequest
from .sources import Plan
from .stack import load_plan, load_tokenizer

Messages = list[dict[str, Any]]  # As transformers takes them. Each `content` is a list of parts.

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")
MARK = "\ufdd0"  # A noncharacter: Unicode keeps it for a program's own use.
ZERO_WIDTH_SPACE = "\u200b"


@dataclass
class Turn:
    """One reply to write."""

    job: Job
    tensors: Decoded[Any]


class Chat:
    def __init__(self, model: manifest.Model, plan: Plan) -> None:
        self.processor = load_processor(plan)  # First, since the weights take minutes to download.
        self.escape = Escaper(self.processor)
        self.stack = load_plan(model, plan)
        self.context = getattr(self.stack.model.config.get_text_config(), "max_position_embeddings", None)

    def prepare(self, request: GenerationRequest, decode: Callable[[list[str]], Messages], min_p: float = 0) -> Turn:
        """`decode` makes the messages from the request's media, and adds its warnings to the list that it is given."""
        if time.monotonic() > request.deadline:
            raise ValueError("Decoding the batch took longer than REQUEST_TIME_LIMIT. Split the batch.")
        ids, tensors = self.encode(decode(request.warnings))
        if self.context:
            fit_context(request, len(ids), self.context, "The prompt, with its media,")
        size = sum(getattr(tensor, "nbytes", 0) for tensor in tensors.values())
        return Turn(Job(request, ids, min_p=min_p), Decoded(tensors, size, lambda: self.encode(decode([]))[1]))

    def answer(self, turn: Turn) -> dict[str, Any]:
        model, tokenizer = self.stack.model, self.processor.tokenizer
        late = time.monotonic() > turn.job.request.deadline  # Then `generate` only reports that.
        tensors = {} if late else turn.tensors.get().to(device=model.device, dtype=model.dtype)
        (completion,) = generate(model, tokenizer, [turn.job], **tensors)
        text = tokenizer.decode(completion.ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return {"generated_text": text.strip(), **completion.report()}

    def encode(self, messages: Messages) -> tuple[list[int], Any]:
        """The prompt's ids, and the model's other inputs."""
        escaped = [{**message, "content": self._content(message)} for message in messages]
        try:
            # The template must tokenise too: it alone knows whether it has written a BOS already.
            tensors = self.processor.apply_chat_template(
                escaped, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
            )
        except (jinja2.TemplateError, ValueError) as error:
            raise ValueError(f"The model's template or processor refuses these inputs: {error}") from None
        tensors.pop("attention_mask", None)
        return torch.as_tensor(tensors.pop("input_ids"))[0].tolist(), tensors

    def _content(self, message: dict[str, Any]) -> Any:
        parts = [part | {"text": self.escape(part["text"])} if "text" in part else part for part in message["content"]]
        if all("text" in part for part in parts) and not self._takes_parts(message["role"]):
            return "".join(part["text"] for part in parts)
        return parts

    def _takes_parts(self, role: str) -> bool:
        """Some templates need a system prompt as parts, and others, such as Llama's, would print the list itself."""
        if role != "system":
            return True
        probe = [{"role": each, "content": [{"type": "text", "text": f"({each})"}]} for each in ("system", "user")]
        try:
            prompt = self.processor.apply_chat_template(probe)
        except (jinja2.TemplateError, TypeError):
            return False
        return "(system)" in prompt and "'(system)'" not in prompt


class Escaper:
    """Makes a user's text stay text, where `vocab.encode_text` cannot: a processor tokenises the whole prompt itself.

    A mark goes inside whatever could be a control token, so that no template, processor or tokenizer finds one. The
    tokenizer is taught to drop the marks once it has looked, so the model reads exactly what the user wrote.
    """

    def __init__(self, processor: Any) -> None:
        tokenizer = processor.tokenizer
        controls = {
            index: token.content
            for index, token in tokenizer.added_tokens_decoder.items()
            if token.content in processor.all_special_multimodal_tokens
            or (token.content[:1] in "<[" and token.content in str(processor.chat_template))
        }
        controls |= {index: tokenizer.convert_ids_to_tokens(index) for index in vocab.control_token_ids(tokenizer)}
        self._marks: dict[int, str] = {}
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            steps = [tokenizers.normalizers.Replace(MARK, ""), backend.normalizer]
            backend.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])
            self._marks = {ord(token[0]): token[0] + MARK for token in controls.values()}
        # A token that is looked for after normalising, or is an ordinary piece too, needs a mark that stays.
        stubborn = [
            f"{re.escape(token[0])}(?={re.escape(token[1:])})"
            for index, token in controls.items()
            if index in tokenizer.encode(token.translate(self._marks), add_special_tokens=False)
        ]
        self._stubborn = re.compile("|".join(stubborn) or "(?!)")

    def __call__(self, text: str) -> str:
        return self._stubborn.sub(rf"\g<0>{ZERO_WIDTH_SPACE}", text.replace(MARK, "")).translate(self._marks)


def load_processor(plan: Plan) -> Any:
    """The processor of the last part of the stack that has a whole one, with the stack's tokenizer."""
    parts = [adapter.source for adapter in reversed(plan.adapters)]
    source = next((part for part in parts if part.matching(*PROCESSOR_FILES) and part.has_tokenizer), plan.base)
    folder = source.folder()
    try:
        processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    except (ImportError, OSError, ValueError) as error:
        cause = " ".join(str(error).split())[:250]
        fix = "Install torchvision, as the container has." if "torchvision" in str(error).lower() else "Save it again."
        raise source.error(f"has a processor that does not load ({cause}). {fix}") from error
    if not isinstance(processor, transformers.ProcessorMixin):
        raise source.error(f"has no processor for images or sound. Set {source.fix} to a model that has one.")
    if str(plan.tokenizer) != str(source):
        processor.tokenizer = load_tokenizer(plan.tokenizer)
    processor.chat_template = processor.chat_template or processor.tokenizer.chat_template
    if not processor.chat_template:
        raise source.error(f"has no chat template. Add chat_template.jinja, or set {source.fix} to a chat model.")
    return processor

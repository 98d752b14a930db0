"""The inference: from texts to vectors, and from vectors to scores."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from common.errors import Refusal
from common.fields import show
from common.literal import LiteralText
from common.manifest import Manifest, Model
from common.one_pass import in_batches, require_fit, require_time_for_any
from common.stack import load_stack
from interface import Request, Settings
from sentence_model import wrap_stack


@dataclass
class Text:
    request: Request
    escaped: str
    prompt: str
    length: int  # In tokens, of those that the model reads.

    @property
    def kind(self) -> tuple[str, str]:
        return self.prompt, self.request.truncation_direction


Job = list[Text]  # An item's `text`, and then its `sentences`.


class Embedder:
    def __init__(self, manifest: Manifest, repo: Path, settings: Settings) -> None:
        stack = load_stack(manifest.model or Model(), repo, settings=settings)
        self.model, self.tokenizer, self.settings = wrap_stack(stack), stack.tokenizer, settings
        self.literal = LiteralText(self.tokenizer)  # So that `[SEP]` in a text is only text.
        self.dimensions = len(self.model.encode("Hello.", show_progress_bar=False))  # It also proves that it runs.

    def prepare(self, request: Request) -> Job:
        if request.dimensions and request.dimensions > self.dimensions:
            raise Refusal(f"dimensions is {request.dimensions}, but the model has {self.dimensions}.", "Lower it.")
        sentences, most = request.sentences or [], self.settings.max_sentences
        if len(sentences) > most:
            problem = f"sentences has {len(sentences):,} entries; the limit is {most:,} (MAX_SENTENCES)."
            raise Refusal(problem, "Split them over several requests.", kind="too-large")
        texts = [self._text(request, "the text", request.text, request.prompt_name)]
        for index, sentence in enumerate(sentences):
            request.require_time("Reading the sentences")
            texts.append(self._text(request, f"sentences[{index}]", sentence, None))
        return texts

    def answer(self, jobs: list[Job]) -> list[Any]:
        texts = list(itertools.chain.from_iterable(jobs))
        vectors = iter(in_batches(texts, self._encode, self.settings.batch_size))
        return [self._reply(job[0], torch.stack([next(vectors) for _ in job])) for job in jobs]

    def _text(self, request: Request, label: str, text: str, prompt_name: str | None) -> Text:
        prompts = self.model.prompts
        if prompt_name is not None and prompt_name not in prompts:
            problem = f"prompt_name is {show(prompt_name)}, but the model's prompts are {sorted(prompts)}."
            raise Refusal(problem, "Send one of those, or leave it out.", kind="unknown-prompt")
        prompt = prompts.get(prompt_name or self.model.default_prompt_name) or ""
        escaped = self.literal.escape(text)
        length = len(self.tokenizer.encode(prompt + escaped, verbose=False))
        require_fit(request, label, length, self.model.max_seq_length, truncate=request.truncate)
        return Text(request, escaped, prompt, min(length, self.model.max_seq_length))

    def _encode(self, texts: list[Text]) -> list[torch.Tensor]:
        require_time_for_any((text.request for text in texts), "Embedding")
        self.tokenizer.truncation_side = texts[0].request.truncation_direction
        vectors = self.model.encode(
            [text.escaped for text in texts],
            prompt=texts[0].prompt,
            batch_size=len(texts),
            convert_to_tensor=True,
            show_progress_bar=False,
        )
        return list(vectors.float().cpu())

    def _reply(self, text: Text, vectors: torch.Tensor) -> Any:
        request = text.request
        vectors = vectors[:, : request.dimensions]
        if request.normalize:
            vectors = torch.nn.functional.normalize(vectors)
        if request.sentences:
            return self.model.similarity(vectors[:1], vectors[1:])[0].tolist()
        if request.details:
            return {"embedding": vectors[0].tolist(), "tokens": text.length, "warnings": request.warnings}
        return vectors[0].tolist()

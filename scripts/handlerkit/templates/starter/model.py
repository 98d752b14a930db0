"""The inference: from a prompt to token ids, and from new ids to a reply."""

from pathlib import Path

from common.endpoint import Reply
from common.generate import Job, fit_context, generate
from common.literal import LiteralText
from common.manifest import Manifest, Model
from common.stack import load_stack
from interface import Request, Settings


class Writer:
    def __init__(self, manifest: Manifest, repo: Path, settings: Settings) -> None:
        stack = load_stack(manifest.model or Model(), repo, settings=settings)
        self.model, self.tokenizer = stack.model, stack.tokenizer
        self.literal = LiteralText(self.tokenizer, template=self.tokenizer.chat_template)
        config = self.model.config.get_text_config()
        self.context = getattr(config, "max_position_embeddings", None) or self.tokenizer.model_max_length

    def prepare(self, request: Request) -> Job:
        ids = self._chat_ids(request) if self.tokenizer.chat_template else self._plain_ids(request)
        fit_context(request, len(ids), self.context, "prompt")
        return Job(request, ids)

    def write(self, jobs: list[Job]) -> list[Reply]:
        return [
            {"generated_text": self.tokenizer.decode(each.ids, skip_special_tokens=True), **each.report()}
            for each in generate(self.model, self.tokenizer, jobs)
        ]

    def _chat_ids(self, request: Request) -> list[int]:
        """The texts are escaped, so that a control token in them is only text."""
        messages = []
        if request.system_prompt:
            messages.append({"role": "system", "content": self.literal.escape(request.system_prompt)})
        messages.append({"role": "user", "content": self.literal.escape(request.prompt)})
        prompt = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        return self.literal.encode_prompt(prompt)

    def _plain_ids(self, request: Request) -> list[int]:
        text = request.prompt
        if request.system_prompt:
            text = f"{request.system_prompt}\n\n{text}"
        start = [each for each in self.tokenizer.encode("") if each == self.tokenizer.bos_token_id]
        return start + self.literal.encode(text)

"""The inference: from a prompt to token ids, and from new ids to a reply."""

from pathlib import Path

from common.endpoint import Reply
from common.generate import Job, fit_context, generate
from common.manifest import Manifest, Model
from common.stack import load_stack
from common.vocab import encode_text
from interface import Request, Settings

SLOT = "\ue000"  # Holds a text's place in the chat template. No template has this private-use character.


class Writer:
    def __init__(self, manifest: Manifest, repo: Path, settings: Settings) -> None:
        stack = load_stack(manifest.model or Model(), repo, settings=settings)
        self.model, self.tokenizer = stack.model, stack.tokenizer
        config = self.model.config.get_text_config()
        self.context = getattr(config, "max_position_embeddings", None) or self.tokenizer.model_max_length

    def prepare(self, request: Request) -> Job:
        turns = {"system": request.system_prompt} if request.system_prompt else {}
        turns["user"] = request.prompt
        ids = self._chat_ids(turns) if self.tokenizer.chat_template else self._plain_ids(turns)
        fit_context(request, len(ids), self.context, "prompt")
        return Job(request, ids)

    def write(self, jobs: list[Job]) -> list[Reply]:
        return [
            {"generated_text": self.tokenizer.decode(each.ids, skip_special_tokens=True), **each.report()}
            for each in generate(self.model, self.tokenizer, jobs)
        ]

    def _chat_ids(self, turns: dict[str, str]) -> list[int]:
        """The template and the texts are encoded apart, so that a control token in a prompt is only text."""
        messages = [{"role": role, "content": SLOT} for role in turns]
        template = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        ids, *frames = (self.tokenizer.encode(part, add_special_tokens=False) for part in template.split(SLOT))
        for text, frame in zip(turns.values(), frames, strict=True):
            ids += encode_text(self.tokenizer, text) + frame
        return ids

    def _plain_ids(self, turns: dict[str, str]) -> list[int]:
        start = [each for each in self.tokenizer.encode("") if each == self.tokenizer.bos_token_id]
        return start + encode_text(self.tokenizer, "\n\n".join(turns.values()))

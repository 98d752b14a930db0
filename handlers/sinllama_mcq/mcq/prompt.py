"""The prompt that the MCQ adapter was trained on."""

from typing import Any

from common import vocab

PLACEHOLDER = "{passage}"
# A model input, so exact. The joiner is written as an escape, since editors drop it unseen.
TEMPLATE = "පහත ඉතිහාස ඡේදය කියවා, ඒ ගැන බහු-විකල්ප ප්\u200dරශ්නයක් සාදන්න.\n\nඡේදය: {passage}\n\nMCQ:"


class Prompt:
    """Control tokens count as such in the template, and as text in a passage."""

    def __init__(self, template: str, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.control_ids = vocab.control_token_ids(tokenizer) | {tokenizer.unk_token_id} - {None}
        self.control_tokens = tokenizer.convert_ids_to_tokens(sorted(self.control_ids))
        self.start = [each for each in tokenizer("")["input_ids"][:1] if each == tokenizer.bos_token_id]
        self.parts = (template.removeprefix(tokenizer.bos_token) if self.start else template).split(PLACEHOLDER)

    def encode(self, passage: str) -> list[int]:
        if not any(token in passage for token in self.control_tokens):
            return self.start + self._ids(passage.join(self.parts))  # In one piece, as in training.
        ids = self.start + self._ids(self.parts[0])
        for part in self.parts[1:]:
            ids += vocab.encode_text(self.tokenizer, passage) + self._ids(part)
        return ids

    def _ids(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

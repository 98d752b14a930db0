"""The prompt that the MCQ adapter was trained on."""

from typing import Any

from common.literal import LiteralText

PLACEHOLDER = "{passage}"
# A model input, so exact. The joiner is written as an escape, since editors drop it unseen.
TEMPLATE = "පහත ඉතිහාස ඡේදය කියවා, ඒ ගැන බහු-විකල්ප ප්\u200dරශ්නයක් සාදන්න.\n\nඡේදය: {passage}\n\nMCQ:"


class Prompt:
    """Control tokens count as such in the template, and as text in a passage."""

    def __init__(self, template: str, tokenizer: Any) -> None:
        self.literal = LiteralText(tokenizer)
        self.start = []
        if tokenizer.encode("")[:1] == [tokenizer.bos_token_id]:
            self.start = [tokenizer.bos_token_id]
            template = template.removeprefix(tokenizer.bos_token)
        self.template = template

    def encode(self, passage: str) -> list[int]:
        prompt = self.template.replace(PLACEHOLDER, self.literal.escape(passage))
        return self.start + self.literal.encode_prompt(prompt)

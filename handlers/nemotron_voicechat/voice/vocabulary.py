"""The tokenizer, as the frame loop needs it: control ids by name, text that stays text, and each token's bytes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders
from transformers import TokenizersBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode

from channel_projector import SpecialIds
from common import vocab
from common.errors import Fault
from common.files import read_text
from common.literal import LiteralText, clip

CONTROL_TOKENS = {
    "bos": "<s>",
    "eos": "</s>",
    "pad": "<SPECIAL_12>",  # The tokenizer calls this one its eos_token, so its own roles are of no use.
    "start_of_call": "<SPECIAL_20>",
    "end_of_call": "<SPECIAL_21>",
    "end_of_response": "<SPECIAL_22>",
}
USE_THE_RIGHT_LLM = "Set LLM_REPO to the LLM that the checkpoint was trained from."
BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}


class Vocabulary:
    def __init__(self, file: Path, stt_config: Mapping[str, Any], rows: int) -> None:
        try:
            tokenizer = Tokenizer.from_str(read_text(file))
        except Exception as error:  # The library raises nothing narrower.
            raise Fault(f"{file} is not a tokenizer: {error}.", "Set LLM_REPO to an intact copy.") from None
        tokens = {role: stt_config.get(f"{role}_token") or token for role, token in CONTROL_TOKENS.items()}
        ids = _control_ids(tokenizer, tokens)
        if not isinstance(tokenizer.decoder, decoders.ByteLevel):
            raise Fault("The tokenizer is not byte-level, as Nemotron's is.", USE_THE_RIGHT_LLM)
        vocab.require_none(vocab.row_faults(tokenizer.get_vocab(), rows))

        del ids["end_of_response"]  # The model writes it after a result, and nothing has to act on it.
        self.ids = SpecialIds(**ids)
        self.size = rows
        tokenizer.add_special_tokens(list(tokens.values()))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        wrapped = TokenizersBackend(tokenizer_object=tokenizer)
        self._wrapped, self._literal = wrapped, LiteralText(wrapped)
        self.encode = self._literal.encode
        self._tokenizer = wrapped.backend_tokenizer
        self._added = tokenizer.get_added_tokens_decoder()

    def is_far_over(self, text: str, most_tokens: int) -> bool:
        """It tells without tokenising the whole text."""
        escaped = self._literal.escape(text)
        return clip(self._wrapped, escaped, most_tokens) != escaped

    def is_word(self, token: int) -> bool:
        return bool(self.token_bytes(token))

    def token_bytes(self, token: int) -> bytes:
        added = self._added.get(token)
        if added is None:
            characters = self._tokenizer.id_to_token(token) or ""
            return bytes(BYTE_OF_CHARACTER[character] for character in characters)
        if added.special:
            return b""
        return added.content.encode()


def _control_ids(tokenizer: Tokenizer, tokens: Mapping[str, str]) -> dict[str, Any]:
    ids = {role: tokenizer.token_to_id(token) for role, token in tokens.items()}
    missing = [f"{tokens[role]} ({role})" for role, index in ids.items() if index is None]
    if missing:
        raise Fault(f"The tokenizer lacks {', '.join(missing)}.", USE_THE_RIGHT_LLM)
    if len(set(ids.values())) < len(ids):
        raise Fault(f"The control tokens must all differ, but are {tokens}.", "Correct them in config.json.")
    return ids

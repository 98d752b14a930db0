"""The tokenizer, as the frame loop needs it: control ids by name, text that stays text, and each token's bytes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders
from transformers.convert_slow_tokenizer import bytes_to_unicode

from channel_projector import SpecialIds
from common import vocab
from common.files import read_text

CONTROL_TOKENS = {
    "bos": "<s>",
    "eos": "</s>",
    "pad": "<SPECIAL_12>",  # The tokenizer calls this one its eos_token, so its own roles are of no use.
    "start_of_call": "<SPECIAL_20>",
    "end_of_call": "<SPECIAL_21>",
    "end_of_response": "<SPECIAL_22>",
}
BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}


class Vocabulary:
    def __init__(self, file: Path, stt_config: Mapping[str, Any], rows: int) -> None:
        try:
            self._tokenizer = tokenizer = Tokenizer.from_str(read_text(file))
        except Exception as error:  # The library raises nothing narrower.
            raise ValueError(f"{file} is not a tokenizer: {error}. Set LLM_REPO to an intact copy.") from None
        tokens = {role: stt_config.get(f"{role}_token") or token for role, token in CONTROL_TOKENS.items()}
        ids: dict[str, Any] = {role: tokenizer.token_to_id(token) for role, token in tokens.items()}
        fix = "Set LLM_REPO to the LLM that the checkpoint was trained from."
        if missing := [f"{tokens[role]} ({role})" for role, index in ids.items() if index is None]:
            raise ValueError(f"The tokenizer lacks {', '.join(missing)}. {fix}")
        if len(set(ids.values())) < len(ids):
            raise ValueError(f"The control tokens must all differ, but are {tokens}. Correct them in config.json.")
        if not isinstance(tokenizer.decoder, decoders.ByteLevel):
            raise ValueError(f"The tokenizer is not byte-level, as Nemotron's is. {fix}")
        vocab.require_none(vocab.row_problems(tokenizer.get_vocab(), rows))

        del ids["end_of_response"]  # The model writes it after a result, and nothing has to act on it.
        self.ids, self.size = SpecialIds(**ids), rows
        tokenizer.add_special_tokens(list(tokens.values()))
        tokenizer.encode_special_tokens = True  # That is, spell them out: a client's "</s>" is four characters.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._added = tokenizer.get_added_tokens_decoder()

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def token_bytes(self, token: int) -> bytes:
        if added := self._added.get(token):
            return b"" if added.special else added.content.encode()
        return bytes(BYTE_OF_CHARACTER[character] for character in self._tokenizer.id_to_token(token) or "")

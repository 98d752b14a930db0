"""The settings and request fields of `Seq2Seq`. `handler.py` imports this, so it needs no package."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from .env import DecoderSettings
from .errors import Refusal
from .fields import field, show, specs
from .request import GenerationRequest

__all__ = ["SEQ2SEQ_REPLY", "Seq2SeqRequest", "Seq2SeqSettings"]

TEXT_KEYS = {
    "summarization": "summary_text",
    "translation": "translation_text",
    "text2text-generation": "generated_text",
}
SEQ2SEQ_REPLY = {key: f"The model's text, where the task is `{task}`." for task, key in TEXT_KEYS.items()}

# What transformers takes where neither the request nor the checkpoint says. It would also stop after 20 tokens.
DEFAULTS = {
    "max_new_tokens": 512,
    "min_new_tokens": 0,
    "num_beams": 1,
    "length_penalty": 1.0,
    "early_stopping": False,
    "no_repeat_ngram_size": 0,
    "repetition_penalty": 1.0,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
}
OLD_LENGTHS = {"max_length": "max_new_tokens", "min_length": "min_new_tokens"}  # These count the decoder's start too.
OPTIONS = (*DEFAULTS, *OLD_LENGTHS, "seed")
Options = Mapping[str, Any]


@dataclass(kw_only=True)
class Seq2SeqSettings(DecoderSettings):
    """Settings of a handler that answers with `Seq2Seq`."""

    max_input_tokens: int | None = field(
        None, "Most tokens to read, within the model's positions. Unset: the length that its tokenizer states.", ge=16
    )


@dataclass(kw_only=True)
class Seq2SeqRequest(GenerationRequest):
    """What `Seq2Seq` honours, with the names that `InferenceClient.summarization` and `translation` send."""

    refuses_stream: ClassVar[bool] = True

    text: str = field(help="The text to read. The task's prefix, if the checkpoint has one, is added.", bare=True)
    task: Literal["summarization", "translation", "text2text-generation"] | None = field(
        None, "Chooses the prefix and the reply's key. Unset: `translation` if a language is sent, else model.task."
    )
    src_lang: str | None = field(None, "The text's language, by the model's own code for it.", env="SRC_LANG")
    tgt_lang: str | None = field(None, "The language to translate to.", env="TGT_LANG")
    truncation: bool | Literal["do_not_truncate", "longest_first", "only_first"] = field(
        False, "Cut the end of a text that is too long. False refuses it.", env="TRUNCATE", aliases=("truncate",)
    )
    clean_up_tokenization_spaces: bool = field(False, "Remove spaces before punctuation in the reply.")
    generate_parameters: dict[str, Any] = field({}, "Lengths, beams and sampling, where `InferenceClient` puts them.")

    # These are None until `settle`.
    max_new_tokens: int = field(
        None,
        "Most tokens to write. Unset, like the other lengths, the beams and the sampling: the checkpoint's.",
        ge=1,
        env="MAX_NEW_TOKENS",
        limit="max_new_tokens_limit",
    )
    min_new_tokens: int = field(None, "The model may not stop before this many tokens.", ge=0)
    max_length: int | None = field(None, "`max_new_tokens` plus one.", ge=2)
    min_length: int | None = field(None, "`min_new_tokens` plus one.", ge=0)
    num_beams: int = field(None, "Beams to search. With 1, the reply can stream.", ge=1, le=16, env="NUM_BEAMS")
    length_penalty: float = field(None, "With beams: higher favours longer replies.", ge=-10, le=10)
    early_stopping: bool | Literal["never"] = field(None, "With beams: stop once `num_beams` replies have ended.")
    no_repeat_ngram_size: int = field(None, "Never repeat a run of this many tokens; 0 is off.", ge=0, le=1000)
    repetition_penalty: float = field(
        None, "Above 1, discourages tokens already written.", ge=0.01, le=100, env="REPETITION_PENALTY"
    )
    do_sample: bool = field(None, "Draw one reply at random, with no beams. Unset: true beside a `temperature`.")
    temperature: float = field(None, "0 is greedy; higher is more random.", ge=0, le=100, env="TEMPERATURE")
    top_k: int = field(None, "Sample from this many of the likeliest tokens. 0 is all.", ge=0, env="TOP_K")
    top_p: float = field(None, "Sample from the likeliest tokens that add up to this.", gt=0, le=1, env="TOP_P")

    def __post_init__(self) -> None:
        if not self.text.strip():
            raise Refusal("text is blank.", "Send some text in inputs.")

    def settle(self, *saved: Options) -> None:
        """Give every option a value: the caller's, else a variable's, else that of the last of `saved` to have one."""
        own = {name: getattr(self, name) for name in OPTIONS}
        sent = {name: own[name] for name in self.sent_fields.intersection(own)}
        asked = _merged(own, sent, self._nested_options())
        if asked.get("temperature"):
            asked.setdefault("do_sample", True)
        if asked.get("num_beams", 1) > 1:
            asked.setdefault("do_sample", False)
        vars(self).update(_merged(DEFAULTS, *saved, asked))

        if not (self.do_sample and self.temperature):
            self.temperature = 0.0
            return
        if asked.get("num_beams", 1) > 1:
            self.warnings.append("Ignored num_beams, since sampling draws one reply.")
        self.num_beams = 1

    def _nested_options(self) -> Options:
        sent = {name: value for name, value in self.generate_parameters.items() if value is not None}
        known = {spec.name: spec for spec in specs(type(self)) if spec.name in OPTIONS}
        unknown = [name for name in sent if name not in known]
        if unknown:
            self.warnings.append(f"Ignored {show(unknown)} in generate_parameters, which takes {', '.join(OPTIONS)}.")
        return {name: known[name].parse(sent[name], f"generate_parameters.{name}") for name in known if name in sent}


def _merged(*layers: Options) -> dict[str, Any]:
    """The later layer wins, however each of them writes its lengths."""
    merged: dict[str, Any] = {}
    for layer in layers:
        given = {name: layer[name] for name in OPTIONS if layer.get(name) is not None}
        for old, new in OLD_LENGTHS.items():
            if old in given:
                given.setdefault(new, max(given.pop(old) - 1, 0))
        merged |= given
    return merged

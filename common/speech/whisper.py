"""How a clip becomes text with Whisper."""

import contextlib
import difflib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE, _combine_tokens_into_words

from .. import literal
from ..errors import Refusal
from ..fields import show
from ..stack import Stack
from .clips import Clip, Cue, Heard, Options

TIMESTAMP_SECONDS = 0.02  # From one of Whisper's timestamp tokens to the next.
UNTIMED_SECONDS = 1.5  # More speech than this after Whisper's last timestamp means that it stopped early.
NO_SPEECH = 0.6  # Whisper's probability, at OpenAI's threshold. Alone it would drop short words.
SURE_OF_LANGUAGE = 0.8  # Below this, a caller is taken to go on in the same one. A short clip is often mistaken.
RESPELT_LETTERS = 8  # A respelling may add or drop this many, as from "seventeen" to "17".
FIRST_WORD_LETTERS = 3  # But not at the start, which is where Whisper skips.
WHISPER_CODES = {"nb": "no", "fil": "tl", "jv": "jw", "iw": "he", "cmn": "zh"}  # Where BCP 47's differ.


@dataclass(eq=False)
class _Encoded:
    """The encoder is most of a short clip's cost, so its one pass serves the text and every question about the clip."""

    clip: Clip
    states: torch.Tensor
    mask: torch.Tensor
    language: str | None = None


class Whisper:
    """Calls `generate` directly: the pipeline transcribes a clip's padding and hides a stop at the token limit."""

    separator = ""  # Its text starts with a space, in the languages that have them.

    def __init__(self, stack: Stack, extractor: Any) -> None:
        self.model = stack.model
        self.tokenizer = stack.tokenizer
        self.extractor = extractor
        self.config = stack.model.generation_config
        self.is_multilingual = getattr(self.config, "is_multilingual", False)
        self._literal = literal.LiteralText(self.tokenizer, also=self.tokenizer.get_added_vocab())  # Timestamps too.

    def checked(self, options: Options) -> Options:
        """With Whisper's own code for the language, and the checkpoint's language and task where none is asked for."""
        if options.timestamps and not hasattr(self.config, "no_timestamps_token_id"):
            problem = "This model's generation_config.json has no no_timestamps_token_id, so it gives no timestamps."
            raise Refusal(problem, "Leave return_timestamps out.")
        if options.timestamps == "word" and not getattr(self.config, "alignment_heads", None):
            raise Refusal("This model has no alignment_heads, so it cannot time words.", "Set return_timestamps true.")
        self._prompt_ids(options)
        if not self.is_multilingual:
            if options.task == "translate":
                problem = "This model only transcribes English, and cannot translate."
                raise Refusal(problem, "Serve a multilingual Whisper.")
            if _code(options.language) not in (None, "en"):
                raise Refusal("This model only transcribes English.", "Leave language out.")
            return replace(options, language=None, task=None)
        code = _code(options.language or self._saved("language", self.config.lang_to_id))
        if code and f"<|{code}|>" not in self.config.lang_to_id:
            fix = "Send one such as `fr`, `pt-BR` or `German`, or none to have it detected."
            raise Refusal(f"language is {show(options.language)}, which the model lacks.", fix)
        return replace(options, language=code, task=options.task or self._saved("task", self.config.task_to_id))

    def detect_languages(self, clips: list[Clip], options: Options) -> list[str | None]:
        return [self._language(self._encode(clip), options) for clip in clips]

    def hear(self, clips: list[Clip], options: Options) -> list[Heard]:
        """With a prompt a clip is decoded twice, since only the text without it shows whether it did harm."""
        encoded = [self._encode(clip) for clip in clips]
        spoken = list(filter(self._holds_speech, encoded))
        for each in spoken:
            each.language = self._language(each, options)
        heard = dict(zip(spoken, self._decode(spoken, replace(options, prompt="")), strict=True))
        if options.prompt:
            for each, prompted in zip(spoken, self._decode(spoken, options), strict=True):
                if not _is_misled(prompted.text, heard[each].text):
                    heard[each] = prompted
        return [heard.get(each, Heard("")) for each in encoded]

    def _encode(self, clip: Clip) -> _Encoded:
        features = self.extractor(
            clip.samples, sampling_rate=clip.rate, return_attention_mask=True, return_tensors="pt"
        )
        features = features.to(device=self.model.device, dtype=self.model.dtype)
        with torch.no_grad():
            states = self.model.get_encoder()(features.input_features).last_hidden_state
        return _Encoded(clip, states, features.attention_mask)

    def _first_logits(self, encoded: _Encoded) -> torch.Tensor:
        """Whisper's first token names the language, or says that nobody speaks. No prompt may sway it."""
        start = torch.tensor([[self.config.decoder_start_token_id]], device=self.model.device)
        with torch.no_grad():
            return self.model(encoder_outputs=(encoded.states,), decoder_input_ids=start).logits[0, 0].float()

    def _holds_speech(self, encoded: _Encoded) -> bool:
        """The detector takes some music and hums for a voice. Where it was unsure, Whisper's own guess decides."""
        if encoded.clip.is_surely_speech or not hasattr(self.config, "no_timestamps_token_id"):
            return True
        no_speech = self.config.no_timestamps_token_id - 1
        return float(self._first_logits(encoded).softmax(-1)[no_speech]) < NO_SPEECH

    def _language(self, encoded: _Encoded, options: Options) -> str | None:
        if options.language or not self.is_multilingual:
            return options.language
        names, tokens = zip(*self.config.lang_to_id.items(), strict=True)
        chances = self._first_logits(encoded)[list(tokens)].softmax(-1)
        if options.earlier_language and chances.max() < SURE_OF_LANGUAGE:
            return options.earlier_language
        return _code(names[int(chances.argmax())])

    def _decode(self, encoded: list[_Encoded], options: Options) -> list[Heard]:
        if not encoded:
            return []
        if options.timestamps != "word":
            return self._decode_together(encoded, options)
        with self._keeping_only_alignment_heads() as heads:
            # One at a time, since a clip's times would depend on the tokens that pad it to a batch's longest.
            return [self._decode_together([each], options, alignment_heads=heads)[0] for each in encoded]

    @contextlib.contextmanager
    def _keeping_only_alignment_heads(self) -> Iterator[list[list[int]]]:
        """Yields each one's layer, and its place among those kept.

        To time words, `generate` would keep every attention weight of the decoder's.
        """
        kept: list[list[int]] = [[] for _ in range(self.model.config.decoder_layers)]
        places = []
        for layer, head in self.config.alignment_heads:
            places.append([layer, len(kept[layer])])
            kept[layer].append(head)

        def drop_the_others(_: Any, __: Any, output: Any) -> None:
            layers = zip(output.cross_attentions, kept, strict=True)
            output.cross_attentions = tuple(weights[:, heads] for weights, heads in layers)
            output.attentions = ()

        usual_attention = self.model.config._attn_implementation
        with self.model.get_decoder().register_forward_hook(drop_the_others):
            try:
                yield places
            finally:
                self.model.config._attn_implementation = usual_attention  # `generate` leaves it on the quadratic one.

    def _decode_together(self, encoded: list[_Encoded], options: Options, **more: Any) -> list[Heard]:
        languages = [each.language for each in encoded]
        prompt = self._prompt_ids(options)
        output = self.model.generate(
            encoder_outputs=BaseModelOutput(torch.cat([each.states for each in encoded])),
            attention_mask=torch.cat([each.mask for each in encoded]),
            prompt_ids=torch.tensor(prompt, device=self.model.device) if prompt else None,
            language=languages if self.is_multilingual else None,
            task=options.task,
            num_beams=options.num_beams,
            max_length=self.model.config.max_target_positions,
            return_timestamps=bool(options.timestamps),
            return_token_timestamps=options.timestamps == "word",
            return_dict_in_generate=True,
            force_unique_generate_call=True,
            **more,
        )
        results = []
        for index, clip in enumerate(each.clip for each in encoded):
            tokens = output["sequences"][index, len(prompt) :].tolist()
            heard = Heard(self._text(tokens), language=languages[index])
            heard.stopped_early = self.tokenizer.eos_token_id not in tokens
            if options.timestamps:
                heard.cues = self._phrases(tokens, clip.span.seconds)
            if heard.cues and options.vad_filter and clip.speech_after(heard.cues[-1].end) > UNTIMED_SECONDS:
                heard.stopped_early = True
            if options.timestamps == "word":
                ends = output["token_timestamps"][index, len(prompt) :].tolist()
                heard.cues = self._words(tokens, ends, "en" if options.task == "translate" else heard.language)
            results.append(heard)
        return results

    def _saved(self, name: str, tokens: dict[str, int]) -> str | None:
        """A fine-tune states its language or task by name, or as one of the `tokens` that it forces."""
        forced = dict(getattr(self.config, "forced_decoder_ids", None) or []).values()
        names = [key for key, token in tokens.items() if token in forced]
        return getattr(self.config, name, None) or next(iter(names), None)

    def _prompt_ids(self, options: Options) -> list[int]:
        """Whisper takes the prompt for the text that came before the clip. It may fill half of the decoder."""
        if not options.prompt:
            return []
        most = self.model.config.max_target_positions // 2 - 1
        ids = self._literal.encode(" " + literal.clip(self.tokenizer, options.prompt, most, from_end=True))
        if len(ids) > most and not options.truncate:
            fix = (
                "Shorten it. To have only its end read, set truncate to true in the request, or the variable TRUNCATE."
            )
            raise Refusal(f"prompt has more than the {most} tokens that the model reads.", fix, kind="too-long")
        return [self.tokenizer.convert_tokens_to_ids("<|startofprev|>"), *ids[-most:]]

    def _is_text(self, token: int) -> bool:
        return token < self.tokenizer.eos_token_id

    def _text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(list(filter(self._is_text, tokens)))

    def _phrases(self, tokens: list[int], seconds: float) -> list[Cue]:
        """Each run of text has a timestamp on either side. The last lacks its end if the clip stops in mid-phrase."""
        zero = self.config.no_timestamps_token_id + 1
        phrases: list[Cue] = []
        start = 0.0
        for is_text, group in itertools.groupby(tokens, self._is_text):
            run = list(group)
            times = [(token - zero) * TIMESTAMP_SECONDS for token in run if token >= zero]
            if is_text:
                phrases.append(Cue(self._text(run), start, seconds))
            elif times:
                start = times[-1]
                if phrases:
                    phrases[-1] = phrases[-1]._replace(end=times[0])
        return phrases

    def _words(self, tokens: list[int], ends: list[float], language: str | None) -> list[Cue]:
        """`ends` has the time at which each token ends."""
        places = [at for at, token in enumerate(tokens) if self._is_text(token)]
        written = LANGUAGES.get(language or "en", "english")
        words, _, groups = _combine_tokens_into_words(self.tokenizer, [tokens[at] for at in places], written)
        cues = []
        for word, group in zip(words, groups, strict=False):
            cues.append(Cue(word, ends[places[group[0]] - 1], ends[places[group[-1]]]))
        return cues


def _is_misled(prompted: str, plain: str) -> bool:
    """A prompt should change only spelling and style. Whisper may also recite it, or skip words that are like it."""
    plain, prompted = (re.sub(r"[\W_]", "", text.casefold()) for text in (plain, prompted))
    changes = difflib.SequenceMatcher(a=plain, b=prompted, autojunk=False).get_opcodes()
    for kind, start, end, new_start, new_end in changes:
        shorter, longer = sorted([end - start, new_end - new_start])
        if longer > 2 * shorter + RESPELT_LETTERS:
            return True
        if kind == "delete" and start == 0 and end >= FIRST_WORD_LETTERS:
            return True
    return False


def language_name(code: str | None) -> str | None:
    return code and LANGUAGES.get(code, code)


def _code(language: str | None) -> str | None:
    """From a code, an English name, a token such as `<|fr|>`, or a tag such as `pt-BR` or `zh_Hant_TW`."""
    if not language:
        return None
    primary = re.split("[-_]", language.lower().strip("<|> "))[0]
    return WHISPER_CODES.get(primary) or TO_LANGUAGE_CODE.get(primary) or primary or language

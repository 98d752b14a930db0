"""The two ways in which a clip becomes text: Whisper's `generate`, and transformers' pipeline for other models."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE, _combine_tokens_into_words

from ..audio import Samples
from ..errors import Refusal
from ..fields import show
from ..stack import Stack
from .clips import Clip, Cue, Heard

LEAST_SECONDS = 0.1  # A shorter clip is padded, since it would not fill a CTC model's first convolution.
TIMESTAMP_SECONDS = 0.02  # From one of Whisper's timestamp tokens to the next.
UNTIMED_SECONDS = 1.5  # More speech than this after Whisper's last timestamp means that it stopped early.
SURE_OF_SPEECH = 0.9  # The detector's probability.
NO_SPEECH = 0.6  # Whisper's, at OpenAI's threshold. Alone it would drop short words.
WHISPER_CODES = {"nb": "no", "fil": "tl", "jv": "jw", "iw": "he", "cmn": "zh"}  # Where BCP 47's differ.


@dataclass(frozen=True)
class Options:
    """How to transcribe. All but `timestamps` and `vad_filter` are for Whisper."""

    timestamps: bool | Literal["word"] = False
    vad_filter: bool = True
    language: str | None = None
    task: str | None = None
    num_beams: int = 1


class Whisper:
    """Calls `generate` directly: the pipeline transcribes a clip's padding and hides a stop at the token limit."""

    separator = ""  # Its text starts with a space, in the languages that have them.

    def __init__(self, stack: Stack, extractor: Any) -> None:
        self.model = stack.model
        self.tokenizer = stack.tokenizer
        self.extractor = extractor
        self.config = stack.model.generation_config
        self.is_multilingual = getattr(self.config, "is_multilingual", False)

    def checked(self, options: Options) -> Options:
        """With Whisper's own code for the language, and the checkpoint's language and task where none is asked for."""
        if options.timestamps and not hasattr(self.config, "no_timestamps_token_id"):
            problem = "This model's generation_config.json has no no_timestamps_token_id, so it gives no timestamps."
            raise Refusal(problem, "Leave return_timestamps out.")
        if options.timestamps == "word" and not getattr(self.config, "alignment_heads", None):
            raise Refusal("This model has no alignment_heads, so it cannot time words.", "Set return_timestamps true.")
        if not self.is_multilingual:
            if options.task == "translate" or _code(options.language) not in (None, "en"):
                raise Refusal("This model only transcribes English.", "Leave language and task out.")
            return replace(options, language=None, task=None)
        code = _code(options.language or self._saved("language", self.config.lang_to_id))
        if code and f"<|{code}|>" not in self.config.lang_to_id:
            fix = "Send one such as `fr`, `pt-BR` or `German`, or none to have it detected."
            raise Refusal(f"language is {show(options.language)}, which the model lacks.", fix)
        return replace(options, language=code, task=options.task or self._saved("task", self.config.task_to_id))

    def holds_speech(self, clip: Clip) -> bool:
        """The detector takes some music and hums for a voice. Where it was unsure, Whisper's own guess decides."""
        if any(span.chance >= SURE_OF_SPEECH for span in clip.speech):
            return True
        if not hasattr(self.config, "no_timestamps_token_id"):
            return True
        no_speech = self.config.no_timestamps_token_id - 1
        start = torch.tensor([[self.config.decoder_start_token_id]], device=self.model.device)
        with torch.no_grad():
            logits = self.model(**self._features([clip.samples]), decoder_input_ids=start).logits
        return float(logits[0, 0].softmax(-1)[no_speech]) < NO_SPEECH

    def with_language(self, options: Options, clips: list[Clip]) -> Options:
        """One language for a whole recording, from its first 30 s of speech. A short clip alone is often mistaken."""
        if options.language or not self.is_multilingual or not clips:
            return options
        opening = np.empty(0, np.float32)
        for clip in clips:
            if len(opening) < self.extractor.n_samples:
                opening = np.concatenate([opening, clip.samples])
        (token,) = self.model.detect_language(self._features([opening]).input_features).tolist()
        return replace(options, language=_code(self.tokenizer.convert_ids_to_tokens(token)))

    def hear(self, clips: list[Clip], options: Options) -> list[Heard]:
        if options.timestamps != "word":
            return self._hear_together(clips, options)
        with self._keeping_only_alignment_heads() as heads:
            # One at a time, since a clip's times would depend on the tokens that pad it to a batch's longest.
            return [self._hear_together([clip], options, alignment_heads=heads)[0] for clip in clips]

    @contextlib.contextmanager
    def _keeping_only_alignment_heads(self) -> Iterator[list[list[int]]]:
        """Yields each one's layer, and its place among those kept.

        To time words, `generate` keeps every attention weight, the encoder's too: gigabytes a clip, for whisper-small.
        """
        kept: list[list[int]] = [[] for _ in range(self.model.config.decoder_layers)]
        places = []
        for layer, head in self.config.alignment_heads:
            places.append([layer, len(kept[layer])])
            kept[layer].append(head)

        def ask_for_none(_: Any, arguments: Any, options: dict[str, Any]) -> Any:
            return arguments, options | {"output_attentions": False}

        def drop_the_others(_: Any, __: Any, output: Any) -> None:
            layers = zip(output.cross_attentions, kept, strict=True)
            output.cross_attentions = tuple(weights[:, heads] for weights, heads in layers)
            output.attentions = ()

        usual_attention = self.model.config._attn_implementation
        with (
            self.model.get_encoder().register_forward_pre_hook(ask_for_none, with_kwargs=True),
            self.model.get_decoder().register_forward_hook(drop_the_others),
        ):
            try:
                yield places
            finally:
                self.model.config._attn_implementation = usual_attention  # `generate` leaves it on the quadratic one.

    def _hear_together(self, clips: list[Clip], options: Options, **more: Any) -> list[Heard]:
        output = self.model.generate(
            **self._features([clip.samples for clip in clips]),
            language=options.language,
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
        for index, clip in enumerate(clips):
            tokens = output["sequences"][index].tolist()
            heard = Heard(self._text(tokens), stopped_early=self.tokenizer.eos_token_id not in tokens)
            if options.timestamps:
                heard.cues = self._phrases(tokens, clip.span.seconds)
            if heard.cues and options.vad_filter and clip.speech_after(heard.cues[-1].end) > UNTIMED_SECONDS:
                heard.stopped_early = True
            if options.timestamps == "word":
                heard.cues = self._words(tokens, output["token_timestamps"][index].tolist(), options)
            results.append(heard)
        return results

    def _saved(self, name: str, tokens: dict[str, int]) -> str | None:
        """A fine-tune states its language or task by name, or as one of the `tokens` that it forces."""
        forced = dict(getattr(self.config, "forced_decoder_ids", None) or []).values()
        names = [key for key, token in tokens.items() if token in forced]
        return getattr(self.config, name, None) or next(iter(names), None)

    def _features(self, sounds: list[Samples]) -> Any:
        rate = self.extractor.sampling_rate
        features = self.extractor(sounds, sampling_rate=rate, return_attention_mask=True, return_tensors="pt")
        return features.to(device=self.model.device, dtype=self.model.dtype)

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

    def _words(self, tokens: list[int], ends: list[float], options: Options) -> list[Cue]:
        """`ends` has the time at which each token ends."""
        places = [at for at, token in enumerate(tokens) if self._is_text(token)]
        written = "english"
        if options.language and options.task != "translate":
            written = LANGUAGES.get(options.language, written)
        words, _, groups = _combine_tokens_into_words(self.tokenizer, [tokens[at] for at in places], written)
        cues = []
        for word, group in zip(words, groups, strict=False):
            cues.append(Cue(word, ends[places[group[0]] - 1], ends[places[group[-1]]]))
        return cues


class Pipelined:
    """A CTC model, or an encoder and decoder such as Moonshine."""

    separator = " "

    def __init__(self, stack: Stack, extractor: Any) -> None:
        parts = {"model": stack.model, "tokenizer": stack.tokenizer, "feature_extractor": extractor}
        if not getattr(stack.model, "hf_device_map", None):
            parts["device"] = stack.model.device  # Or the pipeline would move it.
        self.pipeline = transformers.pipeline("automatic-speech-recognition", **parts)

    def checked(self, options: Options) -> Options:
        if options != Options(options.timestamps, options.vad_filter):
            problem = "language and the other generation_parameters are for Whisper, which this model is not."
            raise Refusal(problem, "Leave them out.")
        if options.timestamps and self.pipeline.type != "ctc":
            raise Refusal("This model gives no timestamps.", "Leave return_timestamps out.")
        return options

    def holds_speech(self, clip: Clip) -> bool:
        return True

    def with_language(self, options: Options, clips: list[Clip]) -> Options:
        return options

    def hear(self, clips: list[Clip], options: Options) -> list[Heard]:
        """One at a time: the pipeline would let these models hear a batch's padding, which changes their text."""
        return [self._hear_one(clip, options) for clip in clips]

    def _hear_one(self, clip: Clip, options: Options) -> Heard:
        samples = clip.samples
        lacking = round(LEAST_SECONDS * clip.rate) - len(samples)
        timestamps = "word" if options.timestamps else None
        output = self.pipeline(np.pad(samples, (0, max(lacking, 0))), return_timestamps=timestamps)
        cues = [Cue(chunk["text"], *map(float, chunk["timestamp"])) for chunk in output.get("chunks", [])]
        return Heard(output["text"], cues)


def language_name(options: Options) -> str | None:
    return LANGUAGES.get(options.language, options.language)


def _code(language: str | None) -> str | None:
    """From a code, an English name, a token such as `<|fr|>`, or a tag such as `pt-BR` or `zh_Hant_TW`."""
    if not language:
        return None
    primary = re.split("[-_]", language.lower().strip("<|> "))[0]
    return WHISPER_CODES.get(primary) or TO_LANGUAGE_CODE.get(primary) or primary or language

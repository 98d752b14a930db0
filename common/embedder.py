"""From texts to vectors, and from vectors to scores, as sentence-transformers gives them."""

import itertools
import logging
from dataclasses import dataclass
from typing import Any

import torch

from .encoder_request import EmbeddingRequest, EmbeddingSettings
from .errors import Fault, Refusal
from .fields import show
from .literal import LiteralText, clip
from .loading.sentence_model import wrap_stack
from .one_pass import fit_tokenizer, in_batches, position_limit, require_fit, require_time_for_any
from .stack import Stack

__all__ = ["Embedder", "Texts"]

log = logging.getLogger("handlerkit")

DEFAULT = ""  # The key of the prompt for a text with no `prompt_name`.
QUERY, DOCUMENT = "query", "document"
DOCUMENT_NAMES = (DOCUMENT, "passage", "corpus")
TOKENIZER_OPTIONS = ("chat_template", "common", "text")  # Where in `processing_kwargs` they may be saved.


@dataclass(frozen=True)
class Prompt:
    """What a `prompt_name` selects."""

    prefix: str
    task: str | None  # Picks a Router's route and a saved length, and a chat template may read it.
    limit: int  # In tokens, with the prefix and any template.


@dataclass
class Text:
    request: EmbeddingRequest
    escaped: str
    prompt: Prompt
    tokens: int  # Before any cut.
    is_whole: bool  # Else it is far too long, and only one end was counted.

    @property
    def kind(self) -> Prompt:
        return self.prompt

    @property
    def length(self) -> int:
        return min(self.tokens, self.prompt.limit)


Texts = list[Text]  # An item's `text`, and then its `sentences`.


class Embedder:
    """`model` is the `SentenceTransformer`, and `prompts` has each name that a request may give."""

    def __init__(self, stack: Stack, settings: EmbeddingSettings) -> None:
        self.model, self.settings = wrap_stack(stack), settings
        self._tokenizer = stack.tokenizer
        fit_tokenizer(stack.tokenizer, stack.model)
        self._tokenizer.truncation_side = "right"
        self._escape = LiteralText(stack.tokenizer).escape  # So that `[SEP]` in a text is only text.
        self._samples: dict[Prompt, torch.Tensor] = {}  # One text's vector under each prompt.
        self.prompts = self._find_prompts()
        default = settings.default_prompt_name
        if default:
            if default not in self.prompts:
                problem = f"DEFAULT_PROMPT_NAME is {show(default)}, but the model's prompts are {self._names()}."
                raise Fault(problem, "Choose one of those, or declare it in PROMPTS.", kind="unknown-prompt")
            self.prompts[DEFAULT] = self.prompts[default]
        log.info("Prompts and routes: %s", self._names())

    def prepare(self, request: EmbeddingRequest) -> Texts:
        """Measure an item's texts, or refuse it."""
        sentences, most = request.sentences or [], self.settings.max_sentences
        if len(sentences) > most:
            problem = f"sentences has {len(sentences):,} entries; the limit is {most:,} (MAX_SENTENCES)."
            raise Refusal(problem, "Split them over several requests.", kind="too-large")
        prompt = self._prompt(request, "prompt_name", request.prompt_name or DEFAULT)
        texts = [self._text(request, "the text", request.text, prompt)]
        if not sentences:
            return texts
        prompt = self._prompt(request, "sentences_prompt_name", self._name_for_sentences(request))
        if len(self._samples[prompt]) != len(self._samples[texts[0].prompt]):
            problem = "The text and the sentences take routes whose vectors differ in length."
            raise Refusal(problem, "Change prompt_name or sentences_prompt_name.")
        for index, sentence in enumerate(sentences):
            request.require_time("Reading the sentences")
            texts.append(self._text(request, f"sentences[{index}]", sentence, prompt))
        return texts

    def answer(self, items: list[Texts]) -> list[Any]:
        """For each item a vector, or a score for each of its sentences."""
        texts = list(itertools.chain.from_iterable(items))
        vectors = iter(in_batches(texts, self._run, self.settings.batch_size))
        return [self._reply(item[0], [next(vectors) for _ in item]) for item in items]

    def _find_prompts(self) -> dict[str, Prompt]:
        """Only names that have an effect: sentence-transformers gives every model an empty `query` and `document`."""
        prefixes = {name: prefix for name, prefix in self.model.prompts.items() if prefix} | self.settings.prompts
        routes = _route_names(self.model)
        default = self._make_prompt(prefixes.get(self.model.default_prompt_name, ""), None)
        candidates = {DEFAULT: default}
        for name in (QUERY, DOCUMENT, *prefixes, *routes):
            candidates[name] = self._make_prompt(_prefix(name, prefixes), _task(name, routes))
        prompts = {name: prompt for name, prompt in candidates.items() if self._try(prompt, is_routed=bool(routes))}
        if not prompts:
            raise Fault(f"The model has no route for text among {routes}.", "Use a model of text.", kind="bad-modules")
        if QUERY in prompts and DOCUMENT in prompts and self._are_alike(prompts[QUERY], prompts[DOCUMENT]):
            for placeholder in {QUERY, DOCUMENT} - prefixes.keys() - set(routes):
                del prompts[placeholder]
        return prompts

    def _make_prompt(self, prefix: str, task: str | None) -> Prompt:
        transformer = self.model[0]
        saved = [transformer.processing_kwargs.get(key, {}).get("max_length") for key in TOKENIZER_OPTIONS]
        by_task = {QUERY: transformer.query_length, DOCUMENT: transformer.document_length}
        limit = next(filter(None, [*saved, by_task.get(task or ""), transformer.max_seq_length]))
        return Prompt(prefix, task, min(limit, position_limit(transformer.model)))

    def _try(self, prompt: Prompt, *, is_routed: bool) -> bool:
        """Run a sample, which also proves that the model works. False if a Router has no route for it."""
        try:
            self._samples[prompt] = self._encode(["Hello."], prompt)[0]
        except ValueError as error:
            if isinstance(error, Fault) or not is_routed:
                raise
            return False
        return True

    def _are_alike(self, one: Prompt, other: Prompt) -> bool:
        return one.limit == other.limit and torch.equal(self._samples[one], self._samples[other])

    def _names(self) -> list[str]:
        return sorted(self.prompts.keys() - {DEFAULT})

    def _prompt(self, request: EmbeddingRequest, field: str, name: str) -> Prompt:
        if name == DEFAULT and name not in self.prompts:
            problem = f"{field} is missing, and the model has no default route."
            raise Refusal(problem, f"Send one of {self._names()}.", kind="missing")
        if name not in self.prompts:
            problem = f"{field} is {show(name)}, but the model's prompts and routes are {self._names() or 'none'}."
            fix = 'Change it or leave it out. The variable PROMPTS declares prefixes, such as {"query": "query: "}.'
            raise Refusal(problem, fix, kind="unknown-prompt")
        prompt = self.prompts[name]
        dimensions = len(self._samples[prompt])
        if request.dimensions and request.dimensions > dimensions:
            raise Refusal(f"dimensions is {request.dimensions}, but the model has {dimensions}.", "Lower it.")
        return prompt

    def _name_for_sentences(self, request: EmbeddingRequest) -> str:
        if request.sentences_prompt_name is not None:
            return request.sentences_prompt_name
        name = request.prompt_name or DEFAULT
        if name in (DEFAULT, *DOCUMENT_NAMES):
            return name
        if name == QUERY and DOCUMENT in self.prompts:
            return DOCUMENT
        # One such as `clustering` is meant for both sides, and one such as `search_query` is not.
        problem = f"prompt_name is {show(name)}, which does not tell what prompt the sentences take."
        raise Refusal(problem, f'Set sentences_prompt_name to one of {self._names()}, or "" for the default.')

    def _text(self, request: EmbeddingRequest, label: str, text: str, prompt: Prompt) -> Text:
        whole, keeps_end = self._escape(text), request.truncation_direction == "left"
        escaped = clip(self._tokenizer, whole, prompt.limit, from_end=keeps_end)
        is_whole = len(escaped) == len(whole)
        tokens = self._count(escaped, prompt)
        if not is_whole:
            label = f"a part of {label}"
        if prompt.prefix:
            label += ", with its prompt,"
        require_fit(request, label, tokens, prompt.limit, truncate=request.truncate)
        if tokens > prompt.limit and keeps_end:
            escaped = self._ending(escaped, prompt, tokens)
        return Text(request, escaped, prompt, tokens, is_whole)

    def _count(self, text: str, prompt: Prompt) -> int:
        """Through the library's own preprocessing, so that the prefix and any template are counted."""
        whole = {key: {"truncation": False, "padding": False, "max_length": None} for key in TOKENIZER_OPTIONS}
        whole["text"]["verbose"] = False
        features = self.model.preprocess([text], prompt=prompt.prefix, task=prompt.task, processing_kwargs=whole)
        return features["input_ids"].numel()

    def _ending(self, text: str, prompt: Prompt, tokens: int) -> str:
        """As much of the text's end as fits. The tokenizer's own cut would take the prompt and the template first."""
        if not self._tokenizer.is_fast:
            raise Refusal("This model's tokenizer cannot cut a text on the left.", "Leave truncation_direction out.")
        while text and tokens > prompt.limit:  # What is left of a cut word may split into more tokens.
            encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
            kept = encoded["offset_mapping"][tokens - prompt.limit :]
            start = kept[0][0] if kept else len(text)
            text = text[max(start, 1) :]
            tokens = self._count(text, prompt)
        return text

    def _run(self, texts: list[Text]) -> list[torch.Tensor]:
        require_time_for_any((text.request for text in texts), "Embedding")
        return list(self._encode([text.escaped for text in texts], texts[0].prompt))

    def _encode(self, texts: list[str], prompt: Prompt) -> torch.Tensor:
        vectors = self.model.encode(
            texts,
            prompt=prompt.prefix,
            task=prompt.task,
            processing_kwargs={key: {"truncation": True, "max_length": prompt.limit} for key in TOKENIZER_OPTIONS},
            batch_size=len(texts),
            convert_to_tensor=True,
            show_progress_bar=False,
        )
        return vectors.float().cpu()

    def _reply(self, text: Text, vectors: list[torch.Tensor]) -> Any:
        request = text.request
        rows = torch.stack([vector[: request.dimensions] for vector in vectors])
        if request.normalize:
            rows = torch.nn.functional.normalize(rows)
        if request.sentences:
            return self.model.similarity(rows[:1], rows[1:])[0].tolist()
        if not request.details:
            return rows[0].tolist()
        warnings = list(request.warnings)
        if text.tokens > text.length:
            tokens = f"{text.tokens:,}" if text.is_whole else f"at least {text.tokens:,}"
            warnings.append(f"Cut the text from {tokens} tokens to the {text.length:,} that the model reads.")
        return {"embedding": rows[0].tolist(), "tokens": text.length, "warnings": warnings}


def _route_names(model: Any) -> list[str]:
    """The tasks that the model's Routers know."""
    names: list[str] = []
    for module in model.modules():
        if hasattr(module, "route_mappings"):
            names += [*module.sub_modules, *(task for task, _ in module.route_mappings if task)]
    return names


def _prefix(name: str, prefixes: dict[str, str]) -> str:
    if name == DOCUMENT:  # Whose prefix may go by another name, as e5's does.
        return next((prefixes[each] for each in DOCUMENT_NAMES if each in prefixes), "")
    return prefixes.get(name, "")


def _task(name: str, routes: list[str]) -> str | None:
    if name in DOCUMENT_NAMES and name not in routes:
        return DOCUMENT
    if name == QUERY or routes:  # A Router refuses a name that it lacks, where no task would get its default route.
        return name
    return None

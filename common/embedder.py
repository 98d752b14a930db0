"""From texts to vectors, and from vectors to scores, as sentence-transformers gives them."""

import itertools
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import machine
from .encoder_request import EmbeddingRequest, EmbeddingSettings, VectorRequest
from .endpoint import Operation, Reply
from .engines.encoders import convert_encoder, graph_of
from .engines.sentences import TOKENIZER_OPTIONS, Features, Modules, Prompt, fastest, normalized
from .errors import Fault, Refusal
from .fields import show
from .literal import LiteralText, clip
from .loading.sentence_model import wrap_stack
from .one_pass import Turns, fit_tokenizer, position_limit, require_fit, tokens_per_pass
from .request import Request
from .stack import Stack

__all__ = ["Embedder", "Texts"]

log = logging.getLogger("handlerkit")

DEFAULT = ""  # The key of the prompt for a text with no `prompt_name`.
QUERY, DOCUMENT = "query", "document"
DOCUMENT_NAMES = (DOCUMENT, "passage", "corpus")
# e5 was trained with these, but saved without them. The pattern also fits its folder in the Hub's cache.
E5_PREFIXES = {"query": "query: ", "passage": "passage: "}
E5_NAME = re.compile(r"\be5-(small|base|large)(?!-instruct)[^/]*(/snapshots/\w+)?$", re.IGNORECASE)


@dataclass
class Text:
    request: Any
    prompt: Prompt
    features: Features
    tokens: int  # Before any cut.
    is_whole: bool  # Else it is far too long, and only one end was counted.

    @property
    def kind(self) -> Prompt:
        return self.prompt

    @property
    def length(self) -> int:
        return min(self.tokens, self.prompt.limit)

    def describe(self, label: str) -> str:
        """For a message that counts its `tokens`."""
        if not self.is_whole:
            label = f"a part of {label}"
        if self.prompt.prefix:
            label += ", with its prompt,"
        return label

    def cut_warnings(self, label: str = "the text") -> list[str]:
        if self.tokens == self.length:
            return []
        tokens = f"{self.tokens:,}" if self.is_whole else f"at least {self.tokens:,}"
        return [f"Cut {label} from {tokens} tokens to the {self.length:,} that the model reads."]


Texts = list[Text]  # An item's `text`, and then its `sentences`.


class Embedder:
    """Several threads may use it at once. It takes over the stack's model and tokenizer."""

    def __init__(self, stack: Stack, settings: EmbeddingSettings) -> None:
        self._model, self._settings = wrap_stack(stack), settings
        self._tokenizer = stack.tokenizer
        fit_tokenizer(stack.tokenizer, stack.model)
        self._escape = LiteralText(stack.tokenizer).escape  # So that `[SEP]` in a text is only text.
        convert_encoder(stack, settings)

        self._engine = Modules(self._model)
        self._samples: dict[Prompt, np.ndarray] = {}  # One text's vector under each prompt.
        self._prompts = self._find_prompts(_saved_prefixes(self._model, stack) | settings.prompts)
        default = settings.default_prompt_name
        if default:
            if default not in self._prompts:
                problem = f"DEFAULT_PROMPT_NAME is {show(default)}, but the model's prompts are {self._names()}."
                raise Fault(problem, "Choose one of those, or declare it in PROMPTS.", kind="unknown-prompt")
            self._prompts[DEFAULT] = self._prompts[default]
        log.info("Prompts and routes: %s", self._names())

        self._frames = {prompt: self._engine.frame(prompt) for prompt in self._prompts.values()}
        self._engine = fastest(self._model, graph_of(stack), set(self._frames))
        self._turns = Turns(self._run, tokens_per_pass(stack.model), settings.batch_size)

    def embed_query(self, text: str, request: Request | None = None, *, truncate: bool = False) -> np.ndarray:
        """For a handler's own code: the vector to search with. `request` gives the deadline, and takes warnings."""
        return self._embed_as(QUERY, {"the query": text}, request or Request(), truncate)[0]

    def embed_documents(
        self, texts: Sequence[str], request: Request | None = None, *, truncate: bool = False
    ) -> np.ndarray:
        """The same for the texts to search among, with a row for each."""
        if isinstance(texts, str):
            raise TypeError("embed_documents takes a list of texts, and was given one text. Put it in a list.")
        labelled = {f"documents[{index}]": text for index, text in enumerate(texts)}
        return self._embed_as(DOCUMENT, labelled, request or Request(), truncate)

    def operations(self) -> dict[str, Operation]:
        """For a handler's `api_operations`: OpenAI's route and TEI's, which go round its own `prepare`."""
        return dict.fromkeys(("/v1/embeddings", "/embed"), Operation(VectorRequest, self._read, self._answer_route))

    def prepare(self, request: EmbeddingRequest) -> Texts:
        """Tokenise an item's texts, or refuse it."""
        sentences, most = request.sentences or [], self._settings.max_sentences
        if len(sentences) > most:
            problem = f"sentences has {len(sentences):,} entries; the limit is {most:,} (MAX_SENTENCES)."
            raise Refusal(problem, "Split them over several requests.", kind="too-large")
        texts = [self._read(request)]
        if not sentences:
            return texts
        prompt = self._prompt("sentences_prompt_name", self._name_for_sentences(request), request.dimensions)
        if len(self._samples[prompt]) != len(self._samples[texts[0].prompt]):
            problem = "The text and the sentences take routes whose vectors differ in length."
            raise Refusal(problem, "Change prompt_name or sentences_prompt_name.")
        for index, sentence in enumerate(sentences):
            texts.append(self._fitted(request, f"sentences[{index}]", sentence, prompt))
        return texts

    def answer(self, items: list[Texts]) -> list[Any]:
        """For each item a vector, or a score for each of its sentences."""
        vectors = iter(self._turns.answer(list(itertools.chain.from_iterable(items))))
        return [self._reply(item[0], [next(vectors) for _ in item]) for item in items]

    def _answer_route(self, texts: list[Text]) -> list[Reply]:
        vectors = self._turns.answer(texts)
        return [_details(text, _as_asked(text.request, vector)) for text, vector in zip(texts, vectors, strict=True)]

    def _embed_as(self, name: str, labelled: dict[str, str], request: Request, truncate: bool) -> np.ndarray:
        prompt = self._prompts.get(name) or self._prompts.get(DEFAULT)
        if not prompt:
            problem = f"The model has no route for a {name}, and no default among {self._names()}."
            raise Fault(problem, "Set DEFAULT_PROMPT_NAME to one of those.", kind="unknown-prompt")
        texts = []
        for label, content in labelled.items():
            text = self._text(request, label, content, prompt)
            if text.tokens > prompt.limit and not truncate:
                problem = f"{text.describe(label)} has {text.tokens:,} tokens; the embedder reads {prompt.limit:,}."
                raise Refusal(problem, "Shorten or split it.", kind="too-long")
            request.warnings += text.cut_warnings(label)
            texts.append(text)
        return np.array(self._turns.answer(texts), np.float32).reshape(-1, len(self._samples[prompt]))

    def _find_prompts(self, prefixes: dict[str, str]) -> dict[str, Prompt]:
        """Only names that have an effect: sentence-transformers gives every model an empty `query` and `document`."""
        routes = _route_names(self._model)
        default = self._make_prompt(prefixes.get(self._model.default_prompt_name, ""), None)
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
        transformer = self._model[0]
        saved = [transformer.processing_kwargs.get(key, {}).get("max_length") for key in TOKENIZER_OPTIONS]
        by_task = {QUERY: transformer.query_length, DOCUMENT: transformer.document_length}
        limit = next(filter(None, [*saved, by_task.get(task or ""), transformer.max_seq_length]))
        return Prompt(prefix, task, min(limit, position_limit(transformer.model)))

    def _try(self, prompt: Prompt, *, is_routed: bool) -> bool:
        """Run a sample, which also proves that the model works. False if a Router has no route for it."""
        try:
            self._samples[prompt] = self._engine.embed([self._engine.tokenize("Hello.", prompt)], prompt)[0]
        except ValueError as error:
            if isinstance(error, Fault) or not is_routed:
                raise
            return False
        return True

    def _are_alike(self, one: Prompt, other: Prompt) -> bool:
        return one.limit == other.limit and np.array_equal(self._samples[one], self._samples[other])

    def _names(self) -> list[str]:
        return sorted(self._prompts.keys() - {DEFAULT})

    def _prompt(self, field: str, name: str, dimensions: int | None) -> Prompt:
        if name == DEFAULT and name not in self._prompts:
            problem = f"{field} is missing, and the model has no default route."
            raise Refusal(problem, f"Send one of {self._names()}.", kind="missing")
        if name not in self._prompts:
            problem = f"{field} is {show(name)}, but the model's prompts and routes are {self._names() or 'none'}."
            fix = 'Change it or leave it out. The variable PROMPTS declares prefixes, such as {"query": "query: "}.'
            raise Refusal(problem, fix, kind="unknown-prompt")
        prompt = self._prompts[name]
        width = len(self._samples[prompt])
        if dimensions and dimensions > width:
            raise Refusal(f"dimensions is {dimensions}, but the model has {width}.", "Lower it.")
        return prompt

    def _name_for_sentences(self, request: EmbeddingRequest) -> str:
        if request.sentences_prompt_name is not None:
            return request.sentences_prompt_name
        name = request.prompt_name or DEFAULT
        if name in (DEFAULT, *DOCUMENT_NAMES):
            return name
        if name == QUERY and DOCUMENT in self._prompts:
            return DOCUMENT
        # One such as `clustering` is meant for both sides, and one such as `search_query` is not.
        problem = f"prompt_name is {show(name)}, which does not tell what prompt the sentences take."
        raise Refusal(problem, f'Set sentences_prompt_name to one of {self._names()}, or "" for the default.')

    def _read(self, request: VectorRequest) -> Text:
        prompt = self._prompt("prompt_name", request.prompt_name or DEFAULT, request.dimensions)
        return self._fitted(request, "the text", request.text, prompt)

    def _fitted(self, request: VectorRequest, label: str, content: str, prompt: Prompt) -> Text:
        text = self._text(request, label, content, prompt, keeps_end=request.truncation_direction == "left")
        require_fit(request, text.describe(label), text.tokens, prompt.limit, truncate=request.truncate)
        return text

    def _text(self, request: Request, label: str, content: str, prompt: Prompt, *, keeps_end: bool = False) -> Text:
        """Tokenised, and cut to the prompt's limit."""
        request.require_time("Reading the texts")
        whole = self._escape(content)
        clipped = clip(self._tokenizer, whole, prompt.limit, from_end=keeps_end)
        features = self._engine.tokenize(clipped, prompt)
        tokens = len(features["input_ids"])
        if not tokens:
            raise Refusal(f"{label} has no tokens, and this model adds none.", "Send some text.", kind="bad-value")
        if tokens > prompt.limit:
            before, after = self._frames[prompt]
            start = max(0, prompt.limit - after)
            if keeps_end:
                start = min(start, before)
            for values in features.values():
                if isinstance(values, list):
                    del values[start : start + tokens - prompt.limit]
        return Text(request, prompt, features, tokens, is_whole=len(clipped) == len(whole))

    def _run(self, texts: list[Text]) -> list[np.ndarray]:
        return list(self._engine.embed([text.features for text in texts], texts[0].prompt))

    def _reply(self, text: Text, vectors: list[np.ndarray]) -> Any:
        request = text.request
        rows = _as_asked(request, np.stack(vectors))
        if request.sentences:
            scores = self._model.similarity(rows[:1], rows[1:])[0].tolist()
            machine.dismiss_torch_threads()
            return scores
        if request.details:
            return _details(text, rows[0], request.warnings)
        return rows[0].tolist()


def _as_asked(request: VectorRequest, vectors: np.ndarray) -> np.ndarray:
    vectors = vectors[..., : request.dimensions]
    return normalized(vectors) if request.normalize else vectors


def _details(text: Text, vector: np.ndarray, warnings: Sequence[str] = ()) -> Reply:
    return {"embedding": vector.tolist(), "tokens": text.length, "warnings": [*warnings, *text.cut_warnings()]}


def _saved_prefixes(model: Any, stack: Stack) -> dict[str, str]:
    prefixes = {name: prefix for name, prefix in model.prompts.items() if prefix}
    names = [str(part) for part in stack.plan.parts]
    if stack.plan.baked:
        names.append(stack.plan.baked.get("base", {}).get("source", ""))
    if not prefixes and any(E5_NAME.search(name) for name in names):
        return E5_PREFIXES
    return prefixes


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

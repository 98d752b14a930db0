"""What a stack's files say of decoding: sampling defaults, the chat template and end tokens. Shared with the tool."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from ..errors import Fault
from ..files import read_text
from ..source import BAD_FILE, Source
from ..sources import Plan
from ..vocab import id_list, special_token

log = logging.getLogger("handlerkit")

# What transformers takes for a key that the checkpoint leaves out.
ALWAYS = {
    "do_sample": False,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0.0,
    "min_length": 0,
    "min_new_tokens": 0,
    "guidance_scale": 1.0,
    "encoder_repetition_penalty": 1.0,
    "exponential_decay_length_penalty": None,
    "sequence_bias": None,
    "stop_strings": None,
}
WHEN_SAMPLING = {
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": 0.0,
    "top_h": None,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
}
UNSET: dict[str, Any] = ALWAYS | WHEN_SAMPLING

# The files that may hold a template, in the order in which transformers prefers them.
OF_TOKENIZER = ("chat_template.jinja", "tokenizer_config.json", "chat_template.json")
OF_PROCESSOR = ("chat_template.json", "chat_template.jinja", "processor_config.json")
REPLY = "Zebra"
EXCHANGE = [("user", "Hello"), ("assistant", REPLY), ("user", "Again")]


def saved_decoding(parts: Sequence[Source]) -> dict[str, Any]:
    """The sampling values of the last part that has any. A saved config omits defaults, so two are never mixed."""
    base, *adapters = parts
    files = [(adapter, "generation_config.json") for adapter in reversed(adapters)]
    if "generation_config.json" in base.files:
        files.append((base, "generation_config.json"))
    else:
        files.append((base, "config.json"))  # Where older checkpoints have it, and transformers still looks.
    for source, name in files:
        saved = {key: value for key, value in source.optional_json(name).items() if key in UNSET and value is not None}
        if saved:
            return saved
    return {}


def set_template(tokenizer: Any, plan: Plan) -> None:
    template = tokenizer_template(plan)
    if template is not None:
        tokenizer.chat_template = template


def require_one_template(plan: Plan) -> None:
    """A stack has one chat template, and an attached adapter that was trained with another would answer badly."""
    if plan.tokenizer_is_named and own_template(plan.tokenizer):
        return
    template = tokenizer_template(plan)
    always_on = [adapter for adapter in plan.adapters if adapter.merge is not False]
    beneath = tokenizer_template(dataclasses.replace(plan, adapters=always_on, tokenizer=plan.base))
    for adapter in plan.adapters:
        if adapter.merge is not False:
            continue
        trained_with = own_template(adapter.source) or beneath
        if trained_with not in (None, template):
            raise Fault(
                f"The adapter {adapter.name!r} was trained with another chat template than a later adapter's, "
                "and a stack has only one.",
                "Serve them apart. To give them all one template, set TOKENIZER or model.tokenizer to where it lies.",
                kind="templates-differ",
            )


def tokenizer_template(plan: Plan) -> Any:
    return _last_template(plan, OF_TOKENIZER)


def processor_template(plan: Plan) -> Any:
    """None if only a tokenizer_config.json has one, which may know nothing of images or sound."""
    return _last_template(plan, OF_PROCESSOR)


def own_template(source: Source, names: tuple[str, ...] = OF_TOKENIZER) -> Any:
    """Its text, a table of several by name, or None."""
    for name in names:
        if name not in source.files:
            continue
        if name.endswith(".jinja"):
            template: Any = read_text(source.file(name))
        else:
            template = source.read_json(name).get("chat_template")
        if isinstance(template, list):
            template = {entry["name"]: entry["template"] for entry in template}
        if template:
            return template
    return None


def listed_end_ids(source: Source) -> list[int]:
    """Those in its generation_config.json."""
    listed = source.optional_json("generation_config.json").get("eos_token_id")
    if listed is None or isinstance(listed, int):
        return id_list(listed)
    if not isinstance(listed, list) or not all(isinstance(each, int) for each in listed):
        problem = f"has a generation_config.json whose eos_token_id is {listed!r}."
        raise source.error(problem, "Make it a token's id, or a list of ids.", kind=BAD_FILE)
    return listed


def add_end_tokens(generation_config: Any, tokenizer: Any, plan: Plan) -> None:
    """A base knows nothing of the tokens with which it was later taught to end a turn."""
    vocab = tokenizer.get_vocab()
    found: list[int | None] = []
    for adapter in plan.adapters:
        found += listed_end_ids(adapter.source)
        found.append(vocab.get(special_token(adapter.source, "eos")))
    found.append(_end_of_turn(tokenizer))

    known = id_list(generation_config.eos_token_id)
    real = set(vocab.values())
    new = [index for index in dict.fromkeys(found) if index in real and index not in known]
    if new:
        generation_config.eos_token_id = [*known, *new]
        log.info("A reply also ends at %s.", ", ".join(tokenizer.convert_ids_to_tokens(new)))


def _last_template(plan: Plan, names: tuple[str, ...]) -> Any:
    sources = [plan.tokenizer, *plan.parts]
    if plan.tokenizer_is_named:
        sources.append(plan.tokenizer)
    for source in reversed(sources):
        template = own_template(source, names)
        if template:
            return template
    return None


def _end_of_turn(tokenizer: Any) -> int | None:
    """The added token that the template writes after a reply, or else that with which it opens the next turn."""
    if not tokenizer.chat_template:
        return None
    after = _after_reply(tokenizer, EXCHANGE[:2]) or _after_reply(tokenizer, EXCHANGE)
    added = {token: index for token, index in tokenizer.get_added_vocab().items() if after.startswith(token)}
    if not added:
        return None
    return int(added[max(added, key=len)])


def _after_reply(tokenizer: Any, turns: list[tuple[str, str]]) -> str:
    as_text = [{"role": role, "content": text} for role, text in turns]
    as_parts = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
    for messages in (as_text, as_parts):
        try:
            prompt = str(tokenizer.apply_chat_template(messages, tokenize=False))
        except Exception:  # A template is a program, and may raise anything. A request that needs it says so.
            continue
        if REPLY in prompt:
            return prompt.rpartition(REPLY)[2].lstrip()
    return ""

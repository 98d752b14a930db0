"""The way in of the routes that generate: from a form to the handler's fields, and from those to one call a choice."""

import asyncio
import copy
import random
import secrets
from typing import Any, ClassVar

from pydantic import Field
from starlette.requests import Request

from ...fields import show
from ...hosting.parser import TENANT_FIELDS
from ...request import GenerationRequest
from ..call import HttpCall
from ..replies import HttpError
from ..service import Service
from . import models
from .forms import BadParameter, Form, unsupported

MAX_CALLS = 16  # For one HTTP request. Each takes a place in the queue, and a thread of the handler's.
MAX_TOP_LOGPROBS = 20


class GenerationForm(Form):
    model: str = Field("", description=f"a name that {models.PATH} lists")
    stream: bool = Field(False, description="true or false")

    ignored: ClassVar[tuple[str, ...]] = (
        *TENANT_FIELDS,
        "id_slot",
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "storage_routing",
        "store",
    )
    neutral: ClassVar[dict[str, list[Any]]] = {
        "best_of": [1],
        "cache_prompt": [True],
        "chat_template_kwargs": [{}],
        "continue_final_message": [False],
        "frequency_penalty": [0],
        "function_call": ["none", "auto"],
        "functions": [[]],
        "ignore_eos": [False],
        "logit_bias": [{}],
        "min_tokens": [0],
        "modalities": [["text"]],
        "presence_penalty": [0],
        "repetition_penalty": [1],
        "response_format": [{"type": "text"}],
        "stop": [[]],
        "suffix": [""],
        "tool_choice": ["none", "auto"],
        "tools": [[]],
        "top_p": [1],
        "verbosity": ["medium"],
    }


class Translation:
    """The fields that a form comes to. A parameter that needs a field which the handler lacks is refused by name."""

    def __init__(self, service: Service, request: Request, form: GenerationForm) -> None:
        self._service, self._request = service, request
        self._path = request.scope["path"]
        self.declared = service.field_names(self._path)
        if issubclass(service.parser(self._path).cls, GenerationRequest):
            self.declared.update(TENANT_FIELDS)
        self.model, chosen = models.choose(service, form.model)
        self.fields = form.handler_fields(self.declared)
        for name, value in chosen.items():
            if self.fields.setdefault(name, value) != value:
                problem = f"{name} is {show(self.fields[name])}, but the model {show(self.model)} sets it to"
                raise BadParameter(name, f"{problem} {show(value)}.", "Leave it out.")

    def set(self, name: str, value: Any, parameter: str) -> None:
        """Set the field `name`, which the form calls `parameter`."""
        if value is None:
            return
        if name not in self.declared:
            raise unsupported(parameter, f"{show(parameter)} is a parameter that")
        if self.fields.setdefault(name, value) != value:
            problem = f"{parameter} sets {name} to {show(value)}, but another parameter to {show(self.fields[name])}."
            raise BadParameter(parameter, problem, "Send only one of them.")

    def prefer(self, name: str, value: Any) -> None:
        """The route's own default, for a handler that has the field."""
        if name in self.declared:
            self.fields.setdefault(name, value)

    def limit_tokens(self, most: int | None, parameter: str) -> None:
        self.set("max_new_tokens" if "max_new_tokens" in self.declared else "max_tokens", most, parameter)

    def ask_logprobs(self, likeliest: int, parameter: str) -> None:
        self.set("details", True, parameter)
        self.set("top_n_tokens", likeliest or None, parameter)

    async def submit(self, inputs: list[Any], samples: int = 1, *, streamed: bool) -> list[HttpCall]:
        """A call for each sample of each of `inputs`, which are the fields of an item, or a batch of such."""
        seeds = self._seeds(samples)
        bodies = [_body(each, self.fields | seed) for each in inputs for seed in seeds]
        if len(bodies) > 1:
            bodies = await asyncio.to_thread(_unshared, bodies)
        return [self._service.submit(self._request, body, streamed=streamed) for body in bodies]

    def _seeds(self, samples: int) -> list[dict[str, Any]]:
        """The first sample is what `n=1` gives. Counting on from the seed would repeat the next seed's samples."""
        if samples == 1 or "seed" not in self.declared:
            return [{}] * samples
        seed = self.fields.get("seed", self._service.parser(self._path).defaults.get("seed"))
        if seed is None:
            seed = secrets.randbits(32)
        others = random.Random(str(seed)).sample(range(2**32), samples - 1)
        return [{"seed": each} for each in (seed, *others)]


def _body(inputs: Any, fields: dict[str, Any]) -> dict[str, Any]:
    if isinstance(inputs, list):
        return {"inputs": inputs, "parameters": fields}
    return {"inputs": fields | inputs}


def _unshared(bodies: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A handler may edit its messages in place."""
    try:
        return [copy.deepcopy(body) for body in bodies]
    except RecursionError:
        raise HttpError(400, "The body is nested too deeply.", "Flatten it.", kind="too-large") from None

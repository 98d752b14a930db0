"""/v1/completions: raw prompts, which go to an operation of the handler's and not to its `prepare`."""

from collections import Counter
from typing import Annotated, Any

from pydantic import Field, StrictInt, StrictStr
from starlette.requests import Request
from starlette.responses import Response

from ..service import Service
from .choices import Choices, ChoicesForm
from .forms import Api, BadParameter
from .generation import MAX_CALLS, MAX_TOP_LOGPROBS, Translation
from .parts import Part, Reader, Token

_SOME = Field(min_length=1, fail_fast=True)
Prompt = StrictStr | Annotated[list[StrictInt], _SOME]


class CompletionForm(ChoicesForm):
    prompt: Prompt | Annotated[list[Prompt], _SOME] = Field(description="a text, its token ids, or a list of those")
    echo: bool = Field(False, description="true or false")
    logprobs: StrictInt | None = Field(
        None, ge=0, le=MAX_TOP_LOGPROBS, description=f"a number from 0 to {MAX_TOP_LOGPROBS}"
    )

    def prompts(self) -> list[Any]:
        if isinstance(self.prompt, str) or isinstance(self.prompt[0], int):
            return [self.prompt]
        return self.prompt


async def complete(service: Service, request: Request, form: CompletionForm) -> Response:
    translation = Translation(service, request, form)
    translation.limit_tokens(form.max_tokens, "max_tokens")
    if form.echo:
        translation.set("return_full_text", True, "echo")
    if form.logprobs is not None:
        translation.ask_logprobs(form.logprobs, "logprobs")
    scores_prompt = form.echo and form.logprobs is not None
    if scores_prompt:
        translation.set("decoder_input_details", True, "echo")
    _require_few(service, form)

    reply = _TextChoices(translation.model, form, Reader(form.logprobs is not None, raw=True))
    items = [{"prompt": prompt} for prompt in form.prompts()]
    if form.stream:
        # A prompt's scores come with the whole reply, and must be sent first.
        return await reply.stream(await translation.submit(items, form.n, streamed=not scores_prompt))
    if len(items) == 1:
        calls = await translation.submit(items, form.n, streamed=False)
        return await reply.whole([await call.result() for call in calls])
    calls = await translation.submit([items], form.n, streamed=False)
    batches = [await call.result() for call in calls]
    return await reply.whole([sample for samples in zip(*batches, strict=True) for sample in samples])


API = Api(
    path="/v1/completions",
    form=CompletionForm,
    answer=complete,
    summary="Continue or score raw prompts",
    reply_keys=("id", "model", "choices"),
    other_replies=("text/event-stream",),
)


def _require_few(service: Service, form: CompletionForm) -> None:
    most, source = service.queue.max_batch_items, "(MAX_BATCH_ITEMS)"
    if form.stream:
        most, source = MAX_CALLS, "in a stream"
    count = len(form.prompts()) * form.n
    if count > most:
        problem = f"prompt and n make {count:,} choices; the limit is {most:,} {source}."
        raise BadParameter("prompt", problem, "Split it.", kind="too-large")


class _TextChoices(Choices):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: str, form: ChoicesForm, reader: Reader) -> None:
        super().__init__(model, form, reader)
        self._characters = Counter[int]()  # By choice: those of the tokens that have been listed.

    def choice(self, index: int, part: Part) -> dict[str, Any]:
        if not self.reader.logprobs:
            return {"text": part.text, "logprobs": None}
        offsets = []
        for token in part.tokens:
            offsets.append(self._characters[index])
            self._characters[index] += _count_characters(token.utf8)
        logprobs = {
            "tokens": [token.text for token in part.tokens],
            "token_logprobs": [token.logprob for token in part.tokens],
            "top_logprobs": [_likeliest(token) for token in part.tokens],
            "text_offset": offsets,
        }
        return {"text": part.text, "logprobs": logprobs}


def _count_characters(utf8: bytes) -> int:
    """Those that begin in these bytes."""
    return sum(byte >> 6 != 0b10 for byte in utf8)


def _likeliest(token: Token) -> dict[str, float | None] | None:
    """With the token itself. Of two that are spelt alike, the likelier stays."""
    if token.logprob is None:
        return None
    scores: dict[str, float | None] = {}
    for each in (*token.likeliest, token):
        scores.setdefault(each.text, each.logprob)
    return scores

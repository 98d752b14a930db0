"""teapot on flan-t5-base, one question a request, against float32 `generate` on the same prompt."""

import argparse
import statistics
from contextlib import ExitStack
from typing import Any

import transformers

from handlerkit import output
from handlerkit.local import LocalEndpoint
from handlerkit.workspace.shipped import describe

from .measure import BASELINE, handler, interleave, memory_mb, peak_mb, table
from .squad import NEEDS_A_FILE, Question, read_questions

MODEL = "google/flan-t5-base"
BATCH = 64


def run(args: argparse.Namespace) -> None:
    if not args.squad:
        output.result(NEEDS_A_FILE)
        return
    interface = describe(handler("teapot"))
    assert interface
    defaults = {name: field.get("default") for name, field in interface["request"]["properties"].items()}

    def prompt(question: Question) -> str:
        return f"{question.context}\n{defaults['system_prompt']}\n{question.text}\n"

    # A longer one would be chunked, and the two sides would no longer read the same prompt.
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    fitting = [each for each in read_questions(args.squad) if len(tokenizer.encode(prompt(each), verbose=False)) <= 512]
    count = min(args.questions, len(fitting))
    questions = [fitting[number * len(fitting) // count] for number in range(count)]

    with ExitStack() as stack:
        plain, default, exact = endpoints = [
            stack.enter_context(LocalEndpoint(folder, variables={"BASE_MODEL": MODEL, **variables}))
            for folder, variables in [
                (BASELINE, {"BASELINE": "seq2seq"}),
                (handler("teapot"), {}),
                (handler("teapot"), {"PRECISION": "exact"}),
            ]
        ]
        parameters = {name: defaults[name] for name in ("max_new_tokens", "repetition_penalty")}
        timings = interleave(
            {
                "plain transformers": lambda each: plain({"inputs": prompt(each), "parameters": parameters}),
                "teapot": lambda each: default({"inputs": _inputs(each)}),
                "teapot, `PRECISION=exact`": lambda each: exact({"inputs": _inputs(each)}),
            },
            questions,
        )
        reference, rows = timings["plain transformers"], []
        for (name, side), endpoint in zip(timings.items(), endpoints, strict=True):
            answers = _texts(side.replies)
            f1 = 100 * statistics.mean(map(Question.f1, questions, answers))
            speed = (f"{side.mean * 1000:.0f} ms", f"{reference.mean / side.mean:.2f}x")
            memory = (f"{memory_mb(endpoint.child.pid):,.0f} MB", f"{peak_mb(endpoint.child.pid):,.0f} MB")
            rows.append((name, *speed, f"{f1:.2f}", _agreement(answers, _texts(reference.replies)), *memory))
        table(("Side", "Mean", "Speed", "F1", "Same answers", "Memory", "Peak"), rows)

        for name, endpoint in list(zip(timings, endpoints, strict=True))[1:]:
            batched = endpoint({"inputs": [_inputs(each) for each in questions[:BATCH]]})
            same = _agreement(_texts(batched), _texts(timings[name].replies[: len(batched)]))
            output.result(f"{name}: in one batch, {same} answers are the same as alone.")


def _inputs(question: Question) -> dict[str, str]:
    return {"context": question.context, "question": question.text}


def _texts(replies: list[Any]) -> list[str]:
    return [reply["generated_text"] for reply in replies]


def _agreement(ours: list[str], theirs: list[str]) -> str:
    return f"{sum(a == b for a, b in zip(ours, theirs, strict=True))} of {len(ours)}"

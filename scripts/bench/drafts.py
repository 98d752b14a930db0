"""One client's tokens a second with drafts off and on, for free stories and for replies that repeat their prompt."""

import argparse
from contextlib import ExitStack

from handlerkit import output

from .clients import Ask, Written, same_texts
from .measure import against, scaled, table
from .samples import PASSAGES, story
from .servers import LLAMA_CPP, ONNX_RUNTIME, chat_server, label, start
from .throughput import alone, describe

TASKS = (
    "Correct the spelling in this text, and change nothing else:\n\n{}",
    "{}\n\nCopy the sentences of the text above, word for word.",
)
STORIES, NEW_TOKENS, RUN_OF_WORDS = 3, 96, 3
LLAMA_CPP_DRAFTS = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 8"


def run(args: argparse.Namespace) -> None:
    tokens = scaled(NEW_TOKENS, args.size)
    stories = [Ask(story(number), tokens) for number in range(scaled(STORIES, args.size))]
    edits = [Ask(task.format(passage), tokens) for passage in PASSAGES for task in TASKS]
    edits = edits[: scaled(len(edits), args.size)]
    wanted = {
        f"{label(engine)}, drafts {state}": chat_server(engine, DRAFTS=state)
        for engine in args.engine or ONNX_RUNTIME
        for state in ("off", "on")
    }
    with ExitStack() as stack:
        servers = start(stack, wanted)
        servers |= {f"{name}, drafts off": server for name, server in args.fleet.peer().items()}
        servers |= args.fleet.peer(f"{LLAMA_CPP}, drafts on", LLAMA_CPP_DRAFTS)
        sides = {name: server.write for name, server in servers.items()}
        free, repeating = alone(sides, stories), alone(sides, edits)

    rows = []
    for name in sides:
        off = name.replace("drafts on", "drafts off")
        replies, undrafted = (free[each].replies + repeating[each].replies for each in (name, off))
        same = "" if name == off else same_texts(replies, undrafted)
        copied = _copied(edits, repeating[name].replies)
        rows.append((name, f"{free[name].rate:.1f}", against(repeating[name].rate, free[name].rate), copied, same))
    table(("Tokens a second", "Free story", "Repeating reply", "Copied", "Same text as with drafts off"), rows)
    describe(next(iter(repeating.values())).replies, "The repeating prompts")

    ours, theirs = (repeating.get(f"{name}, drafts on") for name in (label("int8"), LLAMA_CPP))
    if ours and theirs:
        output.result(f"On these, with drafts on in both, `int8` is {ours.rate / theirs.rate:.2f}x llama.cpp.\n")


def _copied(asks: list[Ask], replies: list[Written]) -> str:
    """The share of the replies' runs of words that their prompts hold too. Drafts can gain only on these."""
    found = []
    for ask, reply in zip(asks, replies, strict=True):
        words = reply.text.split()
        found += [" ".join(words[at : at + RUN_OF_WORDS]) in ask.text for at in range(len(words))]
    return f"{sum(found) / len(found):.0%}"

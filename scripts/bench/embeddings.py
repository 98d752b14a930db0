"""The embeddings starter over HTTP, beside sentence-transformers in this process and infinity-emb over HTTP."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import numpy as np

from handlerkit import output
from handlerkit.common.source import Source

from .clients import crowd
from .measure import against, interleave, scaled, table
from .samples import prose
from .servers import EMBEDDINGS_STARTER, ENGINES, ONNX_RUNTIME, Server, label, peer_server, served, start

MODELS = ("sentence-transformers/all-MiniLM-L12-v2", "intfloat/e5-small-v2")
LIBRARY, INFINITY = "sentence-transformers", "infinity-emb"
INFINITY_FLAGS = "v2 --engine torch --device cpu --no-bettertransformer --url-prefix /v1 --served-model-name default"
RUN_OF_SENTENCES, BATCH, LARGE_BATCH, CLIENTS = 25, 32, 256, 32
PAUSE_SECONDS = 0.1  # Between the requests that are sent behind a large batch.

Embed = Callable[[list[str]], Any]


def run(args: argparse.Namespace) -> None:
    for model in MODELS:
        output.result(f"### {model}\n")
        source = Source.on_hub(model, role="The model", fix="its name")
        source.fetch(["1_Pooling/config.json"])
        _measure(source.folder(weights=True).as_posix(), args)


def _measure(folder: str, args: argparse.Namespace) -> None:
    from sentence_transformers import SentenceTransformer

    variables = {"BASE_MODEL": folder, "TRUNCATE": "true"}  # The other two cut a long text by default.
    wanted = {label(engine): served(EMBEDDINGS_STARTER, variables | ENGINES[engine]) for engine in ONNX_RUNTIME}
    if args.infinity:
        wanted[INFINITY] = peer_server(f"env DO_NOT_TRACK=1 {args.infinity} {INFINITY_FLAGS} --model-id {folder}")
    with ExitStack() as stack:
        servers = {name: functools.partial(_embed, server) for name, server in start(stack, wanted).items()}
        _one_client({LIBRARY: SentenceTransformer(folder, device="cpu").encode, **servers}, args.size)
        header = ("Server", f"{CLIENTS} clients, texts a second", "Two words, ms", "Behind a batch: median", "Longest")
        table(header, [(name, *_shared(embed, args.size)) for name, embed in servers.items()])


def _embed(server: Server, texts: list[str]) -> list[list[float]]:
    reply = server.post("/v1/embeddings", {"model": "default", "input": texts})
    return [each["embedding"] for each in reply["data"]]


def _one_client(sides: dict[str, Embed], size: float) -> None:
    runs = [_sentences(RUN_OF_SENTENCES, seed) for seed in range(scaled(12, size))]
    short = interleave({name: functools.partial(_one_by_one, embed) for name, embed in sides.items()}, runs)
    long = interleave(sides, [_passages(BATCH, seed) for seed in range(scaled(5, size))])
    expected = np.concatenate(short[LIBRARY].replies + long[LIBRARY].replies)
    rows = []
    for name in sides:
        sentences = against(RUN_OF_SENTENCES / short[name].median, RUN_OF_SENTENCES / short[LIBRARY].median)
        passages = against(BATCH / long[name].median, BATCH / long[LIBRARY].median)
        cosine = _least_cosine(np.concatenate(short[name].replies + long[name].replies), expected)
        rows.append((name, sentences, passages, f"{cosine:.6f}"))
    table(("Side", "One at a time, sentences a second", "In batches, passages a second", "Least cosine"), rows)


def _shared(embed: Embed, size: float) -> tuple[str, ...]:
    work = [[text] for text in _sentences(scaled(480, size))]
    rate = len(work) / crowd(embed, work, CLIENTS).seconds
    usual = statistics.median(_time_two_words(embed) for _ in range(20))
    waits: list[float] = []
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(embed, _passages(scaled(LARGE_BATCH, size)))
        while not waits or not batch.done():
            waits.append(_time_two_words(embed))
            time.sleep(PAUSE_SECONDS)
        batch.result()
    return f"{rate:.0f}", f"{usual:.1f}", against(statistics.median(waits), usual), against(max(waits), usual)


def _time_two_words(embed: Embed) -> float:
    """In milliseconds."""
    started = time.perf_counter()
    embed(["two words"])
    return (time.perf_counter() - started) * 1000


def _one_by_one(embed: Embed, texts: list[str]) -> list[Any]:
    return [embed([text])[0] for text in texts]


def _sentences(count: int, seed: int = 0) -> list[str]:
    return [prose(1, seed * count + index) for index in range(count)]


def _passages(count: int, seed: int = 0) -> list[str]:
    """Of 40 to 160 words."""
    return [prose(4 + index % 13, seed * count + index) for index in range(count)]


def _least_cosine(found: np.ndarray, expected: np.ndarray) -> float:
    lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(expected, axis=1)
    return float(((found * expected).sum(axis=1) / lengths).min())

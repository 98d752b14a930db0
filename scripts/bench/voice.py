"""A VoiceChat frame against its 80 ms, by stage: at the published sizes on a GPU, and else on the demo's weights."""

import argparse
import importlib
import importlib.util
import json
import os
import statistics
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from handlerkit import output

from .measure import ROOT, scaled, table

FOLDER = ROOT / "handlers/nemotron_voicechat"
PUBLISHED = Path(__file__).with_name("voice_published.toml")
STAGES = ("Hearing", "Transcript", "LLM", "Speech", "Codec", "Whole frame")
FRAMES = 1500  # Two minutes.
FRAME_MS = 80
PROMPT_TOKENS = 300  # About the default instructions and one tool.


def run(args: argparse.Namespace) -> None:
    if not importlib.util.find_spec("nemo"):
        output.result("Skipped: it needs NeMo (make setup-nemo).")
        return
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(sys, "path", [str(FOLDER), str(ROOT), *sys.path]):
        endpoint = load(Path(folder))
        started = _now()
        exchange = begin_call(endpoint)
        output.result(f"Before its first frame, a call reads {PROMPT_TOKENS} tokens in {_now() - started:.1f} s.\n")
        seconds = time_frames(exchange, scaled(FRAMES, args.size))
    tenth = max(1, len(seconds["LLM"]) // 10)
    rows = []
    for stage, times in seconds.items():
        ms = [1000 * each for each in times]
        figures = (statistics.median(ms[:tenth]), statistics.median(ms[-tenth:]), np.percentile(ms, 99))
        rows.append((stage, *(f"{figure:.1f}" for figure in figures), f"{statistics.mean(ms) / FRAME_MS:.0%}"))
    table(("Stage, ms", "First tenth, median", "Last tenth, median", "99th percentile", "Mean, of 80 ms"), rows)


def load(folder: Path) -> Any:
    variables = importlib.import_module("demo").build(folder)
    with ExitStack() as patches:
        patches.enter_context(mock.patch.dict(os.environ, variables))
        if torch.cuda.is_available():
            output.result(f"Random weights at the published sizes, on {torch.cuda.get_device_name()}.\n")
            write_published_configs(variables)
            patches.enter_context(mock.patch("voice.checkpoint.Network.load", draw_weights))
        else:
            output.result("The demo's tiny weights on the CPU, which say nothing of the real model's speed.\n")
        return importlib.import_module("handler").EndpointHandler(str(FOLDER))


def write_published_configs(variables: Mapping[str, str]) -> None:
    """Over the demo's, which has the published model's classes and switches."""
    published = tomllib.loads(PUBLISHED.read_text())
    joint = published["recogniser"]["joint_config"]
    joint["vocabulary"] = [f"\u2581{index}" for index in range(joint["num_classes"])]
    stt, speech = {"model": {"perception": published["perception"]}}, {"model": published["speech"]}
    checkpoint = {"model": {"stt": stt, "speech_generation": speech}, "_rnnt_merge_info": published["recogniser"]}
    changes = {"LLM_REPO": published["llm"], "BASE_MODEL": checkpoint}
    omegaconf = importlib.import_module("omegaconf").OmegaConf  # It comes with NeMo.
    for name, change in changes.items():
        path = Path(variables[name], "config.json")
        merged = omegaconf.merge(json.loads(path.read_text()), change)
        path.write_text(json.dumps(omegaconf.to_container(merged)))


def draw_weights(network: Any, file: Path, device: torch.device, llm_dtype: torch.dtype) -> str:
    """In place of `Network.load`, since a file of them would take 44 GB."""
    llm_prefixes = importlib.import_module("voice.checkpoint").LLM_PREFIXES
    state = network.state_dict()
    for name, tensor in state.items():
        if tensor.is_floating_point() and "featurizer" not in name:
            dtype = llm_dtype if name.startswith(llm_prefixes) else tensor.dtype
            state[name] = 0.02 * torch.randn(tensor.shape, dtype=dtype, device=device)
        elif tensor.is_meta:  # The codes of silence and of control.
            state[name] = torch.zeros_like(tensor, device=device)
    tokens = len(network.tts_model.tokenizer.vocab)
    state["stt_model.lm_head.weight"][tokens:] = 0  # The voice knows only the demo's tokens.
    network.adopt(state, device)
    return "random"


def begin_call(endpoint: Any) -> Any:
    loop = importlib.import_module("voice.frame_loop")
    exchange = loop.Exchange(endpoint.model.parts, endpoint.session_type(), range(PROMPT_TOKENS), seed=0)
    exchange.read_prompt()
    return exchange


def time_frames(exchange: Any, frames: int) -> dict[str, list[float]]:
    """Each frame's seconds in each stage, with a caller who alternates between 2 s of noise and 2 s of silence."""
    loop = importlib.import_module("voice.frame_loop")
    tts = exchange.parts.voice.tts
    timed = {
        "Hearing": (loop.Ear, "encode"),
        "Transcript": (loop.Dictation, "write"),
        "Speech": (tts, "infer_codes_one_step"),
        "Codec": (tts.audio_codec, "decode"),
        "Whole frame": (loop.Exchange, "step"),
    }
    seconds: dict[str, list[float]] = {stage: [] for stage in STAGES}
    size, random = exchange.parts.hearing.frame_samples, np.random.default_rng(0)
    with ExitStack() as patches:
        for stage, (owner, name) in timed.items():
            patches.enter_context(mock.patch.object(owner, name, _timing(getattr(owner, name), seconds[stage])))
        for frame in range(frames):
            loudness = 0.1 if frame % 50 < 25 else 0
            exchange.hear(random.normal(scale=loudness, size=size).astype(np.float32))
            exchange.step()
    # The LLM's stage is what remains, and so includes its heads and the choice of ids.
    seconds["LLM"] = [whole - sum(others) for *others, whole in zip(*(seconds[stage] for stage in timed), strict=True)]
    return seconds


def _timing(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def timed(*arguments: Any, **options: Any) -> Any:
        started = _now()
        result = function(*arguments, **options)
        seconds.append(_now() - started)
        return result

    return timed


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()

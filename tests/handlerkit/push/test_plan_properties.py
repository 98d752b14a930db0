"""Whatever the bundle, the repo, the receipt and the flags, no plan touches a file that is protected or not ours."""

import hashlib
from dataclasses import replace
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handlerkit.hub.receipt import FILENAME, Receipt, parse_receipt
from handlerkit.hub.snapshot import RemoteFile, Snapshot
from handlerkit.push.plan import Choices, Plan

pytestmark = pytest.mark.slow

# Listed here, and not asked of the code under test.
PROTECTED = ["README.md", "readme.MD", ".gitattributes", ".env", "w.safetensors", "Config.json", "adapter_config.json"]
PROTECTED += ["tokenizer.json", "spiece.model", "preprocessor_config.json", "modeling_x.py"]
CODE = ["handler.py", "Handler.py", "model.py", "notes.txt", "sub", "sub/a.py", "common/vocab.py"]
PATHS = [*CODE, *PROTECTED, *(f"sub/{name}" for name in PROTECTED)]
TRICKS = ["", ".", "/", "sub/", "./README.md", "/README.md", "sub/../README.md", "README.md.", "sub\\..\\w", FILENAME]
CONTENTS = [b"a", b"b", b""]
entry = Snapshot("acme/model").entry
LFS, IGNORED = "lfs", "ignored"


def make_plan(bundle, snapshot, receipt, adopt=(), diverted=None, choices=None):
    """As a push does it. `diverted` is what the Hub would do with a file, in place of committing it as it is."""
    plan = Plan("me", bundle, snapshot, receipt, replace(choices or Choices(), adopt=adopt))
    if plan.touched and diverted:
        in_lfs = {path for path in diverted if diverted[path] == LFS}
        plan.store(in_lfs=in_lfs, dropped=diverted.keys() - in_lfs)
    return plan


def draw_situation(random):
    """The arguments of a plan. All are drawn from the same few paths, so that they meet."""
    paths = random.sample(CODE, 3) + random.sample(PATHS, 3)
    tricks = random.sample(TRICKS, 2)

    def some(choices, share):
        return [each for each in choices if random.random() < share]

    remote = {path: entry(random.choice(CONTENTS)) for path in some(paths, 0.6)}
    remote |= {path: replace(remote[path], lfs_sha256="0" * 64) for path in some(remote, 0.15)}
    claims = {path: entry(random.choice(CONTENTS)).oid for path in some(paths + tricks, 0.4)}
    claims |= {path: remote[path].oid for path in some(remote, 0.6)}
    receipt = random.choice([Receipt("me", claims)] * 4 + [Receipt("other", claims), None])
    if receipt or random.random() < 0.5:
        remote[FILENAME] = entry(receipt.to_bytes() if receipt else b"damaged")
    bundle = {path: random.choice(CONTENTS) for path in some(paths, 0.5) + some(tricks, 0.1)}
    adopt = some([*paths, *tricks, FILENAME], random.choice([0, 0.5, 1]))
    diverted = {path: random.choice([LFS, IGNORED]) for path in some(paths, 0.05)}
    return bundle, Snapshot("acme/model", "0" * 40, remote), receipt, adopt, diverted


# A seed a case, since drawing each choice through hypothesis is slow.
situations = st.integers(0, 2**32).map(Random).map(draw_situation)


@settings(max_examples=1000)
@given(situations)
def test_no_plan_touches_a_file_that_is_protected_or_not_ours(situation):
    bundle, snapshot, receipt, adopt, diverted = situation
    plan = make_plan(*situation)
    claims = receipt.files if receipt and (receipt.handler == "me" or FILENAME in adopt) else {}
    assert not (plan.conflicts and plan.touched)
    for path in set(plan.touched) - {FILENAME}:
        assert path in CODE
        if remote := snapshot.files.get(path):
            assert not remote.lfs_sha256
            assert claims.get(path) == remote.oid or path in adopt
        if path in plan.deletes:
            assert remote and path in claims and path not in bundle
        else:
            assert plan.writes[path] == bundle[path] and path not in diverted
            assert not any(other.startswith(f"{path}/") for other in plan.outcome) or remote


@settings(max_examples=300)
@given(situations)
def test_a_plan_delivers_all_the_code_and_leaves_nothing_to_do(situation):
    bundle, snapshot, receipt, adopt, _ = situation
    plan = make_plan(bundle, snapshot, receipt, adopt)
    if plan.conflicts:
        return
    assert all(plan.outcome[path].oid == entry(data).oid for path, data in bundle.items() if path in CODE)
    if FILENAME in plan.writes:
        receipt = parse_receipt(plan.writes[FILENAME], snapshot.repo)
    again = make_plan(bundle, Snapshot(snapshot.repo, "1" * 40, plan.outcome), receipt)
    assert again.idle and again.left_behind == plan.left_behind and again.up_to_date == (not plan.left_behind)


# The same, with `--weights`, `--replace` and `include`.
BASE = ["model.safetensors", "model-00001-of-00002.safetensors", "config.json"]
LORA = ["lora/adapter_model.safetensors", "lora/adapter_model.bin", "lora/adapter_config.json"]
MODELS = [*BASE, *LORA]
DATA = ["data/vocab.txt", "data/routing_config.json", "data/table.pkl", "voice.wav"]
CLUTTER = ["training_args.bin", "lora/optimizer.pt", "checkpoint-5/model.safetensors"]
NEVER = ["README.md", ".gitattributes"]


def stored(data, in_lfs):
    if not in_lfs:
        return entry(data)
    return RemoteFile("pointer", len(data), hashlib.sha256(data).hexdigest())


def draw_upload(random):
    def some(choices, share):
        return [each for each in choices if random.random() < share]

    paths = some([*MODELS, *DATA, *CLUTTER, *NEVER, "handler.py"], random.choice([0.3, 0.6]))
    binary = some(paths, 0.4)
    bundle = {path: random.choice([b"a", b"b"]) for path in some(paths, 0.7)}
    remote = {path: stored(random.choice([b"a", b"b"]), path in binary) for path in some(paths, 0.5)}
    if remote.keys() & LORA or bundle.keys() & LORA:  # It takes weights to make a folder a model's.
        bundle.setdefault(LORA[0], b"a")
    claims = {path: remote[path].digest for path in some(remote, 0.5)} | dict.fromkeys(some(paths, 0.1), "edited")
    receipt = Receipt("me", {}, claims)
    remote[FILENAME] = entry(receipt.to_bytes())
    included = some(bundle, random.choice([0, 0.5, 1]))
    choices = Choices(
        weights=random.random() < 0.5,
        replace=some([*MODELS, *CLUTTER, *NEVER], random.choice([0, 0.7])),
        included=included,
        named=some(included, random.choice([0, 0.5])),
    )
    adopt = some(paths, random.choice([0, 1]))
    return bundle, Snapshot("acme/model", "0" * 40, remote), receipt, adopt, dict.fromkeys(binary, LFS), choices


uploads = st.integers(0, 2**32).map(Random).map(draw_upload)


def arrives(plan, path, data):
    found = plan.outcome.get(path)
    return bool(found) and found.digest == stored(data, found.lfs_sha256).digest


@settings(max_examples=1500)
@given(uploads)
def test_no_flag_or_pattern_loses_a_file_or_mixes_two_models(situation):
    bundle, snapshot, receipt, adopt, _, choices = situation
    plan = make_plan(*situation)
    assert not (plan.conflicts and plan.touched)
    assert not set(plan.touched) & set(NEVER)
    for path in plan.deletes:
        assert path not in (*MODELS, *CLUTTER, *bundle)
        assert receipt.included[path] == snapshot.files[path].digest or path in adopt
    for path in plan.writes.keys() - {FILENAME}:
        is_own = path in choices.named or (path in choices.included and path in DATA) or path == "handler.py"
        is_own = is_own or (path == "voice.wav" and not plan.goes_to_lfs(path))
        assert plan.writes[path] == bundle[path] and (is_own or path not in CLUTTER)
        if path not in snapshot.files:
            assert is_own or choices.weights or path in choices.replace
        elif path not in choices.replace:
            is_ours = receipt.included.get(path) == snapshot.files[path].digest
            assert is_own and (is_ours or (path in adopt and path not in MODELS))
    for model in (BASE, LORA):
        if plan.writes.keys() & model:
            present = (plan.outcome.keys() | bundle.keys()) & set(model)
            assert all(path in bundle and arrives(plan, path, bundle[path]) for path in present)


@settings(max_examples=1000)
@given(uploads)
def test_a_plan_admits_all_that_it_leaves_behind_and_owns_no_model_unasked(situation):
    bundle, snapshot, receipt, _, diverted, choices = situation
    plan = make_plan(*situation)
    if plan.conflicts:
        return
    missing = {path for path, data in bundle.items() if not arrives(plan, path, data)}
    assert missing - {*CLUTTER, *NEVER} <= set(plan.left_behind) <= missing
    assert not (plan.up_to_date and plan.left_behind)
    assert not missing & set(choices.included) & set(DATA)
    assert not (choices.weights and missing & set(MODELS))
    if FILENAME in plan.writes:
        receipt = parse_receipt(plan.writes[FILENAME], snapshot.repo)
    assert {*receipt.files, *receipt.included} & set(MODELS) <= set(choices.named)
    after = Snapshot(snapshot.repo, "1" * 40, plan.outcome)
    assert make_plan(bundle, after, receipt, (), diverted, choices).idle

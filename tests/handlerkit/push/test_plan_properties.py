"""Whatever the bundle, the repo, the receipt and the flags, no plan touches a file that is protected or not ours."""

from dataclasses import replace
from random import Random

from hypothesis import given, settings
from hypothesis import strategies as st

from handlerkit.hub.receipt import FILENAME, Receipt, parse_receipt
from handlerkit.hub.snapshot import Snapshot
from handlerkit.push.plan import IGNORED, LFS, make_plan

# Listed here, and not asked of the code under test.
PROTECTED = ["README.md", "readme.MD", ".gitattributes", ".env", "w.safetensors", "Config.json", "adapter_config.json"]
PROTECTED += ["tokenizer.json", "spiece.model", "preprocessor_config.json", "modeling_x.py"]
CODE = ["handler.py", "Handler.py", "model.py", "notes.txt", "sub", "sub/a.py", "common/vocab.py"]
PATHS = [*CODE, *PROTECTED, *(f"sub/{name}" for name in PROTECTED)]
TRICKS = ["", ".", "/", "sub/", "./README.md", "/README.md", "sub/../README.md", "README.md.", "sub\\..\\w", FILENAME]
CONTENTS = [b"a", b"b", b""]
entry = Snapshot("acme/model").entry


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
    plan = make_plan("me", *situation)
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
    plan = make_plan("me", bundle, snapshot, receipt, adopt)
    if plan.conflicts:
        return
    assert all(plan.outcome[path].oid == entry(data).oid for path, data in bundle.items() if path in CODE)
    if FILENAME in plan.writes:
        receipt = parse_receipt(plan.writes[FILENAME], snapshot.repo)
    assert make_plan("me", bundle, Snapshot(snapshot.repo, "1" * 40, plan.outcome), receipt).up_to_date

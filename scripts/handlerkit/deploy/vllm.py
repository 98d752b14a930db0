"""What the vLLM container would load for a commit, and what of the handler it would lose.

vLLM loads the repo that the endpoint names and runs none of its code. So the endpoint names the model's repo, which
need not be the handler's, and a variable says which commit of the handler that stands for.
"""

from collections.abc import Iterator
from dataclasses import replace

from ..common import env
from ..common.chat_request import ChatRequest
from ..common.fields import specs
from ..common.manifest import Deploy, Model
from ..common.model_variables import variable_names
from ..common.source import Source
from ..common.sources import Plan
from ..errors import Failure
from ..workspace import Handler, own_server, sampling_defaults
from ..workspace.baseline import Baseline, as_bytes
from ..workspace.bundle import listed
from ..workspace.starter_hashes import digest, of_chat_starter
from .commit import Code
from .record import VARIABLE, transition
from .release import BATCH_VARIABLE
from .settings import SOURCE, Settings
from .stack import planned_stack

UNSUPPORTED = ("t5", "mt5", "mllama")
READ_BY_VLLM = ("VLLM_", "HF_", "CUDA_", "NCCL_", "PYTORCH_", BATCH_VARIABLE)
SAMPLING_READ_BY_VLLM = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")  # In generation_config.json.
_OWN_SERVER = 'Use server = "handlerkit", which runs the handler as it is.'
_BARE_MODEL = "To serve the bare model all the same, set drop_code = true under [deploy]."


def for_vllm(
    code: Code, declared: Deploy, release: Settings, current: Settings | None, staged: Settings | None
) -> tuple[Settings, list[str]]:
    """The release with its model's repo and commit, and the warnings. `staged` is what a promotion takes over."""
    handler, snapshot = code.handler, code.snapshot
    if release.accelerator != "gpu" and not declared.image:
        fix = "Choose one under [hardware], or name a CPU build as `image` under [deploy]."
        raise Failure("vLLM's image needs a GPU.", fix, kind="vllm-needs-gpu")
    variables = transition(current, release).env  # With those from the dashboard.
    in_use = {name for name in variables if env.read(name, variables)} | release.secrets
    with planned_stack(code.hub, snapshot, release) as (folder, model, plan):
        _require_one_model(handler, plan)
        _require_chat_model(plan.base)
        if not declared.drop_code:
            _require_no_code(code, plan)
            _require_no_defaults(in_use)
        if plan.base.location != str(folder):
            _require_whole_repo(plan.base)
        repo, commit = snapshot.repo, snapshot.commit
        if not plan.base.local:
            repo, commit = plan.base.location, plan.base.commit
        warnings = list(_ignored(model, in_use))
        if _follows_a_branch(plan.base):
            if staged and staged.server == "vllm" and staged.repository == repo:
                commit = staged.revision
            else:
                fix = f"`handlerkit lock {handler.name}` pins it."
                warnings.append(f"{plan.base} is not pinned, so each deploy takes its newest commit. {fix}")
    assert commit
    variables = {**release.env, SOURCE: f"{snapshot.repo}@{snapshot.commit}"}
    return replace(release, repository=repo, revision=commit, env=variables), warnings


def _require_no_code(code: Code, plan: Plan) -> None:
    own = list(_edited_files(code, plan))
    if own:
        fix = f"{_OWN_SERVER} {_BARE_MODEL}"
        if all(path.startswith("common/") for path in own):
            fix += " If common/ is not edited but only older, run `handlerkit refresh` and push."
        problem = f"vLLM runs none of a handler's code, so what {listed(own)} adds to the chat starter would be lost."
        raise Failure(problem, fix, kind="code-lost")


def _edited_files(code: Code, plan: Plan) -> Iterator[str]:
    """The Python files that are neither the chat starter's nor `common/`, as the tool wrote them."""
    starter = of_chat_starter(code.handler)
    common = set[tuple[str, bytes]]()
    for baseline in filter(None, [Baseline.packaged(), Baseline.read(code.handler.common.parent)]):
        common.update((f"common/{name}", as_bytes(text)) for name, text in baseline.files.items())
    for path in sorted(code.snapshot.files):
        if not path.endswith(".py") or path == own_server.ENTRY:
            continue
        source = code.read(path)
        if (path, source) in common:  # Most files are, and parsing them all is slow.
            continue
        if path == "interface.py":
            source = _without_sampling_defaults(source, plan)
        originals = starter | {(name, digest(data)) for name, data in common if name == path}
        if (path, digest(source)) not in originals:
            yield path


def _without_sampling_defaults(interface: bytes, plan: Plan) -> bytes:
    """`new` copies them from the model's generation_config.json, where vLLM reads some of them too."""
    sampling = {name: value for name, value in sampling_defaults.of_plan(plan).items() if name in SAMPLING_READ_BY_VLLM}
    added = sampling_defaults.add_to_interface("", sampling).encode().splitlines()
    return b"\n".join(line for line in interface.splitlines() if not line or line not in added)


def _require_no_defaults(in_use: set[str]) -> None:
    lost = sorted(in_use & {spec.env for spec in specs(ChatRequest) if spec.env})
    if lost:
        problem = f"vLLM ignores {listed(lost)}, so its replies would differ from the handler's."
        raise Failure(problem, f"{_OWN_SERVER} {_BARE_MODEL}", kind="settings-lost")


def _require_one_model(handler: Handler, plan: Plan) -> None:
    attached = [f" --merge {adapter.name}" for adapter in plan.adapters if adapter.merge is False]
    bake = (
        f"Run `handlerkit bake {handler.name} --out DIR --upload REPO{''.join(attached)}`, "
        "and set BASE_MODEL under [deploy] to what it prints."
    )
    if plan.adapters:
        names = listed([adapter.name for adapter in plan.adapters])
        raise Failure(f"vLLM would load the base alone, and lose these adapters: {names}.", bake, kind="adapter-lost")
    if str(plan.tokenizer) != str(plan.base):
        raise Failure("vLLM would load the base's tokenizer, but the stack has another.", bake, kind="tokenizer-lost")


def _require_chat_model(base: Source) -> None:
    model_type = base.read_json("config.json").get("model_type")
    if model_type in UNSUPPORTED:
        raise Failure(f"vLLM does not run {model_type} models.", _OWN_SERVER, kind="not-for-vllm")
    if not (base.matching("chat_template.*") or base.optional_json("tokenizer_config.json").get("chat_template")):
        problem = "The model has no chat template, so vLLM would refuse every chat request."
        raise Failure(problem, _OWN_SERVER, kind="not-for-vllm")


def _require_whole_repo(base: Source) -> None:
    if base.local or base.subfolder or base.repo_type != "model":
        problem = "vLLM loads the top folder of a model repo, but the base lies elsewhere."
        raise Failure(problem, "Upload it as a repo of its own, and set BASE_MODEL to that.", kind="not-for-vllm")


def _follows_a_branch(base: Source) -> bool:
    return not base.local and base.pin_name not in base.pins and base.revision != base.commit


def _ignored(model: Model, in_use: set[str]) -> Iterator[str]:
    if model.quantization != "none":
        yield f"vLLM loads the weights as they are stored, and ignores quantization = {model.quantization!r}."
    unread = [name for name in in_use - {VARIABLE, SOURCE, *variable_names(model)} if not name.startswith(READ_BY_VLLM)]
    if unread:
        yield f"vLLM ignores {listed(sorted(unread))}. Clients must send such settings with each request."

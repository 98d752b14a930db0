"""Uses of the container's libraries that fail on its versions of them: names, arguments, and the packages they need."""

import ast
import re
from collections.abc import Iterator

from packaging.version import Version

from ...container import CONTAINER
from ...container.facts import exports
from ...workspace.imports import running
from ..finding import Finding, Severity
from ..model.architecture import class_is_too_new
from ..packages.requirements import how_to_add, how_to_upgrade
from ..subject import Subject
from .reading import Call

LOADS_A_MODEL = re.compile(
    r"transformers\.(pipeline|(AutoModel\w*|\w+For[A-Z]\w+|\w+Model)\.from_pretrained)"
    r"|peft\.AutoPeftModel\w*\.from_pretrained"
    r"|sentence_transformers\.(SentenceTransformer|CrossEncoder)"
)
QUANTIZES = ("load_in_4bit", "load_in_8bit")
DTYPE_SINCE = Version("4.56")
# Gone before the container's versions, so that no upgrade brings them back. Each with what took its place.
REMOVED = {
    "transformers.AdamW": "torch.optim.AdamW",
    "transformers.deepspeed": "transformers.integrations.deepspeed",
    "transformers.generation_utils": "transformers.generation",
    "transformers.top_k_top_p_filtering": "transformers.TopKLogitsWarper and TopPLogitsWarper",
    "transformers.Conversation": "a list of messages",
    "huggingface_hub.cached_download": "huggingface_hub.hf_hub_download",
    "peft.prepare_model_for_int8_training": "peft.prepare_model_for_kbit_training",
    "diffusers.utils.randn_tensor": "diffusers.utils.torch_utils.randn_tensor",
}


def check_libraries(subject: Subject) -> Iterator[Finding]:
    yield from _missing_imports(subject)
    for call in subject.calls:
        yield from _missing_attribute(subject, call)
        yield from _needed_packages(subject, call)
        if LOADS_A_MODEL.fullmatch(call.function):
            yield from _arguments(subject, call)


def _missing_imports(subject: Subject) -> Iterator[Finding]:
    for each in subject.graph.imports:
        if each.optional or each.level or subject.graph.locate(each) is not None:
            continue
        if not each.eager and each.top.replace("_", "-") in subject.locked:
            continue
        for dotted in [f"{each.module}.{name}" for name in each.names] or [each.module]:
            yield from _missing_name(subject, dotted, each.place, "error")


def _missing_attribute(subject: Subject, call: Call) -> Iterator[Finding]:
    """For `diffusers.NewPipeline.from_pretrained(...)`, after a plain `import diffusers`."""
    roots = [node for node in running(call.node.func) if isinstance(node, ast.Name)]
    if len(roots) != 1 or not call.module.is_imported(roots[0].id):
        return
    library = call.module.dotted(roots[0])
    if "." not in library and library.replace("_", "-") not in subject.locked:
        yield from _missing_name(subject, call.function, call.place, call.severity)


def _missing_name(subject: Subject, dotted: str, place: str, severity: Severity) -> Iterator[Finding]:
    parent, *names = dotted.split(".")
    package = parent.replace("_", "-")
    if parent not in exports() or subject.replaces(package):
        return
    for name in names:
        if parent not in exports() or not name.isidentifier() or name.startswith("_"):
            return
        if name not in exports()[parent]:
            break
        parent += f".{name}"
    else:
        return

    missing, version = f"{parent}.{name}", Version(CONTAINER.packages[package])
    if missing in REMOVED:
        problem = f"{missing} was removed before the container's {package} {version}."
        yield Finding(severity, "missing-name", place, problem, f"Use {REMOVED[missing]}.")
    elif not (parent == "transformers" and class_is_too_new(name, version)):  # The architecture check reports that.
        problem = f"The container's {package} {version} has no {missing}."
        fix = "If it is misspelt or was removed, use the current name. If it is new, get a newer version."
        yield Finding(severity, "missing-name", place, problem, f"{fix} {how_to_upgrade(subject, package)}")


def _needed_packages(subject: Subject, call: Call) -> Iterator[Finding]:
    keywords = call.keywords
    needs = {}
    if call.function.endswith(".BitsAndBytesConfig") or LOADS_A_MODEL.fullmatch(call.function):
        needs = {name: "bitsandbytes" for name in QUANTIZES if _may_be_true(keywords.get(name))}
    attention = keywords.get("attn_implementation")
    if attention and call.module.path(attention) == "flash_attention_2":
        needs["attn_implementation"] = "flash-attn"
    for keyword, package in needs.items():
        if subject.has(package):
            continue
        certain = isinstance(keywords[keyword], ast.Constant)
        severity = call.severity if certain else "warning"
        problem = f"`{keyword}` needs {package}, which is not in the container and is not declared."
        fix = how_to_add(subject, package, eager=False)
        if package == "flash-attn":  # It has no wheel, and takes hours to compile.
            fix = 'Write `attn_implementation="sdpa"`, which needs no package.'
        yield Finding(severity, "undeclared-import", call.place, problem, fix)


def _arguments(subject: Subject, call: Call) -> Iterator[Finding]:
    keywords, version = call.keywords, subject.version("transformers")
    if "dtype" in keywords and version < DTYPE_SINCE and not subject.has_unknown_version("transformers"):
        problem = f"transformers {version} does not know `dtype=`, which came with {DTYPE_SINCE}."
        yield Finding(call.severity, "argument", call.place, problem, "Write `torch_dtype=`.")
    for name in QUANTIZES:
        if name in keywords and version.major >= 5:
            problem = f"transformers {version} does not know `{name}=`."
            fix = f"Write `quantization_config=BitsAndBytesConfig({name}=True)`."
            yield Finding(call.severity, "argument", call.place, problem, fix)


def _may_be_true(node: ast.expr | None) -> bool:
    if isinstance(node, ast.Constant):
        return bool(node.value)
    return node is not None

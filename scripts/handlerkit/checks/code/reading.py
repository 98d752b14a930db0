"""What can be read off a module's source: where a name comes from, what a constant holds, what surrounds a call."""

import ast
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ...workspace.imports import children, running
from ..finding import Severity

JOINS_PATHS = ("os.path.join", "pathlib.Path", "pathlib.PurePath", "str", "os.path.abspath", "os.fspath")
MAX_DEPTH = 8
Function = ast.FunctionDef | ast.AsyncFunctionDef
SERVERS_CALL = ast.Call(ast.Name("EndpointHandler"), [ast.Name("path")], [])


@dataclass(frozen=True)
class Call:
    module: "Module"
    node: ast.Call
    place: str
    function: str  # With its module, such as `transformers.AutoModel.from_pretrained`.
    keywords: dict[str, ast.expr]
    severity: Severity  # For a fault in this call. Only a warning under a branch, or in a `try` that recovers.

    @property
    def name(self) -> str:
        return self.function.rpartition(".")[2]


class Module:
    def __init__(self, name: str, tree: ast.Module, calls: list[ast.Call]) -> None:
        """`calls` are those of all the author's modules."""
        self.name, self.tree = name, tree
        self._defaults = _used_defaults(tree, calls)
        self._origins: dict[str, str] = {}
        self._values: dict[str, ast.expr] = {}
        self._changed_entries: set[tuple[str, str]] = set()  # A dict's name, and a key.
        assignments: Counter[str] = Counter()
        for node in running(tree):
            self._origins.update(_imported_names(node))
            self._values.update(_assigned_values(node))
            assignments.update(_bound_by(node))
            self._changed_entries.update(_changed_entries(node))
        for target, count in assignments.items():
            if count > 1:  # Which value it has depends on the order in which the code runs.
                self._values.pop(target, None)

    def calls(self, node: ast.AST, severity: Severity = "error") -> Iterator[Call]:
        if isinstance(node, ast.Call):
            place = f"{self.name}:{node.lineno}"
            yield Call(self, node, place, self.dotted(node.func), self._keywords(node), severity)
        if isinstance(node, ast.If | ast.IfExp | ast.Match) or _goes_on_after_errors(node):
            severity = "warning"
        for child in children(node):
            yield from self.calls(child, severity)

    def dotted(self, node: ast.expr) -> str:
        """`np.load` is `numpy.load`."""
        first, dot, rest = ast.unparse(node).partition(".")
        return f"{self._origins.get(first, first)}{dot}{rest}"

    def is_imported(self, name: str) -> bool:
        return name in self._origins

    def value(self, node: ast.expr) -> ast.expr:
        """The value of a variable that is assigned only once; else the expression itself."""
        if isinstance(node, ast.Name | ast.Attribute):
            node = self._values.get(ast.unparse(node), node)
        return self._defaults.get(node, node)

    def _keywords(self, call: ast.Call) -> dict[str, ast.expr]:
        """With those of a `**options` or a `model_kwargs=` whose dict is written out."""
        found = {}
        for keyword in call.keywords:
            value = self.value(keyword.value)
            if keyword.arg in (None, "model_kwargs"):
                name = ast.unparse(keyword.value)
                entries = _entries(value).items()
                found.update({key: entry for key, entry in entries if (name, key) not in self._changed_entries})
            else:
                found[keyword.arg] = value
        return found

    def path(self, node: ast.expr, depth: int = 0) -> str | None:
        """The text of a path that is made of constants alone."""
        is_plain_text = False
        match self.value(node):
            case ast.Constant(value=str(text)):
                return text
            case ast.BinOp(left, ast.Add(), right):
                parts, is_plain_text = [left, right], True
            case ast.JoinedStr(values):
                parts, is_plain_text = values, True
            case ast.FormattedValue(value, conversion=-1, format_spec=None):
                parts = [value]
            case ast.BinOp(left, ast.Div(), right):
                parts = [left, right]
            case ast.Call(function, arguments) if arguments and self.dotted(function) in JOINS_PATHS:
                parts = arguments
            case _:
                return None
        if depth > MAX_DEPTH:
            return None
        texts = [self.path(part, depth + 1) for part in parts]
        if None in texts:
            return None
        if is_plain_text:
            return "".join(map(str, texts))
        return posixpath.join(*map(str, texts))


def read_modules(trees: dict[str, ast.Module]) -> list[Module]:
    calls = [node for tree in trees.values() for node in running(tree) if isinstance(node, ast.Call)]
    return [Module(name, tree, calls) for name, tree in trees.items()]


def string_literals(trees: Iterable[ast.Module]) -> set[str]:
    constants = [node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    return {value for value in constants if isinstance(value, str)}


def _imported_names(node: ast.AST) -> dict[str, str]:
    if isinstance(node, ast.ImportFrom):
        return {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    names = {}
    if isinstance(node, ast.Import):
        for alias in node.names:
            top = alias.name.partition(".")[0]
            names[alias.asname or top] = alias.name if alias.asname else top
    return names


def _assigned_values(node: ast.AST) -> dict[str, ast.expr]:
    match node:
        case ast.Assign(targets, value):
            return {ast.unparse(target): value for target in targets}
        case ast.AnnAssign(target=target, value=ast.expr() as value):
            return {ast.unparse(target): value}
    return {}


def _bound_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(ctx=ast.Store()) | ast.Attribute(ctx=ast.Store()):
            return [ast.unparse(node)]
        case ast.arg(arg=name):
            return [name]
    return []


def _changed_entries(node: ast.AST) -> list[tuple[str, str]]:
    match node:
        case ast.Subscript(owner, ast.Constant(value=str(key)), ast.Store() | ast.Del()):
            return [(ast.unparse(owner), key)]
        case ast.Call(ast.Attribute(owner, "pop"), [ast.Constant(value=str(key)), *_]):
            return [(ast.unparse(owner), key)]
    return []


def _entries(node: ast.expr) -> dict[str, ast.expr]:
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {str(key.value): value for key, value in pairs if isinstance(key, ast.Constant)}
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict":
        return {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}
    return {}


def _goes_on_after_errors(node: ast.AST) -> bool:
    return isinstance(node, ast.Try) and any(not isinstance(each.body[-1], ast.Raise) for each in node.handlers)


def _used_defaults(tree: ast.Module, calls: list[ast.Call]) -> dict[ast.expr, ast.expr]:
    """For each use of a parameter that some call leaves out, its default. A function is known by its name alone."""
    callers: dict[str, list[ast.Call]] = {}
    for call in [*calls, SERVERS_CALL]:
        name = getattr(call.func, "id", None) or getattr(call.func, "attr", "")
        callers.setdefault(name, []).append(call)
    constants = {ast.unparse(node.targets[0]): node.value for node in tree.body if isinstance(node, ast.Assign)}
    found: dict[ast.expr, ast.expr] = {}
    for name, function in _functions(tree):
        for parameter, default in _defaults(function).items():
            if any(_leaves_out(call, function, parameter) for call in callers.get(name, ())):
                value = constants.get(ast.unparse(default), default)
                found.update(dict.fromkeys(_readings(function, parameter), value))
    return found


def _functions(tree: ast.Module) -> Iterator[tuple[str, Function]]:
    """Each with the name by which it is called."""
    for node in tree.body:
        if isinstance(node, Function):
            yield node.name, node
        elif isinstance(node, ast.ClassDef):
            methods = [each for each in node.body if isinstance(each, Function)]
            for method in methods:
                yield node.name if method.name == "__init__" else method.name, method


def _defaults(function: Function) -> dict[str, ast.expr]:
    arguments = function.args
    positional = zip(reversed(_positional(function)), reversed(arguments.defaults), strict=False)
    by_keyword = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    return dict(positional) | {each.arg: default for each, default in by_keyword if default}


def _positional(function: Function) -> list[str]:
    names = [each.arg for each in [*function.args.posonlyargs, *function.args.args]]
    return [name for name in names if name not in ("self", "cls")]


def _leaves_out(call: ast.Call, function: Function, parameter: str) -> bool:
    if any(isinstance(each, ast.Starred) for each in call.args):
        return False
    if any(keyword.arg in (None, parameter) for keyword in call.keywords):
        return False
    return parameter not in _positional(function)[: len(call.args)]


def _readings(function: Function, parameter: str) -> list[ast.Name]:
    """Empty if the function reassigns the name, or an inner function has a parameter of that name."""
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    names = [node for node in nodes if isinstance(node, ast.Name) and node.id == parameter]
    is_assigned = any(isinstance(node.ctx, ast.Store) for node in names)
    is_hidden = any(isinstance(node, ast.arg) and node.arg == parameter for node in nodes)
    if is_assigned or is_hidden:
        return []
    return names

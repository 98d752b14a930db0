"""Parameters that are known to have their default value, because a call leaves them out."""

import ast
from collections.abc import Iterator

Function = ast.FunctionDef | ast.AsyncFunctionDef
SERVERS_CALL = ast.Call(ast.Name("EndpointHandler"), [ast.Name("path")], [])


def used_defaults(tree: ast.Module, calls: list[ast.Call]) -> dict[ast.expr, ast.expr]:
    """For each reading of such a parameter, the default. A function is known by its name alone."""
    callers: dict[str, list[ast.Call]] = {}
    for call in [*calls, SERVERS_CALL]:
        name = getattr(call.func, "id", None) or getattr(call.func, "attr", "")
        callers.setdefault(name, []).append(call)
    constants = _constants(tree)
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


def _constants(tree: ast.Module) -> dict[str, ast.expr]:
    return {ast.unparse(node.targets[0]): node.value for node in tree.body if isinstance(node, ast.Assign)}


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
    """None if the function gives the name another value, or an inner function has a parameter of that name."""
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    names = [node for node in nodes if isinstance(node, ast.Name) and node.id == parameter]
    is_assigned = any(isinstance(node.ctx, ast.Store) for node in names)
    is_hidden = any(isinstance(node, ast.arg) and node.arg == parameter for node in nodes)
    if is_assigned or is_hidden:
        return []
    return names

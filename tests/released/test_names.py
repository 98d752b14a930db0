"""Every released name stays importable, and takes the arguments that it took."""

import functools
import importlib
import inspect
from pathlib import Path

import pytest


def released():
    modules = {}
    for line in Path(__file__).with_name("names.txt").read_text().splitlines()[1:]:
        if line.startswith(" "):
            modules[next(reversed(modules))].append(line.strip())
        else:
            modules[line] = []
    return modules


def old_calls(parameters):
    """The positional and the keyword arguments of the shortest call, and of the longest in both styles."""
    stars = [index for index, name in enumerate(parameters) if name.startswith("*")]
    positional = [name.rstrip("=") for name in parameters[: min(stars, default=len(parameters))]]
    named = [name for name in parameters if not name.startswith("*")]
    everything = {name.rstrip("="): None for name in named}
    yield [], {name: None for name in named if not name.endswith("=")}
    yield [], everything
    yield positional, {name: None for name in everything if name not in positional}


@pytest.mark.parametrize(("path", "entries"), released().items(), ids=released())
def test_a_released_module(path, entries):
    module = importlib.import_module(path)
    for entry in entries:
        name, bracket, parameters = entry.removesuffix(")").partition("(")
        found = functools.reduce(getattr, name.split("."), module)
        if not bracket:
            continue
        for positional, keywords in old_calls([each for each in parameters.split(", ") if each]):
            bound = inspect.signature(found).bind(*positional, **keywords)
            assert all(bound.arguments[each] == each for each in positional), f"{entry} has another order"


def test_an_old_path_is_the_module_itself():
    from handlerkit import retry as old
    from handlerkit.hub import retry

    assert old is retry and retry.__name__ == retry.__spec__.name == "handlerkit.hub.retry"

"""Compiles a grammar in a child process first, since llguidance cannot be interrupted and some small ones take hours.

The child runs this file as a script, so it imports nothing of `common`.
"""

import json
import subprocess
import sys
import threading

MAX_SECONDS = 2  # Of CPU time, so that the limit does not depend on the load.
MAX_MEGABYTES = 1024
_MOST_WAIT = 30 * MAX_SECONDS
_CHILDREN = threading.Semaphore(2)


def compiles_in_time(grammars: list[str], limits: dict[str, int]) -> bool:
    """An invalid grammar passes if llguidance says so quickly."""
    task = json.dumps({"path": sys.path, "grammars": grammars, "limits": limits})
    command = [sys.executable, "-I", "-S", __file__]
    with _CHILDREN:
        try:
            child = subprocess.run(command, input=task, capture_output=True, text=True, timeout=_MOST_WAIT, check=False)
        except subprocess.TimeoutExpired:
            return False
    if child.returncode > 0:  # A limit ends it by a signal.
        raise RuntimeError(f"The process that tries grammars failed: {child.stderr[-300:]}")
    return child.returncode == 0


def _compile_all() -> None:
    task = json.load(sys.stdin)
    sys.path[:] = task["path"]
    import llguidance

    if sys.platform == "linux":  # Elsewhere, only the wait is limited.
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (MAX_SECONDS, MAX_SECONDS))
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEGABYTES << 20, MAX_MEGABYTES << 20))
    tokens, limits = llguidance.LLTokenizer("byte"), llguidance.LLParserLimits(**task["limits"])
    for grammar in task["grammars"]:
        llguidance.LLMatcher(tokens, grammar, log_level=0, limits=limits).compute_bitmask()


if __name__ == "__main__":
    _compile_all()

"""A push of several handlers: all are planned before any is written."""

from collections.abc import Sequence

from .. import output
from ..common.fields import nearest
from ..errors import Failure
from ..hub import Hub, Unreadable, repo_name
from ..hub.snapshot import Snapshot
from ..workspace import Handler
from ..workspace.protected import is_plain_path, protection
from .commit import commit
from .report import show_conflicts, show_plan, warn_of_unpushed_checks
from .state import Options, Push, ReadOnly, covered


def push_all(handlers: Sequence[Handler], options: Options) -> None:
    hub = Hub()
    names = [repo_name(handler, options.repo, options.namespace) for handler in handlers]
    pushes = [Push(hub, handler, options) for handler in handlers]
    for push in pushes:
        push.bundle.announce_omissions()
    _require_replaceable(pushes, options.replace)
    if not options.dry_run:
        hub.require_token()
    for push, name in zip(pushes, names, strict=True):
        _look(push, name)
    _require_separate_repos(pushes)
    _require_adoptable(pushes, options.adopt)
    _require_repos(pushes, options)
    busy = [push for push in pushes if not push.plan.idle]
    if busy:
        _check(busy, options, offline=not hub.token)
    for push in pushes:
        _ask_hub(push)
    for push in pushes:
        # Without a token, a repo that is not to be seen may well exist, and a diff against nothing would mislead.
        show_plan(push, diff=options.dry_run and bool(push.exists or hub.token))
        if options.check:
            warn_of_unpushed_checks(push)
    _require_no_conflicts(pushes)
    if options.dry_run:
        output.note("Dry run: nothing was written.")
    else:
        _write([push for push in pushes if push.plan.touched])


def _look(push: Push, name: str) -> None:
    hub = push.hub
    if "/" not in name and not hub.token:
        push.look_at(Snapshot(name))
        return
    repo = hub.full_name(name)
    try:
        push.look_at(hub.snapshot(repo) or Snapshot(repo))
    except Unreadable:
        if hub.token or not push.options.dry_run:
            raise
        push.look_at(Snapshot(repo))


def _require_separate_repos(pushes: Sequence[Push]) -> None:
    first: dict[str, Push] = {}
    for push in pushes:
        other = first.setdefault(push.repo.lower(), push)
        if other is not push:
            raise Failure(
                f"{other.handler.name} and {push.handler.name} both go to {push.repo}, but a repo holds one handler.",
                "Give each its own `repo` in endpoint.toml.",
            )


def _require_adoptable(pushes: Sequence[Push], adopt: Sequence[str]) -> None:
    known = {path for push in pushes for path in push.adoptable}
    for named in adopt:
        kind = _protected_kind(pushes, named, known)
        if kind and is_plain_path(named):
            problem = f"--adopt {named}: that is {kind}, which this flag never writes or deletes."
            fix = "Use --replace for a model's file. For the handler's own, name it in `include` under `[bundle]`."
            raise Failure(problem, fix)
        if not covered([named], known):
            raise Failure(
                f"--adopt {named}: the bundle has no such file.",
                f"Give its path in the repo, such as {nearest(named, sorted(known))}.",
            )


def _require_replaceable(pushes: Sequence[Push], replace: Sequence[str]) -> None:
    known = {path for push in pushes for path in push.replaceable}
    for named in replace:
        if covered([named], known):
            continue
        fix = "For the handler's own files, use --adopt."
        if known:
            fix = f"Give its path in the repo, such as {min(known)}. {fix}"
        raise Failure(f"--replace {named}: the bundle has no such model file.", fix, kind="not-replaceable")


def _protected_kind(pushes: Sequence[Push], named: str, known: set[str]) -> str | None:
    if any(named in push.included for push in pushes):
        return None  # The plan knows whether it is the handler's own.
    if any(push.plan.snapshot.is_in_lfs(named) for push in pushes):
        return "an LFS file"
    if any(path.startswith(f"{named}/") for path in known):
        return None  # A folder may have any name.
    return protection(named)


def _require_repos(pushes: Sequence[Push], options: Options) -> None:
    missing = [push.repo for push in pushes if not push.exists]
    if not missing:
        return
    problem = f"The Hub has no {', '.join(missing)} that this token can see"
    if not pushes[0].hub.token:
        output.note(
            f"There is no Hub token, so {', '.join(missing)} cannot be read. The plan is the one for a new repo, "
            "and cannot show conflicts."
        )
    elif options.create:
        output.note(f"To be created, as private: {', '.join(missing)}")
    elif options.dry_run:
        output.note(f"{problem}, so the real push needs --create.")
    else:
        raise Failure(f"{problem}.", "Check the name and the token's access, or add --create to make a private repo.")


def _check(pushes: Sequence[Push], options: Options, *, offline: bool) -> None:
    # Only here, since a push with nothing to do should not pay for the import.
    from ..checks import check_bundle, require_passing
    from ..checks.tokens import find_in_uploads, find_tokens

    if options.check and offline:  # As on a pull request from a fork, where a gated model would be a false alarm.
        output.note("There is no Hub token, so only the offline checks run.")
    findings = {}
    for push in pushes:
        if options.check:
            repo = push.repo if push.exists and not offline else None
            found = check_bundle(push.bundle, repo=repo, offline=offline)
        else:
            found = list(find_tokens(push.bundle))
        findings[push.handler] = [*found, *find_in_uploads(push.bundle, push.plan.writes)]
    require_passing(findings)


def _ask_hub(push: Push) -> None:
    if not push.plan.touched:
        return
    if push.exists and push.hub.token:
        try:
            push.ask_how_files_are_stored()
            return
        except ReadOnly:
            if not push.options.dry_run:
                raise
    if push.exists:
        output.note(f"Without a token that may write to {push.repo}, its .gitignore and LFS rules are not checked.")
    push.guess_how_files_are_stored()


def _require_no_conflicts(pushes: Sequence[Push]) -> None:
    stopped = [push.handler.name for push in pushes if push.plan.conflicts]
    if stopped:
        fix = f"Resolve the conflicts above for {', '.join(stopped)}."
        raise Failure("Nothing was committed, to any repo.", fix, kind="conflict")


def _write(pushes: Sequence[Push]) -> None:
    for push in pushes:
        if not push.exists:
            push.look_at(push.hub.create_private(push.repo))
            output.note(f"Created {push.repo}")
            _ask_hub(push)
            show_conflicts(push)
    _require_no_conflicts(pushes)
    for index, push in enumerate(pushes):
        try:
            if push.plan.touched:
                output.result(f"{push.handler.name}: {commit(push)}")
        except Failure:
            rest = [each.handler.name for each in pushes[index + 1 :]]
            if rest:
                output.note(f"Not pushed, after the failure of {push.handler.name}: {', '.join(rest)}")
            raise

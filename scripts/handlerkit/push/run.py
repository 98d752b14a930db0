"""A push of several handlers: all are planned before any is written."""

from collections.abc import Sequence
from dataclasses import dataclass

from .. import output
from ..common.fields import nearest
from ..errors import Failure
from ..hub import Hub, Unreadable, repo_name
from ..hub.snapshot import Snapshot
from ..workspace import Handler
from ..workspace.protected import is_plain_path, protection
from ..workspace.shipped import require_startable
from .commit import commit
from .job import Job, ReadOnly, covers
from .report import show_conflicts, show_plan, warn_of_unpushed_checks


@dataclass(frozen=True, kw_only=True)
class Options:
    repo: str | None = None
    namespace: str | None = None
    adopt: Sequence[str] = ()
    weights: bool = False
    replace: Sequence[str] = ()
    dry_run: bool = False
    create: bool = False
    pull_request: bool = False
    check: bool = True


def push(handlers: Sequence[Handler], options: Options) -> None:
    hub = Hub()
    names = [repo_name(handler, options.repo, options.namespace) for handler in handlers]
    jobs = [Job(hub, handler, options.adopt, weights=options.weights, replace=options.replace) for handler in handlers]
    for job in jobs:
        job.bundle.announce_omissions()
    _require_replaceable(jobs, options.replace)
    if not options.dry_run:
        hub.require_token()
    for job, name in zip(jobs, names, strict=True):
        _look(job, name, options)
    _require_separate_repos(jobs)
    _require_adoptable(jobs, options.adopt)
    _require_repos(jobs, options)
    _check([job for job in jobs if not job.plan.idle], options)
    for job in jobs:
        _ask_hub(job, options)
    for job in jobs:
        # Without a token, a repo that is not to be seen may well exist, and a diff against nothing would mislead.
        show_plan(job, diff=options.dry_run and bool(job.exists or hub.token))
        if options.check:
            warn_of_unpushed_checks(job)
    _require_no_conflicts(jobs)
    if options.dry_run:
        output.note("Dry run: nothing was written.")
    else:
        _write([job for job in jobs if job.plan.touched], options)


def _look(job: Job, name: str, options: Options) -> None:
    hub = job.hub
    if "/" not in name and not hub.token:
        job.look_at(Snapshot(name))
        return
    repo = hub.full_name(name)
    try:
        job.look_at(hub.snapshot(repo) or Snapshot(repo))
    except Unreadable:
        if hub.token or not options.dry_run:
            raise
        job.look_at(Snapshot(repo))


def _require_separate_repos(jobs: Sequence[Job]) -> None:
    first: dict[str, Job] = {}
    for job in jobs:
        other = first.setdefault(job.repo.lower(), job)
        if other is not job:
            raise Failure(
                f"{other.handler.name} and {job.handler.name} both go to {job.repo}, but a repo holds one handler.",
                "Give each its own `repo` in endpoint.toml.",
            )


def _require_adoptable(jobs: Sequence[Job], adopt: Sequence[str]) -> None:
    known: set[str] = set()
    for job in jobs:
        known |= job.adoptable
    for named in adopt:
        kind = _protected_kind(jobs, named, known)
        if kind and is_plain_path(named):
            problem = f"--adopt {named}: that is {kind}, which this flag never writes or deletes."
            fix = "Use --replace for a model's file. For the handler's own, name it in `include` under `[bundle]`."
            raise Failure(problem, fix)
        if not any(covers(named, path) for path in known):
            raise Failure(
                f"--adopt {named}: the bundle has no such file.",
                f"Give its path in the repo, such as {nearest(named, sorted(known))}.",
            )


def _require_replaceable(jobs: Sequence[Job], replace: Sequence[str]) -> None:
    known: set[str] = set()
    for job in jobs:
        known |= job.replaceable
    for named in replace:
        if any(covers(named, path) for path in known):
            continue
        fix = "For the handler's own files, use --adopt."
        if known:
            fix = f"Give its path in the repo, such as {min(known)}. {fix}"
        raise Failure(f"--replace {named}: the bundle has no such model file.", fix, kind="not-replaceable")


def _protected_kind(jobs: Sequence[Job], named: str, known: set[str]) -> str | None:
    if any(named in job.included for job in jobs):
        return None  # The plan knows whether it is the handler's own.
    for job in jobs:
        remote = job.plan.snapshot.files.get(named)
        if remote and remote.lfs_sha256:
            return "an LFS file"
    if any(path.startswith(f"{named}/") for path in known):
        return None  # A folder may have any name.
    return protection(named)


def _require_repos(jobs: Sequence[Job], options: Options) -> None:
    missing = [job.repo for job in jobs if not job.exists]
    if not missing:
        return
    problem = f"The Hub has no {', '.join(missing)} that this token can see"
    if not jobs[0].hub.token:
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


def _check(jobs: Sequence[Job], options: Options) -> None:
    if not jobs:
        return
    from .. import checks  # Only here, since a push with nothing to do should not pay for the import.
    from ..checks.tokens import find_in_uploads

    handlers = [job.handler for job in jobs]
    if not options.check:
        checks.require_no_tokens(handlers)
        for job in jobs:
            require_startable(job.bundle)
    elif jobs[0].hub.token:
        checks.require_passing(handlers, {job.handler.name: job.repo for job in jobs if job.exists})
    else:  # As on a pull request from a fork, where every gated or private model would be a false alarm.
        output.note("There is no Hub token, so only the offline checks run.")
        checks.require_passing(handlers, offline=True)

    secrets = []
    for job in jobs:  # The checks pass over what only a push can know to be leaving the machine.
        secrets += [checks.describe(job.handler, each) for each in find_in_uploads(job.bundle, job.plan.writes)]
    if secrets:
        output.note("\n".join(secrets))
        raise Failure("The files to upload hold a secret.", "Correct the errors above.", kind="checks")


def _ask_hub(job: Job, options: Options) -> None:
    if not job.plan.touched:
        return
    if job.exists and job.hub.token:
        try:
            job.ask_how_files_are_stored(pull_request=options.pull_request)
            return
        except ReadOnly:
            if not options.dry_run:
                raise
    if job.exists:
        output.note(f"Without a token that may write to {job.repo}, its .gitignore and LFS rules are not checked.")
    job.guess_how_files_are_stored()


def _require_no_conflicts(jobs: Sequence[Job]) -> None:
    stopped = [job.handler.name for job in jobs if job.plan.conflicts]
    if stopped:
        fix = f"Resolve the conflicts above for {', '.join(stopped)}."
        raise Failure("Nothing was committed, to any repo.", fix, kind="conflict")


def _write(jobs: Sequence[Job], options: Options) -> None:
    for job in jobs:
        if not job.exists:
            job.look_at(job.hub.create_private(job.repo))
            output.note(f"Created {job.repo}")
            _ask_hub(job, options)
            show_conflicts(job)
    _require_no_conflicts(jobs)
    for index, job in enumerate(jobs):
        try:
            if job.plan.touched:
                output.result(f"{job.handler.name}: {commit(job, pull_request=options.pull_request)}")
        except Failure:
            rest = [each.handler.name for each in jobs[index + 1 :]]
            if rest:
                output.note(f"Not pushed, after the failure of {job.handler.name}: {', '.join(rest)}")
            raise

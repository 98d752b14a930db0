"""One change to an endpoint: print the plan, ask, apply it, and undo it if it does not work."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from huggingface_hub import InferenceEndpoint

from .. import output
from ..common.manifest import Hardware
from ..errors import Failure
from .cost import Quote
from .record import VARIABLE, deployed_release, read_record, transition, ways_back
from .rollout import ASLEEP, FAILED, PAUSED, RUNNING, UPDATING, WORKING, Rollout, just_updated
from .settings import DEFAULT_SCALING, SCALARS, Container, Settings, access_row, place
from .target import require_consent
from .trial import NotWorking, examples_for

TRIAL_SECONDS = 30.0  # A release that hangs must not hold up its replacement.
_TRY_AGAIN = "Correct the cause, push and deploy again."


@dataclass
class Change:
    rollout: Rollout
    endpoint: InferenceEndpoint | None  # As it is now; None if it is to be created.
    release: Settings
    hardware: Hardware  # For the cloud and region, which only a new endpoint can choose.
    access: str = "private"  # Likewise.
    alternatives: Sequence[Settings] = ()  # To try in turn if `release` does not work.
    going_back: bool = False

    @cached_property
    def current(self) -> Settings | None:
        return Settings.of(self.endpoint) if self.endpoint else None

    @property
    def state(self) -> str | None:
        return self.endpoint.status if self.endpoint else None

    @property
    def audience(self) -> str:
        """The access that the endpoint has, or will have."""
        return self.endpoint.type if self.endpoint else self.access

    @cached_property
    def wanted(self) -> Settings:
        """As planned. `_apply` keeps it at the settings that it last put on the endpoint."""
        return transition(self.current, self.release, working=self.state in WORKING)

    @property
    def sends_settings(self) -> bool:
        """A secret may have been rotated, and there is no reading the old value to find out."""
        return self.wanted != self.current or bool(self.rollout.secrets) or self.state in FAILED

    def carry_out(self, price: Quote, warnings: list[str], *, dry_run: bool, ask: bool) -> None:
        output.result(self._title())
        output.table([("", name, self.rollout.hide(value)) for name, value in [*self._plan(), *price.rows]])
        for warning in [*warnings, *price.warnings]:
            output.note(f"warning: {warning}")
        if dry_run:
            output.note("Dry run: nothing was changed.")
            return
        if ask:
            self._confirm()
        url = self._apply()
        output.note(f"{self.rollout.label} serves {self.wanted.label}")
        output.result(url)

    def _title(self) -> str:
        label = self.rollout.label
        if self.endpoint is None:
            return f"Create {label} on {place(self.hardware)}"
        state = self.state
        if state == PAUSED:
            state = f"{state}, to be resumed"
        if self.sends_settings:
            return f"Update {label} ({state})"
        return f"Nothing to change in {label} ({state})"

    def _plan(self) -> Iterator[tuple[str, str]]:
        current, wanted = self.current or self.wanted, self.wanted
        yield access_row(self.audience)
        for name in SCALARS:
            if getattr(wanted, name) is not None:
                yield name.replace("_", " "), _step(getattr(current, name), getattr(wanted, name))
        before = _describe(current.container or Container())
        for name, value in _describe(wanted.container or Container()).items():
            if value or before[name]:
                yield name, _step(before[name], value or "unset")
        for name in sorted((wanted.env.keys() | current.env.keys()) - {VARIABLE}):
            if name in self.release.env:
                yield f"variable {name}", _step(current.env.get(name), wanted.env.get(name))
            else:  # A value from the dashboard may be sensitive.
                yield f"variable {name}", "kept" if name in wanted.env else "removed"
        for name in sorted(wanted.secrets):
            yield f"secret {name}", "from this environment" if name in self.rollout.secrets else "kept"

    def _confirm(self) -> None:
        wanted = self.wanted
        until = f"it has been idle for {wanted.scale_to_zero_timeout} minutes"
        if wanted.min_replica:
            until = "it is paused"
        require_consent(
            f"This bills {self.rollout.namespace} for up to {wanted.max_replica} x {wanted.instance_type} "
            f"{wanted.instance_size}, until {until}."
        )
        endpoint = self.rollout.fetch()
        settings = Settings.of(endpoint) if endpoint else None
        if settings != self.current or (endpoint and endpoint.type != self.audience):
            raise Failure(f"{self.rollout.label} has changed since that plan was made.", "Run the command again.")
        self.endpoint = endpoint  # Its state may have moved on while the question stood.

    def _apply(self) -> str:
        """Returns the URL of the working endpoint."""
        label, send = self.rollout.label, self.sends_settings
        if self.endpoint and self.endpoint.url and self.state == ASLEEP and not send:
            output.note(f"{label} is asleep, so it was not tested. `handlerkit call` wakes it with an example.")
            return self.endpoint.url
        same_release = self.wanted == self.current
        if send:
            self._record_the_way_back()
        try:
            try:
                return self._put_first_that_works(self.endpoint, self.alternatives, send=send)
            except NotWorking as error:
                self.rollout.explain(error)
                raise self._undo(same_release) from None
        except KeyboardInterrupt:
            output.note(f"{label} carries on, and may be billed. Deploy again to finish, or roll back.")
            raise

    def _record_the_way_back(self) -> None:
        """The deploy that put the current settings there may have been interrupted, so they are tested first."""
        if self.endpoint and self.current:
            passed = self._passes(self.endpoint, self.current)
            current = replace(self.current, passed=passed is True)
            self.wanted = transition(current, self.release, working=passed is not False)

    def _passes(self, endpoint: InferenceEndpoint, current: Settings) -> bool | None:
        """None if it cannot be tested. An endpoint that is not running is not started for this."""
        if endpoint.status in (*FAILED, UPDATING):
            return False
        rollout, record = self.rollout, read_record(current)
        if not current.env.keys() >= set(record.variables):
            output.note(f"{current.label} lacks variables that its deploy set, so it is not kept as the way back.")
            return False
        if endpoint.status != RUNNING or not endpoint.url or just_updated(endpoint) or current.lacks_key:
            return None
        try:
            examples = examples_for(rollout.hub, replace(current, first_only=record.first_only))
            trial = rollout.trial(current, examples, was_live=True)
            for example in examples:
                trial.ask(endpoint.url, example, min(rollout.timeout, TRIAL_SECONDS))
        except NotWorking:
            if record.revision is None:  # Made in the dashboard, so there is nothing else to return to.
                return None
            output.note(f"{current.label} fails an example, so it is not kept as the way back.")
            return False
        except (Failure, ValueError) as error:
            output.note(f"{current.label} could not be tested: {getattr(error, 'problem', error)}")
            return None
        return True

    def _put_first_that_works(
        self, endpoint: InferenceEndpoint | None, alternatives: Sequence[Settings], *, send: bool = True
    ) -> str:
        for alternative in alternatives:
            try:
                return self._put(endpoint, send=send)
            except NotWorking as error:
                self.rollout.explain(error)
            self._turn_to(alternative)
            endpoint, send = self.rollout.look(), True
        return self._put(endpoint, send=send)

    def _turn_to(self, release: Settings) -> None:
        output.note(f"Returning to {release.label}")
        self.wanted = transition(self.wanted, release, working=False)
        self.going_back = True

    def _put(self, endpoint: InferenceEndpoint | None, *, send: bool) -> str:
        rollout, settings = self.rollout, self.wanted
        examples = rollout.patiently(lambda: examples_for(rollout.hub, settings))
        trial = rollout.trial(settings, examples, was_live=self.going_back)
        if endpoint is None:
            rollout.create(settings, self.hardware, self.access)
            return rollout.verify(trial, before=None)

        answer = endpoint
        if send:
            answer = rollout.update(settings, Container.of(endpoint))
        changed = send or just_updated(endpoint)
        if answer.status == PAUSED:
            answer = rollout.resume()
            changed = True
        stale = None
        if changed and answer.status == endpoint.status and answer.status != ASLEEP:
            stale = answer.status
        return rollout.verify(trial, before=Settings.of(endpoint), stale=stale)

    def _undo(self, same_release: bool) -> Failure:
        """Returns the failure that says where that leaves the endpoint."""
        label, releases = self.rollout.label, ways_back(self.wanted)
        if same_release and self.state not in FAILED and deployed_release(self.wanted).passed:
            releases = []  # This is itself the last release that passed.
        try:
            if releases and self.state == PAUSED:
                self.rollout.pause()
                self._turn_to(releases[0])
                self.rollout.update(self.wanted, Container.of(self.rollout.look()))
                return Failure(
                    f"The update failed, and {label} is paused again, on {self.wanted.label}.", kind="undone"
                )
            if releases:
                self._turn_to(releases[0])
                self._put_first_that_works(self.rollout.look(), releases[1:])
                return Failure(f"The update failed, and {label} is back on {self.wanted.label}.", kind="undone")
            if self.state in (None, PAUSED, "failed"):
                self.rollout.pause()
                return Failure(f"{label} was paused, so that it is not billed.", _TRY_AGAIN, kind="no-way-back")
            # It may still be serving, which a pause would end.
            return Failure(f"{label} has no other revision to return to.", _TRY_AGAIN, kind="no-way-back")
        except (Failure, ValueError) as error:
            return Failure(
                f"Undoing that failed too: {error}",
                f"{label} needs attention in the dashboard, and may be billed.",
                kind="undo-failed",
            )


def _describe(container: Container) -> dict[str, object]:
    """Of the platform's server only the name is shown, since its command comes from the dashboard."""
    [(metric, threshold)] = container.scaling.items()
    rows: dict[str, object] = {
        "server": container.server,
        "image": container.image.get("url"),
        "port": container.image.get("port"),
        "health route": container.image.get("healthRoute"),
        "command": shlex.join([*container.command, *container.args]),
        "scales out at": f"{threshold:g} {metric} a replica",
    }
    if container.server == "platform":
        rows |= dict.fromkeys(("image", "port", "health route", "command"))
        if container.scaling == DEFAULT_SCALING:
            rows["scales out at"] = None
    return rows


def _step(old: object, new: object) -> str:
    if old == new:
        return str(new)
    if old is None:
        return f"unset -> {new}"
    return f"{old} -> {new}"

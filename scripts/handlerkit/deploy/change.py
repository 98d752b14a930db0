"""One change to an endpoint: shown, agreed to, made, and undone if it does not work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from huggingface_hub import InferenceEndpoint

from .. import output
from ..common.manifest import Hardware
from ..errors import Failure
from . import plan
from .consent import require_consent
from .container import Container
from .incumbent import Verdict, judge
from .logs import explain_failure
from .record import deployed_release, transition, ways_back
from .rollout import ASLEEP, FAILED, PAUSED, WORKING, NotWorking, Rollout, just_updated
from .settings import Settings
from .trial import examples_for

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
        """As planned. `make` keeps it at the settings that it last put on the endpoint."""
        return transition(self.current, self.release, working=self.state in WORKING)

    @property
    def sends_settings(self) -> bool:
        """A secret may have been rotated, and there is no reading the old value to find out."""
        return self.wanted != self.current or bool(self.rollout.secrets) or self.state in FAILED

    def show(self, price_rows: Sequence[tuple[str, str]] = ()) -> None:
        output.result(self._title())
        current = self.current or self.wanted
        rows = [
            plan.access_row(self.audience),
            *plan.setting_rows(current, self.wanted),
            *plan.container_rows(current, self.wanted),
            *plan.variable_rows(current, self.wanted, ours=self.release.env),
            *plan.secret_rows(self.wanted, sent=self.rollout.secrets),
            *price_rows,
        ]
        output.table([("", name, self.rollout.hide(value)) for name, value in rows])

    def confirm(self) -> None:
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

    def make(self) -> str:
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
                self._explain(error)
                raise self._undo(same_release) from None
        except KeyboardInterrupt:
            output.note(f"{label} carries on, and may be billed. Deploy again to finish, or roll back.")
            raise

    def _title(self) -> str:
        label = self.rollout.label
        if self.endpoint is None:
            return f"Create {label} on {plan.place(self.hardware)}"
        state = self.state
        if state == PAUSED:
            state = f"{state}, to be resumed"
        if self.sends_settings:
            return f"Update {label} ({state})"
        return f"Nothing to change in {label} ({state})"

    def _record_the_way_back(self) -> None:
        """The deploy that put the current settings there may have been cut short, so they are tested first."""
        if self.endpoint is None or self.current is None:
            return
        verdict = judge(self.rollout, self.endpoint)
        current = replace(self.current, passed=verdict is Verdict.PASSED)
        self.wanted = transition(current, self.release, working=verdict is not Verdict.FAILED)

    def _put_first_that_works(
        self, endpoint: InferenceEndpoint | None, alternatives: Sequence[Settings], *, send: bool = True
    ) -> str:
        for alternative in alternatives:
            try:
                return self._put(endpoint, send=send)
            except NotWorking as error:
                self._explain(error)
            self._turn_to(alternative)
            endpoint, send = self.rollout.look(), True
        return self._put(endpoint, send=send)

    def _explain(self, error: NotWorking) -> None:
        """Before the undoing, whose start would push the cause out of the log."""
        output.note(f"error: {error}")
        rollout = self.rollout
        explain_failure(rollout.hub, rollout.namespace, rollout.name, rollout.secrets.values())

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

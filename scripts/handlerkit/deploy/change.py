"""One change to an endpoint: shown, agreed to, made, and undone if it does not work."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from huggingface_hub import InferenceEndpoint

from .. import output
from ..common.manifest import Hardware
from ..errors import Failure
from .record import VARIABLE, previous_release, transition
from .release import first_example
from .rollout import ASLEEP, FAILED, PAUSED, WORKING, NotWorking, Rollout
from .settings import SCALARS, Settings


@dataclass
class Change:
    rollout: Rollout
    endpoint: InferenceEndpoint | None  # As it is now; None if it is to be created.
    release: Settings
    hardware: Hardware  # For the cloud and region, which only a new endpoint can choose.

    @cached_property
    def current(self) -> Settings | None:
        return Settings.of(self.endpoint) if self.endpoint else None

    @property
    def state(self) -> str | None:
        return self.endpoint.status if self.endpoint else None

    @cached_property
    def wanted(self) -> Settings:
        return transition(self.current, self.release, working=self.state in WORKING)

    @property
    def sends_settings(self) -> bool:
        """A secret may have been rotated, and there is no reading the old value to find out."""
        return self.wanted != self.current or bool(self.rollout.secrets) or self.state in FAILED

    def show(self) -> None:
        if self.endpoint is None:
            output.result(f"Create {self.rollout.label} on {self.hardware.vendor} {self.hardware.region}")
        else:
            verb = "Update" if self.sends_settings else "Nothing to change in"
            resumed = ", to be resumed" if self.state == PAUSED else ""
            output.result(f"{verb} {self.rollout.label} ({self.state}{resumed})")
        output.table([("", name, value) for name, value in self._rows()])

    def confirm(self) -> None:
        wanted = self.wanted
        until = "it is paused" if wanted.min_replica else f"it has been idle for {wanted.scale_to_zero_timeout} minutes"
        output.note(
            f"This bills {self.rollout.namespace} for up to {wanted.max_replica} x {wanted.instance_type} "
            f"{wanted.instance_size}, until {until}. Go ahead? [y/N]"
        )
        answer = sys.stdin.readline() if sys.stdin else ""
        if answer.strip().lower() not in ("y", "yes"):
            raise Failure(f"Nothing was changed.{'' if answer else ' To go ahead without being asked, add --yes.'}")
        now = self.rollout.fetch()
        if (Settings.of(now) if now else None) != self.current:
            raise Failure(f"{self.rollout.label} has changed since that plan was made. Run the command again.")

    def make(self) -> str:
        """Returns the URL of the working endpoint."""
        if self.endpoint and self.endpoint.url and self.state == ASLEEP and not self.sends_settings:
            return self.endpoint.url  # Waking it would cost money and show nothing new.
        try:
            return self._put(self.wanted, self.endpoint, send=self.sends_settings)
        except NotWorking as error:
            output.note(f"error: {error}")
            raise Failure(self._undo()) from None
        except KeyboardInterrupt:
            output.note(f"{self.rollout.label} carries on, and may be billed. Deploy again to finish, or roll back.")
            raise

    def _put(self, settings: Settings, endpoint: InferenceEndpoint | None, *, send: bool = True) -> str:
        rollout = self.rollout
        snapshot = rollout.hub.snapshot(settings.repository, settings.revision)
        example = first_example(rollout.hub, snapshot) if snapshot else None
        if endpoint is None:
            rollout.create(settings, self.hardware)
            return rollout.prove(settings, example, before=None)
        answer = rollout.update(settings) if send else endpoint
        if answer.status == PAUSED:
            answer, send = rollout.resume(), True
        stale = answer.status if send and answer.status == endpoint.status != ASLEEP else None
        return rollout.prove(settings, example, before=Settings.of(endpoint), stale=stale)

    def _undo(self) -> str:
        """Returns the sentence that says where that leaves the endpoint."""
        label, back = self.rollout.label, self._fallback()
        try:
            if back and self.state != PAUSED:
                output.note(f"Returning to {back.label}")
                self._put(back, self.rollout.fetch() or self.endpoint)
                return f"The update failed, and {label} is back on {back.label}."
            if self.state not in (None, PAUSED, "failed"):  # It may still be serving, which a pause would end.
                return f"{label} has no other revision to return to. Correct the cause, push and deploy again."
            self.rollout.pause()
            if back:
                self.rollout.update(back)
                return f"The update failed, and {label} is paused again, on {back.label}."
            return f"{label} was paused, so that it is not billed. Correct the cause, push and deploy again."
        except (Failure, ValueError) as error:
            return f"Undoing that failed too, so {label} needs attention in the dashboard, and may be billed. {error}"

    def _fallback(self) -> Settings | None:
        if self.current is None:
            return None
        if self.state in WORKING:
            return self.current if self.wanted != self.current else None
        previous = previous_release(self.wanted)
        return transition(self.wanted, previous, working=False) if previous else None

    def _rows(self) -> Iterator[tuple[str, str]]:
        wanted, current, hide = self.wanted, self.current or self.wanted, self.rollout.hide
        for name in SCALARS:
            old, new = getattr(current, name), getattr(wanted, name)
            if new is not None:
                yield name.replace("_", " "), _step(old, new)
        for name in sorted((wanted.env.keys() | current.env.keys()) - {VARIABLE}):
            old, new = current.env.get(name), wanted.env.get(name)
            if name not in self.release.env:  # The dashboard's values are not ours to print.
                yield f"variable {name}", "removed" if new is None else "kept"
            else:
                yield f"variable {name}", hide(_step(old, new))
        for name in sorted(wanted.secrets):
            yield f"secret {name}", "from this environment" if name in self.rollout.secrets else "kept"


def _step(old: object, new: object) -> str:
    return str(new) if old == new else f"{'unset' if old is None else old} -> {new}"

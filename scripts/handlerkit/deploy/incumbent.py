"""Whether what an endpoint runs before a change is fit to be the way back."""

from dataclasses import replace
from enum import Enum, auto

from huggingface_hub import InferenceEndpoint

from .. import output
from ..errors import Failure
from .record import read_record
from .release import example_of
from .rollout import FAILED, RUNNING, UPDATING, NotWorking, Rollout, just_updated
from .settings import Settings

TRIAL_SECONDS = 30.0  # A release that hangs must not hold up its replacement.


class Verdict(Enum):
    PASSED = auto()
    FAILED = auto()
    UNTESTED = auto()


def judge(rollout: Rollout, endpoint: InferenceEndpoint) -> Verdict:
    """Costs one request at most. An endpoint that is not running is not started for this."""
    if endpoint.status in (*FAILED, UPDATING):
        return Verdict.FAILED
    current = Settings.of(endpoint)
    record = read_record(current)
    if not current.env.keys() >= set(record.variables):
        output.note(f"{current.label} lacks variables that its deploy set, so it is not kept as the way back.")
        return Verdict.FAILED
    if endpoint.status != RUNNING or not endpoint.url or just_updated(endpoint):
        return Verdict.UNTESTED

    trial = replace(rollout, timeout=min(rollout.timeout, TRIAL_SECONDS))
    try:
        example = example_of(rollout.hub, current)
        if example:
            trial.ask(endpoint.url, *example)
    except NotWorking:
        if record.revision is None:  # Made in the dashboard, so there is nothing else to return to.
            return Verdict.UNTESTED
        output.note(f"{current.label} fails its example, so it is not kept as the way back.")
        return Verdict.FAILED
    except (Failure, ValueError) as error:
        output.note(f"{current.label} could not be tested: {getattr(error, 'problem', error)}")
        return Verdict.UNTESTED
    return Verdict.PASSED

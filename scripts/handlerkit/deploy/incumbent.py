"""Whether what an endpoint runs before a change is fit to be the way back."""

from dataclasses import replace
from enum import Enum, auto

from huggingface_hub import InferenceEndpoint

from .. import output
from ..errors import Failure
from .record import read_record
from .rollout import FAILED, RUNNING, UPDATING, NotWorking, Rollout, just_updated
from .settings import Settings
from .trial import examples_for, lacks_key

TRIAL_SECONDS = 30.0  # A release that hangs must not hold up its replacement.


class Verdict(Enum):
    PASSED = auto()
    FAILED = auto()
    UNTESTED = auto()


def judge(rollout: Rollout, endpoint: InferenceEndpoint) -> Verdict:
    """Costs one request an example. An endpoint that is not running is not started for this."""
    if endpoint.status in (*FAILED, UPDATING):
        return Verdict.FAILED
    current = Settings.of(endpoint)
    record = read_record(current)
    if not current.env.keys() >= set(record.variables):
        output.note(f"{current.label} lacks variables that its deploy set, so it is not kept as the way back.")
        return Verdict.FAILED
    if endpoint.status != RUNNING or not endpoint.url or just_updated(endpoint) or lacks_key(current):
        return Verdict.UNTESTED

    try:
        examples = examples_for(rollout.hub, replace(current, first_only=record.first_only))
        trial = rollout.trial(current, examples, was_live=True)
        for example in trial.examples:
            trial.ask(endpoint.url, example, min(rollout.timeout, TRIAL_SECONDS))
    except NotWorking:
        if record.revision is None:  # Made in the dashboard, so there is nothing else to return to.
            return Verdict.UNTESTED
        output.note(f"{current.label} fails an example, so it is not kept as the way back.")
        return Verdict.FAILED
    except (Failure, ValueError) as error:
        output.note(f"{current.label} could not be tested: {getattr(error, 'problem', error)}")
        return Verdict.UNTESTED
    return Verdict.PASSED

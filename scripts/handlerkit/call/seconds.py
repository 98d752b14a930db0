"""A length of time on the command line."""

import argparse
import math

from .sender import DEFAULT_TIMEOUT, DEFAULT_WAIT

LONGEST = 86_400


def add_patience_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--wait", metavar="SECONDS", type=seconds, default=DEFAULT_WAIT, help="for it to wake (default: %(default)g)")
    add("--timeout", metavar="SECONDS", type=seconds, default=DEFAULT_TIMEOUT, help="a reply (default: %(default)g)")


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= LONGEST:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0 to {LONGEST}")
    return value


def positive_seconds(text: str) -> float:
    value = seconds(text)
    if value == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return value

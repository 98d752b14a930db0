"""Counts, amounts and lengths of time on the command line."""

import argparse
import math

from .sender import DEFAULT_TIMEOUT, DEFAULT_WAIT

LONGEST_SECONDS = 86_400


def add_patience_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--wait", metavar="SECONDS", type=seconds, default=DEFAULT_WAIT, help="for it to wake (default: %(default)g)")
    add("--timeout", metavar="SECONDS", type=seconds, default=DEFAULT_TIMEOUT, help="a reply (default: %(default)g)")


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def amount(text: str, most: float = math.inf) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= most:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to {most:g}")
    return value


def fraction(text: str) -> float:
    return amount(text, most=1)


def seconds(text: str) -> float:
    return amount(text, most=LONGEST_SECONDS)


def positive_seconds(text: str) -> float:
    value = seconds(text)
    if value == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")
    return value

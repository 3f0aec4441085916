"""Compares subjects that differ by less than a shared machine's speed does from turn to turn."""

import statistics


def in_turns(subjects, measure, count):
    """Each turn measures all subjects, in the opposite order to the last. The first warms up."""
    names = list(subjects)
    turns = [
        {name: measure(subjects[name]) for name in (names if number % 2 else reversed(names))}
        for number in range(1 + count)
    ]
    return turns[1:]


def ratio(turns, figure, name, to):
    """The median of each turn's own ratio, in which a drift of the machine cancels out."""
    return statistics.median(getattr(t[name], figure) / getattr(t[to], figure) for t in turns)


def median(turns, figure, name):
    return statistics.median(getattr(turn[name], figure) for turn in turns)

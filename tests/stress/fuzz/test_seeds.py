"""Keeps the targets of `make fuzz` working. Each input that once failed is among the seeds."""

import pytest

from tests.stress.fuzz import messages, streams, texts  # noqa: F401
from tests.stress.fuzz.oracle import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_each_seed_passes_whole_and_with_any_byte_missing(name):
    check, seeds = TARGETS[name]
    for seed in seeds:
        for position in range(len(seed) + 1):
            check(seed[:position] + seed[position + 1 :])

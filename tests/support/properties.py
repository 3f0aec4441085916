"""What the property tests share."""

import itertools

from hypothesis import settings

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def in_pieces(whole, cuts):
    edges = [0, *sorted(cut % (len(whole) + 1) for cut in cuts), len(whole)]
    return [whole[start:end] for start, end in itertools.pairwise(edges)]

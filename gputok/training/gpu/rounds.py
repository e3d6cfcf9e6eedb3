"""Which merges can be applied together, with the same result as one at a time.

Go down the pairs in order. Merging (a, b) lowers only the counts of pairs (x, a) and (b, y), and
each pair that it makes ranks below the one of those that it came from. So the next pair in the
list is the textbook's next merge, as long as no pair of those two shapes has come before it.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gputok.training.gpu.layout import ROUND_PAIRS
from gputok.training.vocabulary import GrowingVocabulary

Candidate = tuple[int, int]  # a pair's key and its count


class Accepted(NamedTuple):
    left: int
    right: int
    merged: int
    occurrences: int  # the pair's count


@dataclass
class Round:
    merges: list[Accepted] = field(default_factory=list)
    barred: list[int] = field(default_factory=list)  # keys that must never be offered again


def ranked(keys: NDArray[np.int64], counts: NDArray[np.int64], min_count: int) -> list[Candidate]:
    """The table's best pairs in order, from the lists of `select_best`, which are the rows.

    A pair that no list has may follow any list's last entry, so the best of those ends the order.
    """
    last_count = int(counts[:, -1].max())
    last_key = int(keys[counts[:, -1] == last_count, -1].min())
    if last_count < min_count:
        ahead, last = counts >= min_count, []
    else:
        ahead = (counts > last_count) | ((counts == last_count) & (keys < last_key))
        last = [(last_key, last_count)]
    keys, counts = keys[ahead], counts[ahead]
    order = np.lexsort((keys, -counts))
    return [*zip(keys[order].tolist(), counts[order].tolist(), strict=True), *last]


class RoundPicker:
    """Adds each round's merges to the vocabulary."""

    def __init__(self, vocabulary: GrowingVocabulary) -> None:
        self._vocabulary = vocabulary
        # A barred pair leaves the order, but a merge beside it still makes new pairs from it,
        # which may rank anywhere. So such a merge ends its round.
        self._barred_lefts: set[int] = set()
        self._barred_rights: set[int] = set()

    def pick(self, candidates: Iterable[Candidate]) -> Round:
        vocabulary, picked = self._vocabulary, Round()
        lefts: set[int] = set()
        rights: set[int] = set()
        for (key, count), _ in zip(candidates, range(ROUND_PAIRS), strict=False):
            left, right = divmod(key, 1 << 32)
            if left in rights or right in lefts or vocabulary.is_full:
                break
            if not vocabulary.allows(left, right):
                picked.barred.append(key)
                self._barred_lefts.add(left)
                self._barred_rights.add(right)
                continue
            # Pairs made with an old id can win ties, or add to counts that are already there.
            alone = vocabulary.existing_id(left, right) is not None
            if alone and picked.merges:
                break
            picked.merges.append(Accepted(left, right, vocabulary.merge(left, right), count))
            if alone or left == right or left in self._barred_rights or right in self._barred_lefts:
                break
            lefts.add(left)
            rights.add(right)
        return picked

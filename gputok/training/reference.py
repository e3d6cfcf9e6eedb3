"""BPE training as the textbook has it. The other trainers must learn exactly these merges."""

from collections import Counter
from fractions import Fraction
from itertools import pairwise

from gputok.training.pieces import Symbols
from gputok.training.vocabulary import GrowingVocabulary

Pair = tuple[int, int]


def count_pairs(pieces: list[tuple[list[int], int]]) -> Counter[Pair]:
    """Every window counts: [([7, 7, 7, 8], 5)] gives {(7, 7): 10, (7, 8): 5}."""
    counts: Counter[Pair] = Counter()
    for symbols, weight in pieces:
        for pair in pairwise(symbols):
            counts[pair] += weight
    return counts


def apply_merge(symbols: list[int], pair: Pair, merged: int) -> list[int]:
    """From left to right: [7, 7, 7, 8] with (7, 7) as 9 gives [9, 7, 8]."""
    result = []
    at = 0
    while at < len(symbols):
        found = tuple(symbols[at : at + 2]) == pair
        result.append(merged if found else symbols[at])
        at += 2 if found else 1
    return result


def learn_merges(start: Symbols, vocabulary: GrowingVocabulary) -> None:
    """Merges the most frequent pair, again and again. Of equal counts the smallest ids win."""
    pieces = start.items()
    while not vocabulary.is_full:
        counts = count_pairs(pieces)
        allowed = (pair for pair in counts if vocabulary.allows(*pair))
        best = min(allowed, key=lambda pair: (-counts[pair], pair), default=None)
        if best is None or counts[best] < vocabulary.min_count:
            return
        merged = vocabulary.merge(*best)
        pieces = [(apply_merge(symbols, best, merged), weight) for symbols, weight in pieces]


def learn_by_likelihood(start: Symbols, vocabulary: GrowingVocabulary) -> None:
    """The same, but the best pair has the highest count(ab) / (count(a) count(b))."""
    pieces = start.items()
    while not vocabulary.is_full:
        totals: Counter[int] = Counter()
        for symbols, weight in pieces:
            for symbol in symbols:
                totals[symbol] += weight
        ranks = [
            (-Fraction(count, totals[left] * totals[right]), (left, right))
            for (left, right), count in count_pairs(pieces).items()
            if count >= vocabulary.min_count and vocabulary.allows(left, right)
        ]
        if not ranks:
            return
        best = min(ranks)[1]
        merged = vocabulary.merge(*best)
        pieces = [(apply_merge(symbols, best, merged), weight) for symbols, weight in pieces]

from random import Random

from gputok.unicode import intervals

# Around each edge of the universe, so that Python's sets can stand in for it.
POINTS = [*range(8), *range(0xD7FC, 0xD800), *range(0xE000, 0xE004), *range(0x10FFFC, 0x110000)]


def held(members):
    assert members == intervals.union(members), "sorted, and no two ranges touch"
    return {point for point in POINTS if intervals.contains(members, point)}


def test_the_algebra_agrees_with_pythons_sets():
    random = Random(0)
    for _ in range(300):
        a, b = (set(random.sample(POINTS, random.randint(0, len(POINTS)))) for _ in range(2))
        left, right = intervals.of_points(a), intervals.of_points(b)
        assert held(intervals.union(left, right)) == a | b
        assert held(intervals.intersection(left, right)) == a & b
        assert held(intervals.difference(left, right)) == a - b
        assert held(intervals.complement(left)) == set(POINTS) - a
        assert intervals.complement(intervals.complement(left)) == left


def test_no_set_holds_surrogates():
    assert intervals.complement(()) == intervals.EVERYTHING
    assert intervals.between(0xD000, 0xE001) == ((0xD000, 0xD7FF), (0xE000, 0xE001))

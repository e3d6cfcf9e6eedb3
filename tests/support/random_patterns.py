"""Seeded random patterns that the real engines accept, and texts that exercise them."""

from random import Random
from typing import get_args

from gputok.definition import Behavior, Dialect, Pattern, Split
from gputok.errors import UnsupportedError
from gputok.patterns import tree
from gputok.patterns.dialects import parse

BEHAVIORS: tuple[Behavior, ...] = get_args(Behavior)

# Characters of one to four bytes, and those that the dialects treat differently.
COMMON = "aaabbsst  11\n"
RARE = "ABSTfik2'.-_\r\té中²ßſﬆK\u0301\u200d\u3000٣😀"

LETTERS = [*"aaabbsst 1AS'é中ßf", r"\n", r"\.", r"\x61", r"\x{1F600}", "ss", "st", "ab"]
SETS = [
    *(rf"\{letter}" for letter in "sSdDwW"),
    *(rf"\p{{{name}}}" for name in ("L", "Lu", "Ll", "N", "M", "P", "Han", "Latin")),
    r"\P{L}",
    r"\P{Lu}",
]
MEMBERS = [*SETS, *"abst 1Aé中ß", "a-f", "A-Z", "0-9", r"\r\n", r"\-", "[:alpha:]", "[:^punct:]"]
ANCHORS = ["$", "^", r"\b", r"\B", r"\A", r"\z", r"\Z"]
COUNTS = ["?", "?", "*", "*", "+", "+", "+", "{2}", "{1,3}", "{0,2}", "{2,}", "{1}"]
GROUPS = ["(?:", "(?:", "(", "(?i:", "(?>", "(?m:"]


def random_text(random: Random, longest: int = 12) -> str:
    alphabet = COMMON + "".join(random.sample(RARE, random.choice([0, 3, 12])))
    return "".join(random.choices(alphabet, k=random.randint(0, longest)))


def random_pattern(random: Random, dialect: Dialect, *, may_be_empty: bool = False) -> Pattern:
    """A pattern that gputok supports. A few are beyond the compiler all the same."""
    while True:
        pattern = Pattern(_branches(random, 2, random.randint(1, 4)), dialect)
        try:
            if not tree.may_be_empty(parse(pattern)) or may_be_empty:
                return pattern
        except UnsupportedError:
            continue


def random_split(random: Random, dialect: Dialect) -> Split:
    """A stage that a file of this dialect can hold."""
    pattern = random_pattern(random, dialect)
    if dialect == "tiktoken":
        return Split(pattern, "removed", invert=True)
    return Split(pattern, random.choice(BEHAVIORS), invert=random.random() < 0.5)


def _branches(random: Random, depth: int, count: int) -> str:
    return "|".join(_branch(random, depth) for _ in range(count))


def _branch(random: Random, depth: int) -> str:
    items = [_repeated(random, depth) for _ in range(random.choice([1, 1, 2, 2, 3]))]
    if random.random() < 0.3:
        items.insert(random.randint(0, len(items)), _test(random, depth))
    return "".join(items)


def _test(random: Random, depth: int) -> str:
    kind = random.choice(["anchor", "(?=", "(?!", "(?<=", "(?<!"])
    if kind == "anchor":
        return random.choice(ANCHORS)
    if "<" in kind or not depth:
        return f"{kind}{random.choice([*SETS, *'ab '])})"
    return f"{kind}{_branches(random, depth - 1, random.choice([1, 1, 2]))})"


def _repeated(random: Random, depth: int) -> str:
    atom = _atom(random, depth)
    if random.random() < 0.5:
        return atom
    return atom + random.choice(COUNTS) + random.choice(["", "", "", "?", "+"])


def _atom(random: Random, depth: int) -> str:
    roll = random.random()
    if roll < 0.25 and depth:
        return f"{random.choice(GROUPS)}{_branches(random, depth - 1, random.randint(1, 2))})"
    if roll < 0.6:
        return random.choice(LETTERS)
    return random.choice([*SETS, "."]) if roll < 0.82 else _class(random)


def _class(random: Random) -> str:
    members = "".join(random.sample(MEMBERS, random.randint(1, 3)))
    if random.random() < 0.2:
        members += random.choice(["&&", ""]) + _class(random)
    return f"[{random.choice(['', '', '^'])}{members}]"

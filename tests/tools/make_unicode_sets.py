"""Writes gputok/unicode/sets.txt and case_folding.txt, by showing the oracles every character.

    python tests/tools/make_unicode_sets.py

The `regex` module and `str.casefold` only propose names and folds. The oracles decide on each.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib.metadata import version
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import tiktoken
from regex import _regex
from tokenizers import Regex, pre_tokenizers

from gputok.unicode import DIGITS, PUNCTUATION, intervals
from gputok.unicode.intervals import Ranges

PINNED = {"tiktoken": "0.14.0", "tokenizers": "0.23.3"}
FOLDER = Path(intervals.__file__).parent
BYTES = {bytes([byte]): byte for byte in range(256)}


def characters(members: Ranges) -> str:
    return "".join(chr(point) for first, last in members for point in range(first, last + 1))


EVERY_CHARACTER = characters(intervals.EVERYTHING)


def as_ranges(ascending: str) -> Ranges:
    points = np.frombuffer(ascending.encode("utf-32-le"), np.uint32)
    runs = np.split(points, np.flatnonzero(np.diff(points) > 1) + 1)
    return tuple((int(run[0]), int(run[-1])) for run in runs if len(run))


def tiktoken_keeps(pattern: str, text: str = EVERY_CHARACTER) -> str:
    encoding = tiktoken.Encoding("probe", pat_str=pattern, mergeable_ranks=BYTES, special_tokens={})
    return encoding.encode_to_numpy(text).astype(np.uint8).tobytes().decode()


def tokenizers_keeps(pattern: str, text: str = EVERY_CHARACTER) -> str:
    pieces = pre_tokenizers.Split(Regex(pattern), "removed", invert=True).pre_tokenize_str(text)
    return "".join(piece for piece, _ in pieces)


def proposed_names() -> Iterator[tuple[str, list[str]]]:
    """Each kind of set with a group of names for one set."""
    properties = _regex.get_properties()
    groups: defaultdict[tuple[str, int], list[str]] = defaultdict(list)
    for kind, key in (("category", "GENERALCATEGORY"), ("script", "SCRIPT")):
        for name, number in properties[key][1].items():
            groups[kind, number].append(name.lower())
    for name, (number, values) in properties.items():
        if "YES" in values and len(set(values.values())) == 2:
            groups["property", number].append(name.lower())
    groups["property", -1] = ["ascii"]
    for (kind, _), group in groups.items():
        yield kind, sorted(group)


def both_know(name: str) -> bool:
    try:
        tiktoken_keeps(rf"\p{{{name}}}", "")
        tokenizers_keeps(rf"\p{{{name}}}", "")
    except Exception:  # tokenizers raises nothing narrower
        return False
    return True


def probe_sets() -> Iterator[tuple[str, list[str], Ranges]]:
    # In \p{...} the dialects give these POSIX names meanings of their own.
    taken = {"alnum", "blank", "cntrl", "graph", "print", "word", "xdigit", "punct"}
    for kind, group in proposed_names():
        known = [name for name in group if name.isalnum() and name not in taken]
        if known := list(filter(both_know, known)):
            taken.update(known)
            yield kind, known, as_ranges(tiktoken_keeps(rf"\p{{{known[0]}}}+"))
    yield "other", ["tiktoken:word"], as_ranges(tiktoken_keeps(r"\w+"))
    yield "other", ["tokenizers:word"], as_ranges(tokenizers_keeps(r"\w+"))
    for name in ("word", "alnum", "blank", "graph", "print", "punct"):
        yield "other", [f"tokenizers:[{name}]"], as_ranges(tokenizers_keeps(f"[[:{name}:]]+"))

    kept = pre_tokenizers.Punctuation("removed").pre_tokenize_str(EVERY_CHARACTER)
    rest = as_ranges("".join(piece for piece, _ in kept))
    yield "other", [PUNCTUATION], intervals.complement(rest)
    # Runs of digits alternate with other text, and U+0000 is no digit.
    runs = pre_tokenizers.Digits().pre_tokenize_str(EVERY_CHARACTER)[1::2]
    yield "other", [DIGITS], as_ranges("".join(piece for piece, _ in runs))


def probe_folds() -> Iterator[tuple[str, str]]:
    cased = tiktoken_keeps(r"[\p{Cased}\p{CWCM}\p{CWCF}]+")
    seen: set[str] = set()
    for character in cased:
        if character not in seen:
            group = tiktoken_keeps(f"(?i:{character})", cased)
            seen.update(group)
            if len(group) > 1:
                yield "simple", group
        fold = character.casefold()
        if len(fold) > 1 and tokenizers_keeps(f"(?i:{character})", fold) == fold:
            yield "full", character + fold


def main() -> None:
    for package, pinned in PINNED.items():
        if version(package) != pinned:
            sys.exit(f"The data is defined by {package} {pinned}. Install that version.")
    made = "# Made by tests/tools/make_unicode_sets.py. Fields are separated by tabs."
    lines = [made, "# Kind, names, and the hex steps from 0 to each range's first and last point."]
    for kind, group, members in probe_sets():
        steps = (f"{right - left:x}" for left, right in pairwise(chain([0], *members)))
        lines.append(f"{kind}\t{' '.join(group)}\t{' '.join(steps)}")
    (FOLDER / "sets.txt").write_text("\n".join(lines) + "\n")

    lines = [made, "# simple: the cases of one character. full: a character and what it folds to."]
    for kind, text in probe_folds():
        lines.append(f"{kind}\t{' '.join(f'{ord(character):x}' for character in text)}")
    (FOLDER / "case_folding.txt").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()

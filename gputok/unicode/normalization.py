"""The Unicode data of the normalizers. tests/tools/make_normalization_data.py writes it."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

Ranges = list[list[int]]  # sorted [first, last], both included


@dataclass(frozen=True)
class NormalizationData:
    """Hangul syllables are left out of the forms' tables, since arithmetic gives them."""

    canonical: dict[str, str]  # full decompositions
    compatible: dict[str, str]  # full decompositions, where NFKD differs from NFD
    compositions: dict[str, str]  # from two characters to one
    combining_ranks: dict[str, int]  # combining classes in their order, from 1; starters are absent
    lowercase: dict[str, str]
    sets: dict[str, Ranges]
    graphemes: dict[str, Ranges]  # the classes of UAX #29, which do not overlap; CR and LF in none


@cache
def normalization_data() -> NormalizationData:
    return NormalizationData(**json.loads(Path(__file__).with_suffix(".json").read_bytes()))

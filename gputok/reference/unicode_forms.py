"""NFC, NFD, NFKC and NFKD, as UAX #15 states them, on the data of Unicode 9.

Each character travels with the number of input characters that it uses up, which is how tokenizers
aligns them: `é` decomposes to `e` (1) and U+0301 (0), and the two compose to `é` (1 + 0).
"""

from itertools import groupby

from gputok.unicode.normalization import normalization_data

Counted = tuple[str, int]

SYLLABLE, LEAD, VOWEL, TRAIL = 0xAC00, 0x1100, 0x1161, 0x11A7  # TRAIL itself is "no trail"
LEADS, VOWELS, TRAILS = 19, 21, 28


def apply_form(form: str, text: str) -> list[Counted]:
    decomposed = _reorder(_decompose(text, compatible="K" in form))
    return _compose(decomposed) if form.endswith("C") else decomposed


def _decompose(text: str, *, compatible: bool) -> list[Counted]:
    data = normalization_data()
    first_choice = data.compatible if compatible else data.canonical
    result = []
    for character in text:
        parts = first_choice.get(character) or data.canonical.get(character)
        if "\uac00" <= character <= "\ud7a3":
            rest, trail = divmod(ord(character) - SYLLABLE, TRAILS)
            lead, vowel = divmod(rest, VOWELS)
            parts = chr(LEAD + lead) + chr(VOWEL + vowel) + (chr(TRAIL + trail) if trail else "")
        if parts:
            result += [(part, int(index == 0)) for index, part in enumerate(parts)]
        else:
            result.append((character, 1))
    return result


def _reorder(characters: list[Counted]) -> list[Counted]:
    """Sorts each run of combining marks by class. Equal ones keep their order."""
    ranks = normalization_data().combining_ranks
    result: list[Counted] = []
    for _, run in groupby(characters, lambda counted: counted[0] in ranks):
        result += sorted(run, key=lambda counted: ranks.get(counted[0], 0))
    return result


def _compose(characters: list[Counted]) -> list[Counted]:
    """Joins each character to the last starter, unless one of its class or higher lies between."""
    data = normalization_data()
    result: list[Counted] = []
    starter, last_rank = -1, 0
    for character, count in characters:
        rank = data.combining_ranks.get(character, 0)
        if starter >= 0 and (starter == len(result) - 1 or last_rank < rank):
            base, base_count = result[starter]
            if whole := data.compositions.get(base + character) or _syllable(base, character):
                result[starter] = (whole, base_count + count)
                continue
        if rank == 0:
            starter = len(result)
        last_rank = rank
        result.append((character, count))
    return result


def _syllable(first: str, second: str) -> str | None:
    lead, vowel = ord(first) - LEAD, ord(second) - VOWEL
    if 0 <= lead < LEADS and 0 <= vowel < VOWELS:
        return chr(SYLLABLE + (lead * VOWELS + vowel) * TRAILS)
    index, trail = ord(first) - SYLLABLE, ord(second) - TRAIL
    if 0 < trail < TRAILS and 0 <= index < LEADS * VOWELS * TRAILS and index % TRAILS == 0:
        return chr(ord(first) + trail)
    return None

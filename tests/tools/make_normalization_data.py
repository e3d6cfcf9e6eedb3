"""Writes gputok/unicode/normalization.json by probing tokenizers 0.23.3.

That library mixes Unicode versions: 9 for the four forms, 8 for BERT's cleaning and accents, and
17 for lower case and graphemes. Asking it about every code point gives exactly that mix.

    python tests/tools/make_normalization_data.py
"""

import json
from collections.abc import Callable, Iterable
from itertools import pairwise
from pathlib import Path

import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import normalizers

TARGET = Path(__file__).parents[2] / "gputok" / "unicode" / "normalization.json"
SEPARATOR = "\u2500"  # in no table or class, and no normalizer makes it
CHARACTERS = [
    chr(point) for point in range(0x110000) if not 0xD800 <= point < 0xE000 and point != 0x2500
]
SYLLABLES = frozenset(map(chr, range(0xAC00, 0xD7A4)))  # Hangul, which is done by arithmetic


def probe(normalizer: normalizers.Normalizer, texts: list[str], between: str) -> list[str]:
    results: list[str] = []
    for start in range(0, len(texts), 4096):
        results += normalizer.normalize_str(between.join(texts[start : start + 4096])).split(
            between
        )
    assert len(results) == len(texts)
    return results


def changes(normalizer: normalizers.Normalizer) -> dict[str, str]:
    results = probe(normalizer, CHARACTERS, SEPARATOR)
    return {old: new for old, new in zip(CHARACTERS, results, strict=True) if old != new}


def ranges(characters: Iterable[str]) -> list[list[int]]:
    found: list[list[int]] = []
    for point in sorted(map(ord, characters)):
        if found and found[-1][1] + 1 == point:
            found[-1][1] = point
        else:
            found.append([point, point])
    return found


def becoming(changed: dict[str, str], result: str) -> list[list[int]]:
    return ranges(old for old, new in changed.items() if new == result)


def combining_ranks(decomposable: dict[str, str]) -> dict[str, int]:
    """Numbers the combining classes from 1. Only their order matters, and only it can be seen."""
    nfd = normalizers.NFD()
    plain = [character for character in CHARACTERS if character not in decomposable]
    # U+0345 has the highest class and U+0334 the lowest, so only a starter keeps them apart.
    texts = [f"\u0345{character}\u0334" for character in plain]
    results = probe(nfd, texts, SEPARATOR)
    marks = nfd.normalize_str(
        "".join(old[1] for old, new in zip(texts, results, strict=True) if old != new)
    )
    ranks = {marks[0]: 1}
    for low, high in pairwise(marks):
        ranks[high] = ranks[low] + (nfd.normalize_str(high + low) != high + low)
    return ranks


def grapheme_classes() -> dict[str, list[list[int]]]:
    """The classes of UAX #29, seen through Precompiled.

    It replaces a whole grapheme of under six bytes if a rule matches its start. With a rule for
    one witness character, text vanishes exactly when the witness starts a short grapheme.
    """
    # Graphemes have no rules outside these planes. Line breaks separate the probes.
    candidates = [c for c in CHARACTERS if ord(c) >> 16 in (0, 1, 14) and c not in "\r\n"]

    def where(
        witness: str, form: str, test: Callable[[str], bool], among: Iterable[str] = candidates
    ) -> set[str]:
        spec = sentencepiece_model_pb2.NormalizerSpec.FromString(
            sentencepiece.SentencePieceNormalizer(
                norm_map=[(witness, SEPARATOR)]
            ).serialized_normalizer_spec()
        )
        among = list(among)
        texts = [form.format(character) for character in among]
        results = probe(normalizers.Precompiled(spec.precompiled_charsmap), texts, "\n")
        return {c for c, result in zip(among, results, strict=True) if test(result)}

    def joining(form: str, witness: str, among: Iterable[str] = candidates) -> set[str]:
        """The characters with which `form` takes the witness after it into its grapheme."""
        return where(witness, form + witness + "\u0301", lambda r: r[-1] == "\u0301", among)

    marks = where("a", "a{}", lambda result: len(result) == 1)
    extend = joining("\xa9{}\u200d", "\xae", marks)
    bases = [character for character in candidates if character not in marks]
    prepend = joining("{}", "a")
    control = set(bases) - joining("{}", "\u0302", bases)
    bases = [character for character in bases if character not in prepend]
    linker = joining("\u0915{}", "\u0916", marks)
    conjunct_extend = joining("\u0915\u094d{}", "\u0916", marks)
    before_vowel = joining("{}", "\u1161", bases)
    before_trail = joining("{}", "\u11a8", bases)
    hangul = before_vowel | before_trail
    after_syllable = where("\u0600", "\u0600\uac00{}", lambda result: len(result) == 3, hangul)
    classes = {
        "control": control,
        "extend": conjunct_extend - linker - {"\u200d"},
        "linker": linker,
        "joiner": {"\u200d"},
        "non_joiner": extend - conjunct_extend,
        "spacing_mark": marks - extend - {"\u200d"},
        "prepend": prepend,
        "pictograph": joining("{}\u200d", "\xae", bases),
        "consonant": joining("{}\u094d", "\u0916", bases),
        "regional": set(map(chr, range(0x1F1E6, 0x1F200))),
        "lead": before_vowel - before_trail,
        "vowel": before_vowel & after_syllable,
        "trail": after_syllable - before_vowel,
        "open_syllable": (before_vowel & before_trail) - after_syllable,
        "closed_syllable": before_trail - before_vowel - after_syllable,
    }
    assert sum(map(len, classes.values())) == len(set().union(*classes.values()))
    return {name: ranges(members) for name, members in classes.items()}


def main() -> None:
    assert tokenizers.__version__ == "0.23.3", "the data must come from the pinned version"
    sentencepiece.set_min_log_level(1)

    def bert(step: str) -> dict[str, str]:
        steps = ("clean_text", "handle_chinese_chars", "strip_accents", "lowercase")
        return changes(normalizers.BertNormalizer(**{name: name == step for name in steps}))

    decomposable = changes(normalizers.NFD())
    canonical = {old: new for old, new in decomposable.items() if old not in SYLLABLES}
    compatible = changes(normalizers.NFKD())
    compose = normalizers.NFC().normalize_str
    cleaned, nmt, strip = bert("clean_text"), changes(normalizers.Nmt()), normalizers.Strip()
    data = {
        "canonical": canonical,
        "compatible": {old: new for old, new in compatible.items() if new != decomposable.get(old)},
        "compositions": {
            compose(parts[:-1]) + parts[-1]: whole
            for whole, parts in canonical.items()
            if compose(parts) == whole
        },
        "combining_ranks": combining_ranks(decomposable),
        "lowercase": changes(normalizers.Lowercase()),
        "sets": {
            "marks": becoming(changes(normalizers.StripAccents()), ""),
            "white_space": ranges(c for c in CHARACTERS if not strip.normalize_str(c)),
            "nmt_removed": becoming(nmt, ""),
            "nmt_spaces": becoming(nmt, " "),
            "bert_removed": becoming(cleaned, ""),
            "bert_spaces": becoming(cleaned, " "),
            "bert_ideographs": ranges(bert("handle_chinese_chars")),
            "bert_accents": becoming(bert("strip_accents"), ""),
        },
        "graphemes": grapheme_classes(),
    }
    lines = [
        f'"{name}":{json.dumps(value, separators=(",", ":"), sort_keys=True)}'
        for name, value in data.items()
    ]
    TARGET.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="ascii")


if __name__ == "__main__":
    main()

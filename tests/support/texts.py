"""Seeded text that is hard on a tokenizer. None of it needs a download."""

import random
from collections.abc import Iterable, Iterator, Sequence

WORDS = (
    *("the", "and", "of", "to", "in", "is", "that", "token", "tokens", "merge", "merging"),
    *("The", "This", "HTTP", "camelCase", "snake_case", "return", "internationalization"),
    *("hello", "world", "piece", "don't", "we'll", "I'M", "café", "naïve", "über", "año"),
    *("привет", "Слово", "κόσμος", "שלום", "مرحبا", "नमस्ते", "สวัสดี", "Việt", "한국어"),
    *("中文", "世界", "日本語のテキスト", "カタカナ"),
)
SPACES = (
    *(" ", " ", " ", "  ", "   ", "\n", "\n\n", "\r\n", "\r", "\t", " \n", "\n "),
    *("\x0b", "\x0c", "\x1c", "\x85", "\xa0", "\u2003", "\u2028", "\u200b", "\u3000"),
)
NUMBERS = ("0", "7", "42", "123", "2024", "7654321", "3.14", "²", "½", "٣٤", "Ⅷ", "１２", "〇")
PUNCTUATION = (
    *".,;:!?-_=+*/\\()[]{}<>|'\"`~@#$%^&",
    *("...", "--", "==", "//", "/\n", "!\r\n", "，", "。", "—", "“", "€", "¿"),
)
CONTRACTIONS = ("'s", "'S", "'t", "'re", "'RE", "'ve", "'m", "'ll", "'lL", "'d", "'ſ", "'l", "’s")
ODDITIES = (
    *("\x00", "\x04", "\x7f", "\xad", "\ufeff", "\ufffd", "\U0010ffff", "\u200d", "ǅ", "ʰ", "ß"),
    *("ﬆ", "İ", "K", "Ġ", "😀", "👩\u200d👩\u200d👧", "𠀀", "𝐀", "a", "A", "z", "qz"),
    # What NFC changes, with what it leaves alone.
    *("\u0301", "e\u0301", "\u0323\u0307", "q\u0301\u08d3", "\u212b", "\u1100\u1161", "\u0338"),
)
_KINDS = (WORDS, WORDS, SPACES, SPACES, NUMBERS, PUNCTUATION, CONTRACTIONS, ODDITIES)


def nasty_text(rng: random.Random, fragments: int, extra: Sequence[str] = ()) -> str:
    """Joins fragments, some of them repeated. `extra` ones come whole and also cut in two."""
    chosen = []
    for _ in range(fragments):
        if extra and rng.random() < 0.25:
            fragment = rng.choice(extra)
            cut = rng.randrange(len(fragment))
            chosen.append(rng.choice([fragment, fragment, fragment[:cut], fragment[cut:]]))
        else:
            repeats = rng.randint(2, 20) if rng.random() < 0.05 else 1
            chosen.append(rng.choice(rng.choice(_KINDS)) * repeats)
    return "".join(chosen)


def nasty_texts(seed: int, count: int, extra: Sequence[str] = (), longest: int = 40) -> list[str]:
    """Documents of up to `longest` fragments, some of them empty."""
    rng = random.Random(seed)
    return [nasty_text(rng, rng.randint(0, longest), extra) for _ in range(count)]


def over_alphabet(seed: int, count: int, alphabet: Sequence[str], longest: int = 20) -> list[str]:
    rng = random.Random(seed)
    return ["".join(rng.choices(alphabet, k=rng.randint(0, longest))) for _ in range(count)]


def token_joins(seed: int, count: int, tokens: Sequence[bytes]) -> list[str]:
    """Random tokens run together, which reaches merges that real text seldom does."""
    rng = random.Random(seed)
    joins = (b"".join(rng.choices(tokens, k=rng.randint(1, 8))) for _ in range(count))
    return [join.decode(errors="ignore") for join in joins]


def code_points(step: int = 1, start: int = 0) -> list[int]:
    return [point for point in range(start, 0x110000, step) if not 0xD800 <= point <= 0xDFFF]


# Beside a small and a capital letter, a digit, punctuation, an apostrophe, a space and itself.
CONTEXTS = ("a{0}b", "A{0}Bc", "1{0}23", "!{0}?", "x'{0}", " {0}{0} \n")


def in_contexts(points: Iterable[int], per_document: int = 256) -> Iterator[str]:
    """Documents that hold each code point in each of the CONTEXTS."""
    template = " ".join(CONTEXTS)
    lines = [template.format(chr(point)) for point in points]
    for start in range(0, len(lines), per_document):
        yield "".join(lines[start : start + per_document])


def long_inputs(scale: float = 1.0) -> dict[str, str]:
    """Runs of one kind of character: a million or two at scale 1."""
    rng = random.Random(0)
    million = int(1_000_000 * scale)
    return {
        "spaces": " " * (2 * million) + "k",
        "newlines": "\n" * (2 * million),
        "equals": "=" * (2 * million),
        "digits": "".join(rng.choices("0123456789", k=2 * million)),
        "acgt": "".join(rng.choices("ACGT", k=million)),
        "han": "".join(map(chr, rng.choices(range(0x4E00, 0x9FA6), k=million))),
    }

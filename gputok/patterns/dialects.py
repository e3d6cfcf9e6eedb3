"""From a Pattern to its tree."""

from functools import lru_cache

from gputok.definition import Pattern
from gputok.errors import InputError
from gputok.patterns import tree
from gputok.patterns.tiktoken_dialect import TiktokenParser
from gputok.patterns.tokenizers_dialect import TokenizersParser
from gputok.unicode import intervals


@lru_cache(maxsize=64)
def parse(pattern: Pattern) -> tree.Node:
    """Raises InputError for a broken pattern, and UnsupportedError for syntax that we lack."""
    try:
        pattern.source.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"Character {error.start} of the pattern is a lone surrogate. Remove it."
        ) from None
    match pattern.dialect:
        case "tiktoken":
            return TiktokenParser.parse(pattern.source)
        case "tokenizers":
            return TokenizersParser.parse(pattern.source)
        case "literal":
            return tree.sequence(tree.Chars(intervals.of_text(sign)) for sign in pattern.source)
    raise InputError(
        f"{pattern.dialect!r} is no regex dialect. Use 'tiktoken', 'tokenizers' or 'literal'."
    )


def check(pattern: Pattern) -> None:
    """Raises InputError or UnsupportedError unless gputok can split with this pattern."""
    parse(pattern)

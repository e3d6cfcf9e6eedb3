"""One text, piece by piece and merge by merge."""

from collections.abc import Callable
from itertools import pairwise

from gputok.definition import BytePairModel, CharacterPairModel, EncodeOptions
from gputok.patterns import spell
from gputok.reference.byte_pairs import BytePairEncoder, MergeRule
from gputok.reference.character_pairs import CharacterPairEncoder
from gputok.report.figures import Merge, Piece
from gputok.report.vocabulary import Vocabulary


def pieces(vocabulary: Vocabulary, text: str, options: EncodeOptions) -> list[Piece]:
    def added(*ids: int) -> list[Piece]:
        return [Piece([vocabulary.token(id_)], added=True) for id_ in ids]

    tokenizer = vocabulary.tokenizer._for(options)
    encoding = vocabulary if tokenizer is vocabulary.tokenizer else Vocabulary(tokenizer)
    merging = _merging(encoding)
    found = added(*options.prefix)
    for segment in encoding.reference.segments(text, options):
        if isinstance(segment, int):
            found += added(vocabulary.definition.added_tokens[segment].id)
            continue
        ids = encoding.reference.encode_piece(segment)
        piece = Piece(vocabulary.tokens(ids))
        if merging is not None:
            start, rule = merging
            symbols = start(segment)
            steps, merged = _trace(symbols, rule)
            # They differ where the piece is a token, and is taken whole without merging.
            if merged == ids:
                merges = [Merge(rank, at, vocabulary.token(id_)) for rank, at, id_ in steps]
                piece = Piece(piece.tokens, symbols=vocabulary.tokens(symbols), merges=merges)
        found.append(piece)
    return found + added(*options.suffix)


def _merging(vocabulary: Vocabulary) -> tuple[Callable[[bytes], list[int]], MergeRule] | None:
    """For BPE: what gives a piece's first symbols, and the rule that merges them."""
    model = vocabulary.model
    if isinstance(model, BytePairModel):
        of_bytes = BytePairEncoder(model, vocabulary.special_ids)
        rule = of_bytes._spelled_merge if model.merges is None else of_bytes._listed_merge
        return of_bytes._starting_symbols, rule
    if isinstance(model, CharacterPairModel):
        encoder = CharacterPairEncoder(model, vocabulary.special_ids)
        rule = encoder._scored_merge if model.merges is None else encoder._listed_merge
        as_text = spell if vocabulary.is_bytewise else bytes.decode
        return lambda piece: encoder._starting_symbols(as_text(piece)), rule
    return None


def _trace(start: list[int], rule: MergeRule) -> tuple[list[tuple[int, int, int]], list[int]]:
    """Each merge as (rank, position, id), and the symbols that are left."""

    def pairs(symbols: list[int]) -> list[tuple[int, int] | None]:
        return [rule(left, right) for left, right in pairwise(symbols)]

    symbols, offers, steps = list(start), pairs(start), []
    while best := min(((o[0], at, o[1]) for at, o in enumerate(offers) if o), default=None):
        steps.append(best)
        _, at, merged = best
        symbols[at : at + 2] = [merged]
        near = slice(max(at - 1, 0), at + 2)
        offers[near] = pairs(symbols[near])
    return steps, symbols

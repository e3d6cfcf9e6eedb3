"""Lets the model give special tokens, as tokenizers' does, for calls that allow them all.

Text can slip past the search for added tokens, when a normalizer makes the token's text or
`single_word` turns the match down. Tables bar the model from special tokens, so such calls need
tables of their own.
"""

from dataclasses import replace
from operator import itemgetter

from gputok.definition import (
    BertPreTokenizer,
    BytePairModel,
    CharacterPairModel,
    Definition,
    WordLevelModel,
    WordPieceModel,
)
from gputok.reference.splitting import split_into_pieces

_BERT_STAGES = (BertPreTokenizer(),)


def unbarred(definition: Definition) -> Definition | None:
    """With the special tokens that the model can give made ordinary. None if there are none."""
    ids = _within_reach(definition)
    if not ids:
        return None
    added = (replace(t, special=False) if t.id in ids else t for t in definition.added_tokens)
    return replace(definition, added_tokens=tuple(added))


def _within_reach(definition: Definition) -> set[int]:
    if not definition.specials_hide:  # the models of tiktoken and SentencePiece never give one
        return set()
    model = definition.model
    ids = {t.id for t in definition.added_tokens if t.special and t.id < len(model.tokens)}
    ids = {id_ for id_ in ids if model.tokens[id_]} - model.literal_ids - {model.unknown_id}
    if ids and isinstance(model, BytePairModel | CharacterPairModel) and not model.ignore_merges:
        reached = ids.intersection(map(itemgetter(2), model.merges or ()))
        if isinstance(model, CharacterPairModel):
            longest = 1 + len(model.continuing_prefix + model.end_suffix)
            reached |= {id_ for id_ in ids if len(model.tokens[id_].decode()) <= longest}
        ids &= reached
    if definition.stages == _BERT_STAGES and isinstance(model, WordPieceModel | WordLevelModel):
        prefix = getattr(model, "continuing_prefix", "").encode()
        ids = {id_ for id_ in ids if _can_be_in_a_word(model.tokens[id_], prefix)}
    return ids


def _can_be_in_a_word(token: bytes, prefix: bytes) -> bool:
    """BERT cuts at the same characters in any context, so no word holds "[CLS]"."""
    texts = {token, token.removeprefix(prefix)} - {b""}
    return any(split_into_pieces(text.decode(), _BERT_STAGES) == [text] for text in texts)

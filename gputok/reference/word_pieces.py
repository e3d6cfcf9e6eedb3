"""WordPiece takes the longest token that fits, again and again: "unable" is "un", "##able"."""

from collections.abc import Set

from gputok.definition import WordLevelModel, WordPieceModel
from gputok.reference.characters import matchable, unknown


class WordPieceEncoder:
    def __init__(self, model: WordPieceModel, special_ids: Set[int]) -> None:
        self._model = model
        self._ids = matchable(model, special_ids)
        self._longest = max(map(len, self._ids), default=0)

    def encode(self, piece: str) -> list[int]:
        if len(piece) > self._model.most_characters:
            return unknown(self._model)
        ids = []
        start = 0
        while start < len(piece):
            prefix = self._model.continuing_prefix if start else ""
            for stop in range(min(len(piece), start + self._longest), start, -1):
                if (id_ := self._ids.get(prefix + piece[start:stop])) is not None:
                    break
            else:
                return unknown(self._model)
            ids.append(id_)
            start = stop
        return ids


class WordLevelEncoder:
    def __init__(self, model: WordLevelModel, special_ids: Set[int]) -> None:
        self._model = model
        self._ids = matchable(model, special_ids)

    def encode(self, piece: str) -> list[int]:
        return [self._ids[piece]] if piece in self._ids else unknown(self._model)

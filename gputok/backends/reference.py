"""The plain Python reference as a backend."""

from gputok.batch import TextBatch, TokenBatch
from gputok.definition import Definition, EncodeOptions
from gputok.reference import Reference


class ReferenceBackend:
    def __init__(self, definition: Definition) -> None:
        self._reference = Reference(definition)

    def encode(self, texts: TextBatch, options: EncodeOptions) -> TokenBatch:
        documents = [self._reference.encode(texts[i].decode(), options) for i in range(len(texts))]
        return TokenBatch._from_lists(
            documents, "reference", opening=len(options.prefix), closing=len(options.suffix)
        )

"""Reads documents from files, as batches with no Python object for each."""

from gputok.corpus.corpus import Corpus
from gputok.corpus.documents import Documents, Unit

__all__ = ["Corpus", "Documents", "Unit"]

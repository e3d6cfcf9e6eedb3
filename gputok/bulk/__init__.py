"""Encodes a whole corpus into the files that trainers read, and reads them back."""

from gputok.bulk.dataset import TokenDataset
from gputok.bulk.running import Summary, pretokenize

__all__ = ["Summary", "TokenDataset", "pretokenize"]

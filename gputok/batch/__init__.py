"""Documents going in and ids coming out, laid out as Arrow lays them out."""

from gputok.batch.text import TextBatch
from gputok.batch.tokens import DeviceIds, TokenBatch

__all__ = ["DeviceIds", "TextBatch", "TokenBatch"]

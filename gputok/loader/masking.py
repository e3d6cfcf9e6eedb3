"""What masked-language-model batches need to know of a vocabulary."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gputok.definition import EncodeOptions
from gputok.errors import InputError
from gputok.loader.layout import fraction
from gputok.loader.sources import Numbers
from gputok.loader.twins import DRAWS
from gputok.tokenizer import Tokenizer

_USUAL_MASKS = ("[MASK]", "<mask>")


@dataclass(frozen=True)
class Masking:
    mask_id: int
    threshold: int  # draws below it are chosen
    special: NDArray[np.uint8]  # 1 at each id that is never chosen, nor put in at random
    ordinary: Numbers  # the other ids

    @classmethod
    def of(
        cls, tokenizer: Tokenizer, options: EncodeOptions, mask: Any, probability: Any
    ) -> "Masking":
        if mask is None:
            mask = next((name for name in _USUAL_MASKS if name in tokenizer.special_tokens), None)
        if mask is None or mask is False:
            raise InputError(
                'style="mlm" needs a mask token: name it with mask, after adding one with '
                f"with_tokens if need be. {tokenizer._special_list()}"
            )
        (mask_id,) = tokenizer._marker("mask", mask, None)
        unspelled = [not tokenizer._spelling(id_) for id_ in range(tokenizer.vocab_size)]
        special = np.array(unspelled, np.uint8)
        special[[*tokenizer.special_tokens.values(), *options.prefix, *options.suffix, mask_id]] = 1
        threshold = round(fraction("mlm_probability", probability) * DRAWS)
        return cls(mask_id, threshold, special, np.flatnonzero(special == 0))

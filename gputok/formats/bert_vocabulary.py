"""BERT's vocab.txt: a WordPiece token a line. The rest is BERT's way, and in its config files."""

from dataclasses import replace

from gputok.definition import (
    BertNormalizer,
    BertPreTokenizer,
    Definition,
    WordPieceDecoder,
    WordPieceModel,
)
from gputok.errors import InputError, UnsupportedError
from gputok.formats.configs import Configs, content_of
from gputok.formats.templates import bert_template
from gputok.formats.vocab_merges import configured_tokens
from gputok.unicode import WHITE_SPACE, ranges

# The classes of transformers that are BertTokenizer under another name.
_CLASSES = frozenset(
    ("bert", "distilbert", "electra", "mobilebert", "squeezebert", "convbert", "layoutlm", "lxmert")
)


def read_bert_vocabulary(text: str, name: object, configs: Configs) -> Definition:
    kind = configs.tokenizer["tokenizer_class"]
    if kind.of(str, "bert").lower().removesuffix("fast").removesuffix("tokenizer") not in _CLASSES:
        raise UnsupportedError(
            f"{kind}: vocab.txt does not say how {kind.value!r} splits text; "
            "load the model's tokenizer.json"
        )
    spaces = "".join(chr(p) for first, last in ranges(WHITE_SPACE) for p in range(first, last + 1))
    lines = [line.rstrip(spaces) for line in text.removesuffix("\n").split("\n")]
    ids = {line: id_ for id_, line in enumerate(lines) if line}  # of two equal lines, the later
    tokens = tuple(line.encode() if ids.get(line) == id_ else b"" for id_, line in enumerate(lines))

    def role(key: str) -> str:
        named = configs.named_token(f"{key}_token")
        return f"[{key.upper()}]" if named is None or named.value is None else content_of(named)

    names = {key: role(key) for key in ("unk", "sep", "pad", "cls", "mask")}
    if names["unk"] not in ids:
        raise InputError(f"{name} lacks the unknown token {names['unk']!r}; get a fresh copy")
    lowercase = _is_uncased(configs, ids)
    normalizer = BertNormalizer(
        handle_chinese_chars=configs.tokenizer["tokenize_chinese_chars"].of(bool, True),
        strip_accents=configs.tokenizer["strip_accents"].of(bool, lowercase),
        lowercase=lowercase,
    )
    definition = Definition(
        WordPieceModel(tokens, ids[names["unk"]]),
        (BertPreTokenizer(),),
        configured_tokens(configs, tuple(names.values()), ids, len(tokens)),
        (normalizer,),
        decoders=(WordPieceDecoder(),),
        pad_id=ids.get(names["pad"]),
    )
    if names["cls"] in ids and names["sep"] in ids:
        template = bert_template(ids[names["cls"]], ids[names["sep"]])
        definition = replace(definition, template=template)
    return configs.apply(definition)


def _is_uncased(configs: Configs, ids: dict[str, int]) -> bool:
    setting = configs.tokenizer["do_lower_case"]
    if setting.value is not None:
        return setting.of(bool)
    # Lowering is BERT's default, but would be wrong for a vocabulary that has capitals.
    return not any(letter in ids for letter in "ABCDEFGHIJKLMNOPQRSTUVWXYZ")

"""The models over characters: their defaults, and the tokenizer around what is learned."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gputok.definition import (
    AddedToken,
    BertNormalizer,
    BertPreTokenizer,
    ByteFallbackDecoder,
    CharacterModel,
    Decoder,
    Definition,
    Digits,
    FuseDecoder,
    Metaspace,
    MetaspaceDecoder,
    Normalizer,
    Pattern,
    Prepend,
    Replace,
    ReplaceDecoder,
    Split,
    SplitStage,
    StripDecoder,
    SuffixDecoder,
    Template,
    TemplateItem,
    WhitespaceSplit,
    WordPieceDecoder,
)

SPACE = "\u2581"
# A word takes one space with it. The spaces before that are a piece, so indentation gets tokens.
_WORDS = Pattern(f"{SPACE}?[^{SPACE}]+|{SPACE}+(?![^{SPACE}])", "tokenizers")


@dataclass(frozen=True)
class Family:
    # By role, in the order of their ids.
    special_tokens: Mapping[str, str]
    # The options that only some models take, with their defaults here.
    options: Mapping[str, object]
    stages: tuple[SplitStage, ...]
    decoders: tuple[Decoder, ...]
    # The roles that the template puts before a text and after it, if they have a token.
    opening: str | None = None
    closing: str | None = None
    # These go around the user's normalizers, which by default are those named `normalizer`.
    first_normalizers: tuple[Normalizer, ...] = ()
    last_normalizers: tuple[Normalizer, ...] = ()
    normalizer: tuple[str, ...] = ()
    prefix: str = ""
    suffix: str = ""
    # Characters that need a token however rare they are.
    required: str = ""
    # What transformers calls a role, where that is not just the role.
    aliases: Mapping[str, str] = field(default_factory=dict)


FAMILIES = {
    "wordpiece": Family(
        {"pad": "[PAD]", "unk": "[UNK]", "bos": "[CLS]", "eos": "[SEP]", "mask": "[MASK]"},
        {"character_coverage": 1.0, "score": "frequency"},
        stages=(BertPreTokenizer(),),
        decoders=(WordPieceDecoder(),),
        opening="bos",
        closing="eos",
        first_normalizers=(BertNormalizer(strip_accents=False, lowercase=False),),
        prefix="##",
        aliases={"bos": "cls", "eos": "sep"},
    ),
    "unigram": Family(
        {"pad": "<pad>", "eos": "</s>", "unk": "<unk>"},
        {"character_coverage": 0.9995, "byte_fallback": False},
        stages=(WhitespaceSplit(), Metaspace()),
        decoders=(MetaspaceDecoder(),),
        opening="bos",
        closing="eos",
        normalizer=("nfkc",),
        required=SPACE,
    ),
    "sentencepiece-bpe": Family(
        {"unk": "<unk>", "bos": "<s>", "eos": "</s>"},
        {"character_coverage": 0.9995, "byte_fallback": True},
        stages=(Split(_WORDS),),
        decoders=(ReplaceDecoder(SPACE, " "), FuseDecoder(), StripDecoder(left=1)),
        opening="bos",
        last_normalizers=(Prepend(SPACE), Replace(Pattern(" ", "literal"), SPACE)),
        required=SPACE,
    ),
    "classic-bpe": Family(
        {"unk": "<unk>"},
        {"character_coverage": 1.0},
        stages=(WhitespaceSplit(),),
        decoders=(SuffixDecoder(),),
        suffix="</w>",
    ),
}


def assemble(
    family: Family,
    model: CharacterModel,
    special_tokens: tuple[str, ...],
    roles: Mapping[str, str],
    normalizers: tuple[Normalizer, ...],
    split_digits: bool,
) -> Definition:
    """`special_tokens` are the model's first tokens, and `roles` names some of them."""
    ids = {role: special_tokens.index(token) for role, token in roles.items()}
    decoders = family.decoders
    if getattr(model, "byte_fallback", False):
        decoders = (decoders[0], ByteFallbackDecoder(), *decoders[1:])
    names = {family.aliases.get(role, role): token for role, token in roles.items()}
    return Definition(
        model,
        stages=(*family.stages, Digits(individual=True)) if split_digits else family.stages,
        added_tokens=tuple(AddedToken(*entry, special=True) for entry in enumerate(special_tokens)),
        normalizers=(*family.first_normalizers, *normalizers, *family.last_normalizers),
        template=_template(family, ids),
        decoders=decoders,
        bos_id=ids.get("bos"),
        eos_id=ids.get("eos"),
        pad_id=ids.get("pad"),
        settings=tuple(
            (f"{name}_token", names[name])
            for name in ("unk", "cls", "sep", "mask")
            if name in names
        ),
    )


def _template(family: Family, ids: Mapping[str, int]) -> Template:
    def fixed(role: str | None, type_id: int) -> tuple[TemplateItem, ...]:
        return (TemplateItem((ids[role],), type_id),) if role and role in ids else ()

    single = (*fixed(family.opening, 0), TemplateItem("A"), *fixed(family.closing, 0))
    # Something must part the two texts: what closes the first, or else what opens the second.
    between = () if family.closing in ids else fixed(family.opening, 1)
    return Template(single, (*single, *between, TemplateItem("B", 1), *fixed(family.closing, 1)))

"""Decides which steps of a Definition run where, and compiles each."""

import warnings

from gputok.compiler.added_tokens import compile_added_tokens
from gputok.compiler.normalizers import compile_normalizers
from gputok.compiler.stages import TooComplexError, compile_stage
from gputok.compiler.tables import Stage, Tables
from gputok.compiler.vocabulary import compile_vocabulary
from gputok.definition import ByteLevel, Definition, SplitStage, UnicodeForm
from gputok.errors import GputokWarning
from gputok.patterns import as_split


def compile_definition(definition: Definition) -> Tables:
    """Needs the native extension."""
    reference_splits = False
    try:
        host_stages, stages = compile_stages(definition.stages)
    except TooComplexError as error:
        warnings.warn(
            f"A split pattern cannot be compiled, because {error}. The ids are exact, but "
            "splitting runs in Python, which is many times slower.",
            GputokWarning,
            stacklevel=2,
        )
        reference_splits, host_stages, stages = True, None, ()
    normalizer = compile_normalizers(definition.normalizers)
    special_ids = {token.id for token in definition.added_tokens if token.special}
    return Tables(
        added=compile_added_tokens(definition, normalizer),
        normalizer=normalizer,
        normalizer_is_local=all(isinstance(step, UnicodeForm) for step in definition.normalizers),
        prefix_space=host_stages is not None,
        host_stages=host_stages or (),
        reference_splits=reference_splits,
        stages=stages,
        vocabulary=compile_vocabulary(definition.model, special_ids),
    )


def compile_stages(
    steps: tuple[SplitStage, ...],
) -> tuple[tuple[Stage, ...] | None, tuple[Stage, ...]]:
    """The stages before the prefix space (None if there is none), and the others."""
    before: tuple[Stage, ...] | None = None
    stages: list[Stage] = []
    bytewise = False
    for step in steps:
        if isinstance(step, ByteLevel) and step.add_prefix_space:
            before, stages = tuple(stages), []
        if (split := as_split(step)) is not None:
            stages.append(compile_stage(split, bytewise=bytewise))
        bytewise |= isinstance(step, ByteLevel)
    return before, tuple(stages)

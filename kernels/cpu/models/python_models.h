// Reads a CharacterVocabulary of gputok/compiler/tables.py. The result points into its arrays.
#pragma once

#include <memory>

#include "core/character_pairs.h"
#include "core/unigrams.h"
#include "cpu/bindings.h"
#include "cpu/model.h"

namespace gputok {

Unigrams read_unigrams(nb::handle vocabulary);
CharacterPairs read_character_pairs(nb::handle vocabulary);
std::unique_ptr<Model> read_character_model(nb::handle vocabulary);

}  // namespace gputok

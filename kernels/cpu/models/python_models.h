// Reads a CharacterVocabulary of gputok/compiler/tables.py. The result points into its arrays.
#pragma once

#include <memory>

#include "cpu/bindings.h"
#include "cpu/model.h"

namespace gputok {

std::unique_ptr<Model> read_character_model(nb::handle vocabulary);

}  // namespace gputok

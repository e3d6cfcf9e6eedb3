// The extension module gputok._native.
#include "cpu/bindings.h"

std::vector<gputok::Binder::Function>& gputok::Binder::all() {
  static std::vector<Function> functions;
  return functions;
}

NB_MODULE(_native, module) {
  // Tokenizers that live until the interpreter exits are not leaks.
  nanobind::set_leak_warnings(false);
  for (auto bind : gputok::Binder::all()) bind(module);
}

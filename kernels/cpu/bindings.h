// What the files that bind C++ to Python share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <span>
#include <utility>
#include <vector>

#include "core/text.h"

namespace gputok {

namespace nb = nanobind;

// Adds to the module at import: `static Binder binder([](nb::module_& module) { ... });`
struct Binder {
  using Function = void (*)(nb::module_&);
  explicit Binder(Function function) { all().push_back(function); }
  static std::vector<Function>& all();
};

template <typename T>
using Array = nb::ndarray<const T, nb::c_contig, nb::device::cpu>;
template <typename T>
using WritableArray = nb::ndarray<T, nb::c_contig, nb::device::cpu>;
template <typename T>
using NumpyArray = nb::ndarray<nb::numpy, T, nb::ndim<1>>;

// An array field of one of the dataclasses in gputok/compiler/tables.py. It is never converted,
// so its data lives as long as `owner` does.
template <typename T>
Array<T> field(nb::handle owner, const char* name) {
  return nb::cast<Array<T>>(owner.attr(name), false);
}

template <typename T>
std::span<const T> span_of(const Array<T>& array) {
  return {array.data(), array.size()};
}

inline CodePointTable code_point_table(nb::handle table) {
  return {field<u16>(table, "blocks").data(), field<u8>(table, "values").data()};
}

// Hands a container's memory to NumPy.
template <typename Container>
auto to_numpy(Container values) {
  auto* held = new Container(std::move(values));
  nb::capsule owner(held, [](void* at) noexcept { delete static_cast<Container*>(at); });
  return NumpyArray<typename Container::value_type>(held->data(), {held->size()}, owner);
}

}  // namespace gputok

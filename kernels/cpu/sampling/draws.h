// The random numbers of one document: see gputok/reference/sampling.py.
#pragma once

#include "core/base.h"

namespace gputok {

class Draws {
 public:
  explicit Draws(u64 key) : counter_(key) {}

  // From 0 up to 1.
  double next() {
    u64 bits = counter_ += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return double(i64((bits ^ bits >> 31) >> 11)) * 0x1p-53;
  }

 private:
  u64 counter_;
};

}  // namespace gputok

// UTF-8 validation by an automaton whose whole row for a byte is one word: the next state is
// `row >> state`, so a step does not wait for a load.
#include <array>

#include "cpu/documents.h"

namespace gputok {
namespace {

// Each is the place of its 6-bit field in a row. Fields that are not set lead to kInvalid.
enum State : u64 {
  kInvalid = 0,
  kWhole = 6,
  kNeedsOne = 12,
  kNeedsTwo = 18,
  kNeedsThree = 24,
  kAfterE0 = 30,  // no overlong form
  kAfterED = 36,  // no surrogate
  kAfterF0 = 42,  // no overlong form
  kAfterF4 = 48,  // nothing past U+10FFFF
};

constexpr std::array<u64, 256> kRows = [] {
  std::array<u64, 256> rows{};
  const auto allow = [&](State from, int first, int last, State to) {
    for (int byte = first; byte <= last; ++byte) rows[byte] |= u64(to) << from;
  };
  allow(kWhole, 0x00, 0x7F, kWhole);
  allow(kWhole, 0xC2, 0xDF, kNeedsOne);
  allow(kWhole, 0xE0, 0xE0, kAfterE0);
  allow(kWhole, 0xE1, 0xEC, kNeedsTwo);
  allow(kWhole, 0xED, 0xED, kAfterED);
  allow(kWhole, 0xEE, 0xEF, kNeedsTwo);
  allow(kWhole, 0xF0, 0xF0, kAfterF0);
  allow(kWhole, 0xF1, 0xF3, kNeedsThree);
  allow(kWhole, 0xF4, 0xF4, kAfterF4);
  allow(kNeedsOne, 0x80, 0xBF, kWhole);
  allow(kNeedsTwo, 0x80, 0xBF, kNeedsOne);
  allow(kNeedsThree, 0x80, 0xBF, kNeedsTwo);
  allow(kAfterE0, 0xA0, 0xBF, kNeedsOne);
  allow(kAfterED, 0x80, 0x9F, kNeedsOne);
  allow(kAfterF0, 0x90, 0xBF, kNeedsTwo);
  allow(kAfterF4, 0x80, 0x8F, kNeedsTwo);
  return rows;
}();

}  // namespace

bool is_utf8(Text text) {
  u64 state = kWhole;
  size_t at = 0;
  for (; at + 32 <= text.size(); at += 32) {
    u64 words[4];
    std::memcpy(words, &text[at], 32);
    const bool ascii = !((words[0] | words[1] | words[2] | words[3]) & 0x8080808080808080);
    if (ascii && (state & 63) == kWhole) continue;
#pragma GCC unroll 32
    for (size_t i = 0; i < 32; ++i) state = kRows[text[at + i]] >> (state & 63);
  }
  for (; at < text.size(); ++at) state = kRows[text[at]] >> (state & 63);
  return (state & 63) == kWhole;
}

}  // namespace gputok

// The extended grapheme clusters of UAX #29.
#pragma once

#include "cpu/normalize/characters.h"

namespace gputok::normalize {

class Graphemes {
 public:
  // The members of each class after kOther, in order.
  explicit Graphemes(const std::vector<Ranges>& members) {
    for (size_t i = 0; i < members.size(); ++i) {
      for (auto [first, last] : members[i]) classes_.set(first, last, GraphemeClass(i + 1));
    }
    for (u32 point : {'\r', '\n'}) classes_.set(point, point, kControl);
  }

  // Where the grapheme that starts at `at` ends.
  size_t end(const u8* text, size_t at, size_t size) const {
    if (text[at] == '\r' && at + 1 < size && text[at + 1] == '\n') return at + 2;
    GraphemeClass left = classes_[code_point(text + at)];
    Run run = advance(kNoRun, left);
    for (at += character_bytes(text[at]); at < size; at += character_bytes(text[at])) {
      const GraphemeClass right = classes_[code_point(text + at)];
      if (!joins(left, run, right)) break;
      run = advance(run, right);
      left = right;
    }
    return at;
  }

 private:
  enum GraphemeClass : u8 {
    kOther,
    kControl,
    kExtend,
    kLinker,
    kJoiner,
    kNonJoiner,
    kSpacingMark,
    kPrepend,
    kPictograph,
    kConsonant,
    kRegional,
    kLead,
    kVowel,
    kTrail,
    kOpenSyllable,
    kClosedSyllable,
  };

  // How far the grapheme has come in one of the sequences that need more than a pair to tell.
  enum Run { kNoRun, kAfterPictograph, kPictographJoined, kAfterConsonant, kLinked, kHalfFlag };

  static Run advance(Run run, GraphemeClass next) {
    if (next == kPictograph) return kAfterPictograph;
    if (next == kConsonant) return kAfterConsonant;
    if (next == kRegional) return run == kHalfFlag ? kNoRun : kHalfFlag;
    if (run == kAfterPictograph && next >= kExtend && next <= kNonJoiner) {
      return next == kJoiner ? kPictographJoined : run;
    }
    if ((run == kAfterConsonant || run == kLinked) && next >= kExtend && next <= kJoiner) {
      return next == kLinker ? kLinked : run;
    }
    return kNoRun;
  }

  static bool joins(GraphemeClass left, Run run, GraphemeClass right) {
    if (right == kOther) return left == kPrepend;
    if (left == kControl || right == kControl) return false;
    if (left == kPrepend || right <= kSpacingMark) return true;
    switch (right) {
      case kPictograph:
        return run == kPictographJoined;
      case kConsonant:
        return run == kLinked;
      case kRegional:
        return run == kHalfFlag;
      case kVowel:
        return left == kLead || left == kVowel || left == kOpenSyllable;
      case kTrail:
        return left > kLead;
      default:
        return right != kPrepend && left == kLead;
    }
  }

  PointMap<GraphemeClass> classes_;
};

}  // namespace gputok::normalize

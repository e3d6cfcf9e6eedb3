// The look-up that nearly every piece ends in. It has no branch that depends on the text.

u32 probe(const CacheSlot* slots, u32 shift, const u8* text, const u32* starts, u32 pieces,
          u32* ids, u32* id_count, Hole* holes) {
  // A slot is fetched this many pieces before it is read: about one trip to memory.
  constexpr u32 kAhead = 64;
  struct alignas(32) {
    PieceKey key;
    const CacheSlot* slot;
  } ring[kAhead];
  u32 count = 0;
  Hole* hole = holes;

  const auto fetch = [&](u32 i) {
    const PieceKey key = load_key(text + starts[i], starts[i + size_t(1)] - starts[i]);
    const CacheSlot* slot = slots + (key_product(key) >> shift);
    __builtin_prefetch(slot);
    ring[i % kAhead] = {key, slot};
  };
  const auto settle = [&](u32 i) {
    const auto& [key, slot] = ring[i % kAhead];
    // `high` is written last. What is read from a slot that does not match is never used.
    const u64 high = __atomic_load_n(&slot->key.high, __ATOMIC_ACQUIRE);
    const u32 held = slot->value.count;
    const u32 missed = ((high ^ key.high) | (slot->key.low ^ key.low) | held >> 7) != 0;
    unpack_ids(slot->value, ids + count);
    *hole = {i, count};
    hole += missed;
    count += held & (missed - 1);
  };

  u32 i = 0;
  for (; i < pieces && i < kAhead; ++i) fetch(i);
  for (; i < pieces; ++i) settle(i - kAhead), fetch(i);
  for (i = pieces > kAhead ? pieces - kAhead : 0; i < pieces; ++i) settle(i);
  *id_count = count;
  return hole - holes;
}

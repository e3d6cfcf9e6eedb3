"""The table of pair counts: filling it, updating it after merges, and finding its best pairs.

It has open addressing, with keys of left << 32 | right and counts of 64 bits. A key stays in its
slot, even at a count of zero, until the table is moved. The host makes room before each launch,
so a search always ends. merging.py describes cells, marks and sites.

The kernels that add to it run with a lane for each thread, so that the compiler has no reason to
repeat the one load that races, and with one warp, so that a search waits for only 31 others.
"""

import triton
import triton.language as tl

LAST = tl.constexpr(1 << 30)
EMPTY = tl.constexpr(-1)
NO_KEY = tl.constexpr(-2)  # never in the table
HASH_FACTOR = tl.constexpr(0x61C8864680B583EB)


@triton.jit
def _add(keys, counts, slot_mask, key, change, active, BLOCK: tl.constexpr):
    """Adds each active lane's change to its key's count. Gives 1 where a lane took a new slot."""
    mixed = key * HASH_FACTOR
    at = ((mixed ^ (mixed >> 32)) * HASH_FACTOR >> 31) & slot_mask
    # Compare-and-swap has no mask, so idle lanes try one that must fail, each on a slot of its own.
    aside = (tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)) & slot_mask
    claimed = tl.zeros((BLOCK,), tl.int32)
    searching = active
    while tl.max(searching.to(tl.int32)) != 0:
        # Reading first spares a known key the swap. A stale EMPTY is harmless: the swap decides.
        held = tl.load(keys + at, mask=searching, other=NO_KEY, volatile=True)
        free = held == EMPTY
        if tl.max(free.to(tl.int32)) != 0:
            expected = tl.where(free, held, NO_KEY)
            seen = tl.atomic_cas(keys + tl.where(free, at, aside), expected, key, sem="relaxed")
            won = free & (seen == EMPTY)
            claimed += won.to(tl.int32)
            held = tl.where(won, key, tl.where(free, seen, held))
        searching &= held != key
        at = tl.where(searching, (at + 1) & slot_mask, at)
    tl.atomic_add(counts + at, change, mask=active, sem="relaxed")
    return claimed


@triton.jit
def _add_pairs(
    keys, counts, slot_mask, lengths, max_length, left, right, change, active, BLOCK: tl.constexpr
):
    """Pairs that are too long to merge stay out of the table."""
    length = tl.load(lengths + left, mask=active, other=0)
    length += tl.load(lengths + right, mask=active, other=0)
    key = left.to(tl.int64) << 32 | right
    return _add(keys, counts, slot_mask, key, change, active & (length <= max_length), BLOCK)


@triton.jit
def _record_claims(used, claimed):
    total = tl.sum(claimed).to(tl.int64)
    tl.atomic_add(used, total, mask=total != 0, sem="relaxed")


@triton.jit
def _first_and_stride(BLOCK: tl.constexpr):
    """For a loop in which the programs take turns. It has 64 bits, as its last step overshoots."""
    return tl.program_id(0).to(tl.int64) * BLOCK, tl.num_programs(0).to(tl.int64) * BLOCK


@triton.jit(do_not_specialize=["slot_mask", "max_length", "size"])
def count_pairs(
    keys, counts, used, slot_mask: tl.int64, lengths, max_length: tl.int64,
    cells, owners, weights, size: tl.int64,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Adds every window's weight to its pair."""
    claimed = tl.zeros((BLOCK,), tl.int32)
    first, stride = _first_and_stride(BLOCK)
    for start in range(first, size, stride):
        at = start + tl.arange(0, BLOCK)
        left = tl.load(cells + at, mask=at < size, other=LAST)
        active = left < LAST
        right = tl.load(cells + at + 1, mask=active, other=0) & (LAST - 1)
        owner = tl.load(owners + at, mask=active, other=0)
        weight = tl.load(weights + owner, mask=active, other=0)
        claimed += _add_pairs(
            keys, counts, slot_mask, lengths, max_length, left, right, weight, active, BLOCK
        )
    _record_claims(used, claimed)


@triton.jit(do_not_specialize=["slot_mask", "max_length", "retired"])
def update_counts(
    keys, counts, used, slot_mask: tl.int64, lengths, max_length: tl.int64,
    cells, owners, weights, marks, sites, site_count, merged_ids,
    retired_keys, retired_changes, retired: tl.int64,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Brings the counts up to date with the marked merges. `cells` are those from before them.

    Four lanes take each site. For x a b y becoming x ab y, they change

        (x, a) down     (x, ab) up     (b, y) down     (ab, y) up

    Where two sites touch, the second one sees to the pair between them. The merged pairs' own
    counts would be the hottest addresses of all, so the host sends one change for each instead.
    Those are the `retired` pairs, which come first and take one lane each.
    """
    claimed = tl.zeros((BLOCK,), tl.int32)
    end = retired + 4 * tl.load(site_count)
    first, stride = _first_and_stride(BLOCK)
    for start in range(first, end, stride):
        lane = start + tl.arange(0, BLOCK)
        is_retired = lane < retired
        at_site = ~is_retired & (lane < end)
        role = lane - retired
        is_new, is_after = (role & 1) != 0, (role & 2) != 0

        at = tl.load(sites + (role >> 2), mask=at_site, other=0)
        a = tl.load(cells + at, mask=at_site, other=0)
        b = tl.load(cells + at + 1, mask=at_site, other=0)
        active = at_site & tl.where(is_after, b < LAST, at > 0)
        other = tl.load(cells + tl.where(is_after, at + 2, at - 1), mask=active, other=0)
        beside = tl.where(is_after, at + 2, at - 2)
        touching = tl.load(marks + beside, mask=active & (beside >= 0), other=-1).to(tl.int32)
        active &= tl.where(is_after, touching < 0, other < LAST)
        b &= LAST - 1
        other &= LAST - 1

        number = tl.load(marks + at, mask=active, other=0).to(tl.int32)
        own = tl.load(merged_ids + number, mask=active & is_new, other=0)
        own = tl.where(is_new, own, tl.where(is_after, b, a))
        other = tl.load(merged_ids + touching, mask=active & is_new & (touching >= 0), other=other)
        left, right = tl.where(is_after, own, other), tl.where(is_after, other, own)
        active &= is_new | (left != a) | (right != b)  # in a run, the neighbour is the merged pair
        owner = tl.load(owners + at, mask=active, other=0)
        weight = tl.load(weights + owner, mask=active, other=0)

        key = tl.load(retired_keys + lane, mask=is_retired, other=0)
        left = tl.where(is_retired, (key >> 32).to(tl.int32), left)
        right = tl.where(is_retired, key.to(tl.int32), right)
        change = tl.where(is_new, weight, -weight)
        change = tl.load(retired_changes + lane, mask=is_retired, other=change)
        active |= is_retired
        claimed += _add_pairs(
            keys, counts, slot_mask, lengths, max_length, left, right, change, active, BLOCK
        )
    _record_claims(used, claimed)


@triton.jit(do_not_specialize=["slot_mask", "old_slots"])
def move_counts(
    keys, counts, used, slot_mask: tl.int64, old_keys, old_counts, old_slots: tl.int64,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Adds another table's pairs to this one, but for those that no longer occur."""
    claimed = tl.zeros((BLOCK,), tl.int32)
    first, stride = _first_and_stride(BLOCK)
    for start in range(first, old_slots, stride):
        at = start + tl.arange(0, BLOCK)
        count = tl.load(old_counts + at, mask=at < old_slots, other=0)
        key = tl.load(old_keys + at, mask=at < old_slots, other=0)
        claimed += _add(keys, counts, slot_mask, key, count, count != 0, BLOCK)
    _record_claims(used, claimed)


@triton.jit
def _beats(count, key, other_count, other_key):
    return (count > other_count) | ((count == other_count) & (key < other_key))


@triton.jit(do_not_specialize=["slots"])
def select_best(
    keys, counts, slots: tl.int64, best_keys, best_counts, BLOCK: tl.constexpr, DEPTH: tl.constexpr
):
    """Each program lists the best pairs of its share of the table, in order, in DEPTH places.

    No pair that a program leaves out beats its last entry. A lane remembers only two pairs, so
    once a list has had both, it repeats the second to its end. A count of 0 means no pair.
    """
    count = tl.zeros((BLOCK,), tl.int64)
    key = tl.full((BLOCK,), EMPTY, tl.int64)
    next_count, next_key = count, key
    first, stride = _first_and_stride(BLOCK)
    for start in range(first, slots, stride):
        at = start + tl.arange(0, BLOCK)
        new_count = tl.load(counts + at, mask=at < slots, other=0)
        new_key = tl.load(keys + at, mask=at < slots, other=EMPTY)
        leads = _beats(new_count, new_key, count, key)
        follows = _beats(new_count, new_key, next_count, next_key)
        next_count = tl.where(leads, count, tl.where(follows, new_count, next_count))
        next_key = tl.where(leads, key, tl.where(follows, new_key, next_key))
        count = tl.where(leads, new_count, count)
        key = tl.where(leads, new_key, key)

    for place in range(DEPTH):
        top_count = tl.max(count)
        top_key = tl.min(tl.where(count == top_count, key, 1 << 62))
        tl.store(best_counts + tl.program_id(0) * DEPTH + place, top_count)
        tl.store(best_keys + tl.program_id(0) * DEPTH + place, top_key)
        taken = key == top_key
        count = tl.where(taken, next_count, count)
        key = tl.where(taken, next_key, key)

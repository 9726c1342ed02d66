// Where small calls travel: in cells, which have the call's flag beside their payload.
#pragma once

#include "common/divisor.h"
#include "internode_ll/slot_history.h"

namespace ll_ep::internode_ll {

// A word of payload below a flag, which no access divides. Cells lie where nothing else ever does, so no
// payload can pass for a flag.
using Cell = uint64_t;

// Never zero, which a cell starts with.
using Flag = uint32_t;
constexpr uint32_t kFlagPeriod = 1u << 31;

LL_EP_PORTABLE Flag flag_of(Epoch epoch) { return static_cast<Flag>(epoch) | kFlagPeriod; }
LL_EP_PORTABLE Flag flag_in(Cell cell) { return static_cast<Flag>(cell >> 32); }

// Whether a flag is from so long ago that it must be cleared before the epoch comes round to it.
LL_EP_PORTABLE bool is_ancient(Flag flag, Flag now) {
  return flag && (now - flag) % kFlagPeriod - kFlagPeriod / 4 < kFlagPeriod / 2;
}

// A vector of 16 bytes takes two pairs of cells. The first pairs of a run of 32 vectors lie together, and
// then their second pairs, so that a warp's accesses are whole lines.
constexpr uint32_t kCellsPerRun = 4 * kWarpSize, kToSecondPair = kCellsPerRun / 2;

LL_EP_PORTABLE uint32_t cell_of_vector(uint32_t vector) {
  return vector / kWarpSize * kCellsPerRun + vector % kWarpSize * 2;
}

// A receive keeps each source in a lane.
constexpr int kMaxFlaggedRanks = kWarpSize;

// A buffer's cells, as calls of one shape use them. Sizes and offsets count cells.
struct CellLayout {
  Cell* first;
  uint32_t inbox_size;
  uint32_t combine_slots;
  uint32_t combine_slot_size;  // Zero if the buffer has no cells.
  uint32_t row_size;           // In combine it has a vector for each 8 values, whatever the format.
  uint32_t scales_offset;
  uint32_t entries_offset;
  uint32_t rows_per_token;  // The number of ranks, if each returns one row and they are fewer than top-k.

  // An inbox starts with NVFP4's global scale, a count per local expert, and entries or picks. Its rows are
  // counted back from its end, so that the sender's top-k has no say in where they lie.
  static constexpr uint32_t kCountsOffset = 1;

  LL_EP_PORTABLE uint32_t inbox(int slot, int source, int ranks) const {
    return (slot * ranks + source) * inbox_size;
  }
  LL_EP_PORTABLE Cell* global_scale(uint32_t inbox) const { return first + inbox; }
  LL_EP_PORTABLE Cell* count(uint32_t inbox, uint32_t local_expert) const {
    return first + (inbox + kCountsOffset + local_expert);
  }
  template <typename Listed>
  LL_EP_PORTABLE Cell* entry(uint32_t inbox, uint32_t position) const {
    return first + (inbox + entries_offset + (sizeof(Listed) == 8 ? 2 * position : cell_of_vector(position)));
  }
  LL_EP_PORTABLE uint32_t row(uint32_t inbox, uint32_t token) const {
    return inbox + inbox_size - (token + 1) * row_size;
  }

  // Which row of a combine slot `writer` returns for a token's choice.
  LL_EP_PORTABLE uint32_t returned_row(uint32_t choice, const Divisor& topk, int writer) const {
    return rows_per_token ? topk.quotient(choice) * rows_per_token + writer : choice;
  }
  LL_EP_PORTABLE uint32_t combine_slot(int slot) const { return combine_slots + slot * combine_slot_size; }
};

}  // namespace ll_ep::internode_ll

// Copies arrived rows to their experts, ordered by source rank and token, and records the way back.
#pragma once

#include "internode_ll/receiving.cuh"

namespace ll_ep::internode_ll {

// Each lane that `wants` it gets a count that its source has sent in a cell. Out of line, since the loops
// that call it seldom need it.
struct AwaitedCount {
  uint32_t rows;
  bool has_come;
};

inline __device__ __noinline__ AwaitedCount wait_for_count(Window window, Epoch epoch, Cell* place,
                                                           bool wants) {
  AwaitedCount count;
  count.has_come = wait_for_value(window, epoch, lane_index(), place, count.rows, wants);
  return count;
}

// The expert-major Layout of receive_entries(). With plain sources it has shared combine rows, and
// scales in columns.
template <typename Vector, Sources kSources, bool kWeighted>
struct ToExperts {
  static constexpr bool kIsHeld = false, kPlain = kSources == Sources::kPlain;
  using Place = typename EntryList<kSources>::Place;
  using Listed = ListedEntry<kWeighted>;

  const DispatchRecv& params;
  const EntryList<kSources>& list;
  WarpItems warp_items;
  Epoch epoch;

  __device__ __forceinline__ bool copy_stamped_rows() const {
    return list.template for_each_piece<false>(
        warp_items, params.split.pieces,
        [&](Place place, uint32_t piece) { return copy_stamped_piece(place, piece); });
  }

  __device__ __forceinline__ bool copy_flagged_rows() const {
    return list.template for_each_piece<true>(
        warp_items, params.flagged_split.pieces,
        [&](Place place, uint32_t piece) { return copy_flagged_piece(place, piece); });
  }

  // Counts the experts' rows, from the last warp back, where warps have the least to copy.
  __device__ __forceinline__ bool finish() const {
    const int ranks = params.window.ranks;
#pragma unroll 1
    for (int expert = warp_items.step - 1 - warp_items.first; expert < params.shape.local_experts;
         expert += warp_items.step) {
      uint32_t rows = stamped_rows(lane_index(), expert, ranks);
      if (!add_flagged_rows(expert, ranks, rows)) return false;
      int total = write_ranges(expert, lane_index(), 0, rows);
#pragma unroll 1
      for (int source = kWarpSize + lane_index(); !kPlain && source - lane_index() < ranks;
           source += kWarpSize)
        total = write_ranges(expert, source, total, stamped_rows(source, expert, ranks));
      if (lane_index() == 0) params.counts[expert] = total, params.cumulative_counts.add(expert, total);
    }
    return true;
  }

  // Every row counts, so that no expert's result looks whole.
  template <typename OwnSend>
  __device__ __forceinline__ static void spoil(const DispatchRecv& params, const OwnSend&) {
    const Shape& shape = params.shape;
    const uint64_t rows = uint64_t{shape.local_experts} * shape.expert_rows;
    spoil_received(params.handle, [&](auto fill) {
      fill(params.values, rows * (shape.value_bytes / sizeof(uint32_t)));
      fill(params.scales.data, uint64_t{shape.local_experts} * params.scales.expert_stride);
      fill(params.handle.sources, rows);
      fill(params.handle.ranges, 2 * shape.local_experts * params.window.ranks, 0);
      fill(params.counts, shape.local_experts, shape.expert_rows);
    });
  }

 private:
  // How many rows a source below `end` has for an expert, if they come with stamps.
  __device__ __forceinline__ uint32_t stamped_rows(int source, uint32_t local_expert, int end) const {
    const Window& window = params.window;
    if (source >= end || !list.has_stamped_entries(source)) return 0;
    return advance<uint32_t>(window.base, window.inbox(slot_of(epoch), source))[local_expert];
  }

  // The same for the lane's source, if they come with flags. False if a count never arrives.
  __device__ __forceinline__ bool add_flagged_rows(uint32_t local_expert, int end, uint32_t& rows) const {
    if (!list.any_has_flags()) return true;
    const AwaitedCount count = wait_for_count(params.window, epoch, flagged_count(local_expert),
                                              lane_index() < end && list.has_flags(lane_index()));
    rows += count.rows;
    return __all_sync(kAllLanes, count.has_come);
  }

  __device__ __forceinline__ uint32_t flagged_inbox(int source) const {
    return params.cells.inbox(slot_of(epoch), source, params.window.ranks);
  }

  __device__ __forceinline__ Cell* flagged_count(uint32_t local_expert) const {
    return params.cells.count(flagged_inbox(lane_index()), local_expert);
  }

  // A remote source gets its rows back in the order of its entries, or if they are summed, of its tokens.
  __device__ __forceinline__ uint32_t return_row_of(const Entry& entry, uint32_t position) const {
    if (kPlain) return entry.choice();
    if (!entry.is_packed()) return params.window.return_row(entry.choice(), position);
    return kWeighted ? entry.row() : position;
  }

  __device__ __forceinline__ uint32_t output_row(const Entry& entry, uint32_t expert_row) const {
    return entry.local_expert() * params.shape.expert_rows + expert_row;
  }
  __device__ __forceinline__ char* values_of(const Entry& entry, uint32_t expert_row) const {
    return params.values + uint64_t{output_row(entry, expert_row)} * params.shape.value_bytes;
  }
  __device__ __forceinline__ uint32_t* scales_of(const Entry& entry, uint32_t expert_row) const {
    return params.scales.of(entry.local_expert(), expert_row, !kPlain && params.scales.tile_stride);
  }

  __device__ __forceinline__ void record_route(uint32_t index, const Listed& entry, uint32_t expert_row,
                                               uint32_t source, uint32_t return_row) const {
    params.handle.sources[output_row(entry, expert_row)] = entry.token();
    params.handle.routes[index] = {entry.local_expert(), expert_row, source, return_row};
    if constexpr (kWeighted) params.handle.summands[index] = entry.summand;
  }

  __device__ __forceinline__ bool copy_stamped_piece(Place at, uint32_t piece) const {
    const auto [source, position, index] = at;
    const Window& window = params.window;
    const Shape& shape = params.shape;
    const Lines inbox = window.inbox(slot_of(epoch), source);
    const Listed entry = advance<Listed>(window.base, inbox + shape.entries_offset)[position];

    uint32_t earlier_rows = stamped_rows(lane_index(), entry.local_expert(), source);
    const Lines place = kPlain ? shape.rows_offset + entry.token() * shape.row_size
                               : list.rows_offset(source) + entry.row() * shape.row_size;
    const char* row = advance(window.base, inbox + place);
    RowPiece<Vector> values;
    values.load(row, params.split, piece);
    const uint32_t* const row_scales = reinterpret_cast<const uint32_t*>(row + shape.scales_offset);
    uint32_t word = piece * kWarpSize + lane_index();
    const uint32_t first_scale = word < shape.scale_words ? row_scales[word] : 0;
    // Its branch also keeps the compiler from waiting for the counts before it loads the row.
    if (!add_flagged_rows(entry.local_expert(), source, earlier_rows)) return false;
#pragma unroll 1
    for (int earlier = kWarpSize + lane_index(); !kPlain && earlier < source; earlier += kWarpSize)
      earlier_rows += stamped_rows(earlier, entry.local_expert(), source);
    const uint32_t expert_row = __reduce_add_sync(kAllLanes, earlier_rows) + entry.place();

    if (piece == 0 && lane_index() == 0)
      record_route(index, entry, expert_row, source, return_row_of(entry, position));
    values.store(values_of(entry, expert_row));
    uint32_t* const scales = scales_of(entry, expert_row);
    if (word < shape.scale_words) scales[uint64_t{word} * params.scales.word_stride] = first_scale;
    // Only NVFP4 has more.
#pragma unroll 1
    while (!kPlain && (word += params.split.pieces.value * kWarpSize) < shape.scale_words)
      scales[uint64_t{word} * params.scales.word_stride] = row_scales[word];
    return true;
  }

  __device__ __forceinline__ bool copy_flagged_piece(Place at, uint32_t piece) const {
    const int source = at.source;
    const Window& window = params.window;
    const CellLayout& cells = params.cells;
    const Flag flag = flag_of(epoch);
    const uint32_t inbox = flagged_inbox(source);
    Listed entry;
    if (!wait_for_value(window, epoch, source, cells.entry<Listed>(inbox, at.position), entry)) return false;

    Flagged<uint32_t> earlier_rows(0, flag);
    if (LL_EP_UNLIKELY(list.any_has_stamps()))
      earlier_rows = {stamped_rows(lane_index(), entry.local_expert(), source), flag};
    const bool awaits_count = lane_index() < source && list.has_flags(lane_index());
    Cell* const count = flagged_count(entry.local_expert());
    FlaggedPiece row(cells, cells.row(inbox, entry.token()), params.flagged_split, piece,
                     params.shape.scale_words, flag);
    const auto poll = [&] {
      if (awaits_count) earlier_rows.load(count);
      row.load();
      return earlier_rows.has(flag) & row.has(flag);
    };
    const auto late_peer = [&] {
      return !earlier_rows.has(flag) ? lane_index() : row.has(flag) ? kNoneLate : source;
    };
    if (!wait_for_flags<kDispatch>(window, epoch, poll, late_peer)) return false;

    const uint32_t expert_row = __reduce_add_sync(kAllLanes, earlier_rows.value()) + entry.place();
    uint32_t* const scales = scales_of(entry, expert_row);
    row.store(values_of(entry, expert_row), scales, params.scales.word_stride);
    if (piece == 0 && lane_index() == 0)
      record_route(at.index, entry, expert_row, source, entry.choice() | kInCells);
    return kPlain || row.copy_more_scales(window, epoch, source, scales, params.scales.word_stride);
  }

  // Each lane has a source, whose rows follow the `earlier` ones. Returns where the last lane's end.
  __device__ __forceinline__ int write_ranges(int expert, int source, int earlier, int rows) const {
    const int ranks = params.window.ranks, end = earlier + inclusive_sum(rows);
    if (source < ranks) params.handle.ranges[expert * ranks + source] = int64_t{end - rows} << 32 | rows;
    return __shfl_sync(kAllLanes, end, kWarpSize - 1);
  }
};

// Whether the kernels that leave out the rare steps serve this call.
inline bool is_plain(const DispatchRecv& params) {
  return has_plain_sources(params) && params.shape.vector_bytes() == sizeof(uint4) &&
         !params.window.writer_region && !params.scales.tile_stride;
}

}  // namespace ll_ep::internode_ll

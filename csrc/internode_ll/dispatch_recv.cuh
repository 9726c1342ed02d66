// Copies arrived rows to their experts, ordered by source rank and token, and records the way back.
#pragma once

#include "internode_ll/entry_list.cuh"

namespace ll_ep::internode_ll {

// The expert-major Layout of receive_entries(). `kPlain` has same-node sources only, shared combine rows,
// and scales in columns.
template <typename Vector, bool kPlain, bool kWeighted>
struct ToExperts {
  static constexpr bool kIsHeld = false;
  using Listed = ListedEntry<kWeighted>;

  const DispatchRecv& params;
  const EntryList& list;
  WarpItems warp_items;
  Epoch epoch;

  __device__ __forceinline__ void deliver_stamped(uint32_t entries, bool counts_them) const {
    copy_stamped_rows<false>(entries);
    if (!counts_them) return;
    for_each_expert([&](int expert) {
      int total = 0;
#pragma unroll 1
      for (int source = lane_index(); source - lane_index() < params.window.ranks; source += kWarpSize)
        total = write_ranges(expert, source, total,
                             source < params.window.ranks ? stamped_rows(source, expert) : 0);
      return write_count(expert, total), true;
    });
  }

  __device__ __forceinline__ bool deliver_flagged(FlaggedEntries entries) const {
    return copy_flagged_rows<false>(entries) && count_rows<false>();
  }

  __device__ __forceinline__ bool deliver_mixed() const {
    return copy_stamped_rows<true>(list.starts[params.window.ranks]) &&
           copy_flagged_rows<true>(list.flagged_entries()) && count_rows<true>();
  }

  // Every row counts, so that no expert's result looks whole.
  template <typename OwnSend>
  __device__ __forceinline__ void spoil(const OwnSend&) const {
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
  // How many rows the lane's source has for an expert, if it is below `end`, where any source has flags.
  template <bool kMixed>
  struct RowCount {
    bool has_flags;
    Cell* place;
    Flagged<uint32_t> rows;

    __device__ __forceinline__ RowCount(const ToExperts& to, int end, uint32_t local_expert)
        : has_flags(lane_index() < end && (!kMixed || to.list.has_flags(lane_index()))),
          place(to.params.cells.count(to.flagged_inbox(lane_index()), local_expert)),
          rows(kMixed && lane_index() < end && !has_flags ? to.stamped_rows(lane_index(), local_expert) : 0,
               flag_of(to.epoch)) {}

    __device__ __forceinline__ void load() {
      if (has_flags) rows.load(place);
    }

    __device__ __forceinline__ bool wait(const Window& window, Epoch epoch) {
      const Flag flag = flag_of(epoch);
      return wait_for_flags<kDispatch>(
          window, epoch, [&] { return load(), rows.has(flag); },
          [&] { return rows.has(flag) ? kNoneLate : lane_index(); });
    }
  };

  __device__ __forceinline__ uint32_t flagged_inbox(int source) const {
    return params.cells.inbox(slot_of(epoch), source, params.window.ranks);
  }

  __device__ __forceinline__ uint32_t stamped_rows(int source, uint32_t local_expert) const {
    const Window& window = params.window;
    return list.has(source)
               ? advance<uint32_t>(window.base, window.inbox(slot_of(epoch), source))[local_expert]
               : 0;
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

  template <bool kMixed>
  __device__ __forceinline__ bool copy_stamped_rows(uint32_t entries) const {
    const int items = entries * params.split.pieces.value;
#pragma unroll 1
    for (int item = warp_items.first; item < items; item += warp_items.step)
      if (!copy_stamped_piece<kMixed>(params.split.pieces.quotient(item),
                                      params.split.pieces.remainder(item)))
        return false;
    return true;
  }

  template <bool kMixed>
  __device__ __forceinline__ bool copy_stamped_piece(uint32_t index, uint32_t piece) const {
    const Window& window = params.window;
    const Shape& shape = params.shape;
    const uint32_t source = list.source_of(index, window.ranks);
    if (kMixed && list.has_flags(source)) return true;
    const Lines inbox = window.inbox(slot_of(epoch), source);
    const uint32_t position = index - list.starts[source];
    const Listed entry = advance<Listed>(window.base, inbox + shape.entries_offset)[position];

    uint32_t earlier_rows;
    if constexpr (kMixed) {
      RowCount<true> count(*this, source, entry.local_expert());
      if (!count.wait(window, epoch)) return false;
      earlier_rows = count.rows.value();
    } else {
      earlier_rows = lane_index() < source ? stamped_rows(lane_index(), entry.local_expert()) : 0;
    }
    const Lines place = kPlain ? shape.rows_offset + entry.token() * shape.row_size
                               : list.rows_offsets[source] + entry.row() * shape.row_size;
    const char* row = advance(window.base, inbox + place);
    RowPiece<Vector> values;
    values.load(row, params.split, piece);
    const uint32_t* const row_scales = reinterpret_cast<const uint32_t*>(row + shape.scales_offset);
    uint32_t word = piece * kWarpSize + lane_index();
    const uint32_t first_scale = word < shape.scale_words ? row_scales[word] : 0;
#pragma unroll 1
    for (int earlier = kWarpSize + lane_index(); !kMixed && earlier < source; earlier += kWarpSize)
      earlier_rows += stamped_rows(earlier, entry.local_expert());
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

  template <bool kMixed>
  __device__ __forceinline__ bool copy_flagged_rows(FlaggedEntries entries) const {
    const Divisor& pieces = params.flagged_split.pieces;
    const int items = entries.count() * pieces.value;
#pragma unroll 1
    for (int item = warp_items.first; item < items; item += warp_items.step) {
      const auto [source, position] = entries.find(pieces.quotient(item));
      const uint32_t index = kMixed ? list.starts[source] + position : pieces.quotient(item);
      if (!copy_flagged_piece<kMixed>(source, position, index, pieces.remainder(item))) return false;
    }
    return true;
  }

  template <bool kMixed>
  __device__ __forceinline__ bool copy_flagged_piece(int source, uint32_t position, uint32_t index,
                                                     uint32_t piece) const {
    const Window& window = params.window;
    const CellLayout& cells = params.cells;
    const Flag flag = flag_of(epoch);
    const uint32_t inbox = flagged_inbox(source);
    Listed entry;
    if (!wait_for_value(window, epoch, source, cells.entry<Listed>(inbox, position), entry)) return false;

    RowCount<kMixed> count(*this, source, entry.local_expert());
    FlaggedPiece row(cells, cells.row(inbox, entry.token()), params.flagged_split, piece,
                     params.shape.scale_words, flag);
    const auto poll = [&] { return count.load(), row.load(), count.rows.has(flag) & row.has(flag); };
    const auto late_peer = [&] {
      return !count.rows.has(flag) ? lane_index() : row.has(flag) ? kNoneLate : source;
    };
    if (!wait_for_flags<kDispatch>(window, epoch, poll, late_peer)) return false;

    const uint32_t expert_row = __reduce_add_sync(kAllLanes, count.rows.value()) + entry.place();
    uint32_t* const scales = scales_of(entry, expert_row);
    row.store(values_of(entry, expert_row), scales, params.scales.word_stride);
    if (piece == 0 && lane_index() == 0)
      record_route(index, entry, expert_row, source, entry.choice() | kInCells);
    return kPlain || row.copy_more_scales(window, epoch, source, scales, params.scales.word_stride);
  }

  // From the last warp back, where warps have the least to copy.
  template <typename Visit>
  __device__ __forceinline__ bool for_each_expert(Visit visit) const {
#pragma unroll 1
    for (int expert = warp_items.step - 1 - warp_items.first; expert < params.shape.local_experts;
         expert += warp_items.step)
      if (!visit(expert)) return false;
    return true;
  }

  template <bool kMixed>
  __device__ __forceinline__ bool count_rows() const {
    return for_each_expert([&](int expert) {
      RowCount<kMixed> count(*this, params.window.ranks, expert);
      if (!count.wait(params.window, epoch)) return false;
      return write_count(expert, write_ranges(expert, lane_index(), 0, count.rows.value())), true;
    });
  }

  // Each lane has a source, whose rows follow the `earlier` ones. Returns where the last lane's end.
  __device__ __forceinline__ int write_ranges(int expert, int source, int earlier, int rows) const {
    const int ranks = params.window.ranks, end = earlier + inclusive_sum(rows);
    if (source < ranks) params.handle.ranges[expert * ranks + source] = int64_t{end - rows} << 32 | rows;
    return __shfl_sync(kAllLanes, end, kWarpSize - 1);
  }

  __device__ __forceinline__ void write_count(int expert, int rows) const {
    if (lane_index() != 0) return;
    params.counts[expert] = rows;
    params.cumulative_counts.add(expert, rows);
  }
};

// Whether the kernels that leave out the rare steps serve this call.
inline bool is_plain(const DispatchRecv& params) {
  return params.shape.vector_bytes() == sizeof(uint4) && !params.handle.remote_routes &&
         !params.window.writer_region && !params.scales.tile_stride;
}

}  // namespace ll_ep::internode_ll

// Token-major dispatch: puts token t of rank r at row r * cap + t, unless it has landed there, and records
// the way back.
#pragma once

#include "internode_ll/receiving.cuh"

namespace ll_ep::internode_ll {

// In place of the vector that a row is copied by.
struct InPlace {};

// The token-major Layout of receive_entries(). Every token of a same-node source is an entry, whether or
// not its row came. In one kernel, the send cannot blank the picks of the rows that hold no token.
template <typename Vector, Sources kSources, bool kOneKernel = false>
struct ToRows {
  static constexpr bool kIsHeld = std::is_same_v<Vector, InPlace>;
  using Place = typename EntryList<kSources>::Place;

  const TokenRecv& params;
  const EntryList<kSources>& list;
  WarpItems warp_items;
  Epoch epoch;

  __device__ __forceinline__ bool copy_stamped_rows() const {
    return list.template for_each_piece<false>(warp_items, params.split.pieces,
                                               [&](Place place, uint32_t piece) {
                                                 copy_stamped_piece(place, piece);
                                                 return true;
                                               });
  }

  __device__ __forceinline__ bool copy_flagged_rows() const {
    return list.template for_each_piece<true>(
        warp_items, params.flagged_split.pieces,
        [&](Place place, uint32_t piece) { return copy_flagged_piece(place, piece); });
  }

  __device__ __forceinline__ bool finish() const {
    if (kOneKernel) blank_picks();
    return true;
  }

  template <typename OwnSend>
  __device__ __forceinline__ static void spoil(const TokenRecv& params, const OwnSend& own_send) {
    const Shape& shape = params.shape;
    // A hook that comes too late must spare the rows of the call that has taken its slot.
    const uint64_t rows = kIsHeld && !own_send.is_in_its_slot(own_send.epoch()) ? 0 : shape.expert_rows;
    const uint64_t picks = uint64_t{shape.expert_rows} * shape.topk.value;
#pragma unroll 1
    for (uint32_t index = lane_index(); kOneKernel && index < picks; index += kWarpSize)
      params.picks.write(index, -1, nan_weight());
    spoil_received(params.handle, [&](auto fill) {
      fill(params.values, rows * (shape.value_bytes / sizeof(uint32_t)));
      fill(params.scales, rows * shape.scale_words);
      fill(params.picks.weights, picks);
    });
  }

 private:
  // Once for each expert that some lane holds.
  __device__ __forceinline__ void count_token(int expert) const {
    const bool repeated = equal_lanes_below(expert);
    const Counters<int>& counts = params.cumulative_counts;
    if (expert >= 0 && !repeated)
      ptx::add_between_blocks(
          &counts.data[(expert - params.shape.experts.first_of(params.window.rank)) * counts.stride], 1);
  }

  // The warps of a token's first and last pieces write what goes with its row. Lane k holds pick k, and
  // `ours` has the lanes whose expert is on this rank.
  __device__ __forceinline__ void record_token(uint32_t source, uint32_t index, uint32_t return_row,
                                               Pick pick, unsigned ours, uint32_t piece,
                                               const RowSplit& split) const {
    const uint32_t topk = params.shape.topk.value, output_row = source * params.cap.value + pick.token;
    if (piece == 0 && lane_index() < topk)
      params.picks.write(output_row * topk + lane_index(), pick.expert, pick.weight);
    // Combine skips a route that is out of bounds.
    if (piece == 0 && lane_index() == 0)
      params.handle.routes[index] = {0, output_row, ours ? source : kMaxRanks, return_row};
    if (ours && piece + 1 == split.pieces.value && params.cumulative_counts.data) count_token(pick.expert);
  }

  __device__ __forceinline__ uint32_t first_choice(Pick pick, unsigned ours) const {
    return pick.token * params.shape.topk.value + __ffs(ours) - 1;
  }

  __device__ __forceinline__ void copy_stamped_piece(Place at, uint32_t piece) const {
    const auto [source, position, index] = at;
    const Window& window = params.window;
    const Shape& shape = params.shape;
    const uint32_t topk = shape.topk.value;
    const Lines inbox = window.inbox(slot_of(epoch), 0) + source * params.source_size;
    const Pick pick = advance<Pick>(window.base, inbox)[position * topk + min(lane_index(), topk - 1)];
    const unsigned ours = __ballot_sync(kAllLanes, pick.expert >= 0);

    const Lines rows = kSources == Sources::kPlain ? shape.rows_offset : list.rows_offset(source);
    const char* row = advance(window.base, inbox + rows + position * shape.row_size);
    RowPiece<Vector> values;
    if constexpr (!kIsHeld)
      if (ours) values.load(row, params.split, piece);
    record_token(source, index, window.return_row(first_choice(pick, ours), position), pick, ours, piece,
                 params.split);
    if constexpr (!kIsHeld) {
      if (!ours) return;
      const uint64_t output_row = source * params.cap.value + pick.token;
#pragma unroll 1
      for (uint32_t word = piece * kWarpSize + lane_index(); word < shape.scale_words;
           word += params.split.pieces.value * kWarpSize)
        params.scales[output_row * shape.scale_words + word] =
            reinterpret_cast<const uint32_t*>(row + shape.scales_offset)[word];
      values.store(params.values + output_row * shape.value_bytes);
    }
  }

  // The row is loaded before it is known to be coming, and is copied even if the caller reads it in the slot.
  __device__ __forceinline__ bool copy_flagged_piece(Place at, uint32_t piece) const {
    const int source = at.source;
    const uint32_t token = at.position;
    const Window& window = params.window;
    const Shape& shape = params.shape;
    const CellLayout& cells = params.cells;
    const Flag flag = flag_of(epoch);
    const uint32_t topk = shape.topk.value, inbox = cells.inbox(slot_of(epoch), source, window.ranks);
    FlaggedPiece row(cells, cells.row(inbox, token), params.flagged_split, piece, shape.scale_words, flag);
    Flagged<Pick> pick;
    unsigned ours;
    bool arrived;
    const auto poll = [&] {
      pick.load(cells.entry<Pick>(inbox, token * topk + min(lane_index(), topk - 1)));
      row.load();
      ours = __ballot_sync(kAllLanes, pick.value().expert >= 0);
      return arrived = pick.has(flag) & (row.has(flag) | !ours);
    };
    if (!wait_for_flags<kDispatch>(window, epoch, poll, [&] { return arrived ? kNoneLate : source; }))
      return false;

    const uint64_t output_row = source * params.cap.value + token;
    uint32_t* const scales = params.scales + output_row * shape.scale_words;
    if (ours) row.store(params.values + output_row * shape.value_bytes, scales, 1);
    record_token(source, at.index, first_choice(pick.value(), ours) | kInCells, pick.value(), ours, piece,
                 params.flagged_split);
    return !ours || row.copy_more_scales(window, epoch, source, scales, 1);
  }

  // A block's first warps have the least to copy.
  __device__ __forceinline__ void blank_picks() const {
    const Divisor& topk = params.shape.topk;
    const uint32_t picks = params.shape.expert_rows * topk.value;
#pragma unroll 1
    for (uint32_t first = (uniform_warp_index() * gridDim.x + blockIdx.x) * kWarpSize; first < picks;
         first += gridDim.x * blockDim.x) {
      const uint32_t index = min(first + lane_index(), picks - 1), row = topk.quotient(index);
      if (params.cap.remainder(row) >= list.entries_of(params.cap.quotient(row)) &&
          first + lane_index() < picks)
        params.picks.write(index, -1, 0.0f);
    }
  }
};

}  // namespace ll_ep::internode_ll

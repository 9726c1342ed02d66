// A dispatch's rows in cells, in either layout.
#pragma once

#include "common/row_split.h"
#include "internode_ll/flags.cuh"

namespace ll_ep::internode_ll {

constexpr int kFlaggedVectorsPerLane = 2;

__device__ __forceinline__ uint32_t own_inbox(const Window& window, const CellLayout& cells,
                                              const Send& send) {
  return cells.inbox(slot_of(send.epoch), window.rank, window.ranks);
}

// Writes a part of a token's row to the ranks of its experts. The part's for_each_value() visits each of the
// lane's values with its place in the row.
template <typename Params, typename Part>
__device__ __forceinline__ void put_part(const Params& params, const Send& send, Targets targets,
                                         const Part& part, uint32_t token) {
  const CellLayout& cells = params.cells;
  const uint32_t row = cells.row(own_inbox(params.window, cells, send), token);
  const Flag flag = flag_of(send.epoch);
  targets.for_each(send, [&](PeerOffset target) {
    part.for_each_value(params.shape.hidden, cells.scales_offset, [&](uint32_t place, const auto& value) {
      put_cells(target, cells.first + (row + place), value, flag);
    });
  });
}

// The block that announces an NVFP4 dispatch posts its global scale. The receive looks for this rank's own in
// the mailbox.
template <Delivery kDelivery>
__device__ __forceinline__ void send_global_scale(const Window& window, const CellLayout& cells,
                                                  const Send& send, const float* given) {
  const SendToPeer to = to_own_peer(window, send);
  if (!to.is_live) return;
  const uint32_t scale = __float_as_uint(given ? *given : 1.0f);
  const auto protocol = to.protocol(window);
  protocol.link.signal(threadIdx.x, &protocol.from(window.rank, kDispatch).global_scales[slot_of(to.epoch)],
                       scale);
  if constexpr (kDelivery != Delivery::kStamps)
    put_cells(to.offset, cells.global_scale(own_inbox(window, cells, send)), scale, flag_of(to.epoch));
}

// One piece of a row, with a word of its scales for each lane. Its split has kFlaggedVectorsPerLane.
class FlaggedPiece {
 public:
  __device__ __forceinline__ FlaggedPiece(const CellLayout& cells, uint32_t row, const RowSplit& split,
                                          int piece, uint32_t scale_words, Flag flag)
      : first_(piece * split.vectors_per_piece + lane_index()),
        span_(min(split.vectors, (piece + 1) * split.vectors_per_piece) - first_),
        word_(piece * kWarpSize + lane_index()),
        scale_words_(scale_words),
        word_step_(split.pieces.value * kWarpSize),
        values_(cells.first + (row + cell_of_vector(first_))),
        scales_(cells.first + (row + cells.scales_offset + word_)),
        scale_(0, flag) {}

  __device__ __forceinline__ void load() {
#pragma unroll
    for (int i = 0; i < kFlaggedVectorsPerLane; ++i)
      if (i * kWarpSize < span_) held_[i].load(values_ + i * kCellsPerRun);
    if (word_ < scale_words_) scale_.load(scales_);
  }

  __device__ __forceinline__ bool has(Flag flag) const {
    bool arrived = scale_.has(flag);
#pragma unroll
    for (int i = 0; i < kFlaggedVectorsPerLane; ++i) arrived &= (i * kWarpSize >= span_) | held_[i].has(flag);
    return arrived;
  }

  __device__ __forceinline__ void store(char* row, uint32_t* scales, uint32_t word_stride) const {
    uint4* const target = ptx::pinned(reinterpret_cast<uint4*>(row) + first_);
#pragma unroll
    for (int i = 0; i < kFlaggedVectorsPerLane; ++i)
      if (i * kWarpSize < span_) target[i * kWarpSize] = held_[i].value();
    if (word_ < scale_words_) scales[uint64_t{word_} * word_stride] = scale_.value();
  }

  // For rows with more words of scales than their pieces have lanes. False if one never arrives.
  __device__ __forceinline__ bool copy_more_scales(const Window& window, Epoch epoch, int source,
                                                   uint32_t* scales, uint32_t word_stride) const {
#pragma unroll 1
    for (uint32_t skip = word_step_; LL_EP_UNLIKELY(word_ - lane_index() + skip < scale_words_);
         skip += word_step_) {
      const bool exists = word_ + skip < scale_words_;
      uint32_t scale;
      if (!wait_for_value(window, epoch, source, scales_ + skip, scale, exists)) return false;
      if (exists) scales[uint64_t{word_ + skip} * word_stride] = scale;
    }
    return true;
  }

 private:
  unsigned first_;
  int span_;
  uint32_t word_, scale_words_, word_step_;
  Cell *values_, *scales_;
  Flagged<uint4> held_[kFlaggedVectorsPerLane];
  Flagged<uint32_t> scale_;
};

}  // namespace ll_ep::internode_ll

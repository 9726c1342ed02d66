// What a compact receive writes for the call as a whole: its counts and blanks, or else NaN.
#pragma once

#include "internode_ll/compact_index.cuh"
#include "internode_ll/receiving.cuh"

namespace ll_ep::internode_ll {

constexpr int kMetadataHead = 2;  // The columns before a token's expanded rows.

__device__ __forceinline__ char* values_of(const CompactRecv& params, uint64_t row) {
  return params.out.values + row * params.shape.value_bytes;
}
__device__ __forceinline__ uint32_t* scales_of(const CompactRecv& params, uint64_t row) {
  return params.out.scales + row * params.scale_row_stride;
}

// A whole warp calls it.
__device__ __forceinline__ uint32_t routes_before(const CompactRecv& params, const CompactIndex& index,
                                                  uint32_t entry) {
  return params.shape.returns_per_expert ? index.choices_before(entry) : index.tokens_before(entry);
}

// A block's first warps have the least to copy, and each of them takes other duties.
template <Sources kSources>
class CompactTotals {
 public:
  static constexpr int kWarps = 8;

  __device__ __forceinline__ CompactTotals(const CompactRecv& params, const EntryList<kSources>& list)
      : params_(params), out_(params.out), shape_(params.shape), list_(list), index_(params) {}

  __device__ __forceinline__ void write(Epoch epoch) const {
    const int warp = uniform_warp_index();
    if (warp >= kWarps) return;
    if (warp == kCountingWarp && blockIdx.x == gridDim.x - 1) write_counts();
    if (warp == kClosingWarp) close(epoch);
    if (warp >= kFirstBlankingWarp)
      blank((warp - kFirstBlankingWarp) * gridDim.x + blockIdx.x, kBlankingWarps * gridDim.x);
  }

 private:
  static constexpr int kClosingWarp = 0, kCountingWarp = 1, kFirstBlankingWarp = 2;
  static constexpr int kBlankingWarps = kWarps - kFirstBlankingWarp;

  __device__ __forceinline__ void write_counts() const {
    uint32_t earlier = 0;
#pragma unroll 1
    for (int first = 0; first < params_.local_experts; first += kWarpSize) {
      const int expert = min(first + lane_index(), params_.local_experts - 1);
      const uint32_t rows = index_.rows_of(expert), padded = index_.padded_rows_of(expert);
      const uint32_t end = earlier + inclusive_sum(padded);
      earlier = __shfl_sync(kAllLanes, end, kWarpSize - 1);
      if (expert != first + lane_index()) continue;
      out_.counts[expert] = rows;
      out_.expert_ends[expert] = params_.is_expanded ? end - padded + rows : end;
      params_.cumulative_counts.add(expert, rows);
    }
  }

  // As close_receive(), with a block for each source.
  __device__ __forceinline__ void close(Epoch epoch) const {
    const Handle& handle = params_.handle;
    const int ranks = params_.window.ranks;
    mark_drained<kDispatch>(params_.window, epoch);
#pragma unroll 1
    for (int source = blockIdx.x; source < ranks; source += gridDim.x) {
      const uint32_t start = list_.start_of(source), end = start + list_.entries_of(source);
      const uint32_t tokens = index_.tokens_before(end);
      const uint32_t routes = shape_.returns_per_expert ? index_.choices_before(end) : tokens;
      const bool is_all_in_cells = list_.any_has_flags() && !list_.any_has_stamps();
      if (lane_index() == 0) out_.rank_ends[source] = tokens;
      if (lane_index() == 0 && source == ranks - 1)
        *handle.route_count() = routes | (is_all_in_cells ? kInCells : 0);
      if (kSources == Sources::kPlain || !handle.remote_routes) continue;
      const uint32_t first = routes_before(params_, index_, start);
      if (lane_index() == 0)
        handle.remote_routes[source].first = first, handle.remote_routes[source].count = routes - first;
    }
  }

  // Half of the warps take the tokens that have not come, and half the padding.
  __device__ __forceinline__ void blank(int warp, int warps) const {
    if (!params_.is_expanded) return blank_spare_tokens(warp, warps);
    warps /= 2;
    warp < warps ? blank_spare_tokens(warp, warps) : blank_padding(warp - warps, warps);
  }

  __device__ __forceinline__ void blank_spare_tokens(int warp, int warps) const {
    const uint32_t received = index_.tokens_before(list_.count()), topk = shape_.topk.value;
    const uint32_t thread = warp * kWarpSize + lane_index(), threads = warps * kWarpSize;
#pragma unroll 1
    for (uint32_t choice = received * topk + thread; choice < shape_.expert_rows * topk; choice += threads) {
      out_.choice_rows[choice] = -1;
      if (!params_.is_expanded) out_.picks.write(choice, -1, 0.0f);
    }
    const uint32_t columns = kMetadataHead + topk;
    fill_with_nan(out_.metadata + received * columns, (shape_.expert_rows - received) * columns, thread,
                  threads);
  }

  // The weights always, and the rows only if the caller asks: they may be many times those that came.
  __device__ __forceinline__ void blank_padding(int warp, int warps) const {
    const int experts = params_.local_experts, most_padding = params_.alignment.value - 1;
    const uint32_t used = index_.start_of(experts);
    fill_with_nan(out_.picks.weights + used, params_.rows - used, warp * kWarpSize + lane_index(),
                  warps * kWarpSize, 0);
    const int items = experts * (params_.zeroes_padding ? most_padding : min(most_padding, 1));
#pragma unroll 1
    for (int item = warp; item < items; item += warps) {
      const uint32_t expert = item % experts, place = item / experts, rows = index_.rows_of(expert);
      const uint32_t first = index_.start_of(expert) + rows, padding = index_.padded_rows_of(expert) - rows;
      if (place == 0) fill_with_nan(out_.picks.weights + first, padding, lane_index(), kWarpSize, 0);
      if (params_.zeroes_padding && place < padding) zero_row(first + place);
    }
  }

  __device__ __forceinline__ void zero_row(uint32_t row) const {
    fill_with_nan(values_of(params_, row), shape_.value_bytes / sizeof(uint32_t), lane_index(), kWarpSize, 0);
#pragma unroll 1
    for (uint32_t word = lane_index(); word < shape_.scale_words; word += kWarpSize)
      scales_of(params_, row)[uint64_t{word} * params_.scale_word_stride] = 0;
  }

  const CompactRecv& params_;
  const CompactRows& out_;
  const Shape& shape_;
  const EntryList<kSources>& list_;
  const CompactIndex index_;
};

// No token shows, and the combine is NaN.
__device__ __forceinline__ void spoil_compact_rows(const CompactRecv& params) {
  const Shape& shape = params.shape;
  const CompactRows& out = params.out;
  const uint64_t choices = uint64_t{shape.expert_rows} * shape.topk.value;
  const uint64_t last_scale = uint64_t{params.rows - 1} * params.scale_row_stride +
                              uint64_t{shape.scale_words - 1} * params.scale_word_stride;
  spoil_received(params.handle, [&](auto fill) {
    fill(out.values, uint64_t{params.rows} * (shape.value_bytes / sizeof(uint32_t)));
    fill(out.scales, shape.scale_words ? last_scale + 1 : 0);
    fill(out.picks.weights, params.is_expanded ? params.rows : choices);
    fill(out.picks.ids, params.is_expanded ? 0 : choices << out.picks.wide_ids);
    fill(out.choice_rows, choices);
    fill(out.metadata, choices + kMetadataHead * shape.expert_rows);
    fill(out.rank_ends, params.window.ranks, 0);
    fill(out.expert_ends, params.local_experts, 0);
    fill(out.counts, params.local_experts, 0);
  });
}

}  // namespace ll_ep::internode_ll

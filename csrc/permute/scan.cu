// Finds each choice's row. Each block has a run of tokens: count_choices counts them by expert, and
// assign_rows turns all blocks' counts into rows. No result depends on the order of atomics.
#include "common/block_sum.cuh"
#include "permute/kernels.h"

namespace ll_ep::permute {

constexpr int kMaxMaskWords = 4;
constexpr int kWordBits = 32;

__device__ __forceinline__ int64_t load_id(const Scan& params, int choice) {
  return params.wide_ids ? static_cast<const int64_t*>(params.ids)[choice]
                         : static_cast<const int*>(params.ids)[choice];
}

__device__ __forceinline__ int* scratch_of(const Scan& params, int block) {
  return params.scratch + block * (params.map.experts + 1);
}

// For each expert, a bit for each token of a tile that chose it. A repeated expert sets the same bit.
class Tile {
 public:
  __device__ __forceinline__ Tile(const Scan& params, uint32_t* masks) : params_(params), masks_(masks) {
    for (int word = threadIdx.x; word < params.mask_words * params.map.experts; word += kMaxThreads)
      masks[word] = 0;
    __syncthreads();
  }

  // Takes the block's tokens tile by tile. Calls `visit(choice, id, earlier)` for each choice, where
  // `earlier` is `next[id]` plus the tile's earlier tokens with that id, or kNoRow for no expert. Then
  // adds the tile's counts to `next`.
  template <typename Visit>
  __device__ __forceinline__ void walk(int* next, Visit visit) {
    const Map& map = params_.map;
    const int tile_tokens = params_.mask_words * kWordBits;
    const int begin = blockIdx.x * params_.tokens_per_block;
    const int end = min(map.tokens, begin + params_.tokens_per_block);
    for (int first_token = begin; first_token < end; first_token += tile_tokens) {
      const int first = first_token * map.topk;
      const int choices = min(tile_tokens, end - first_token) * map.topk;
      for (int index = threadIdx.x; index < choices; index += kMaxThreads)
        if (const int64_t id = load_id(params_, first + index); is_expert(id)) mark(id, index / map.topk);
      __syncthreads();
      for (int index = threadIdx.x; index < choices; index += kMaxThreads) {
        const int64_t id = load_id(params_, first + index);
        visit(first + index, id, is_expert(id) ? next[id] + marked_before(id, index / map.topk) : kNoRow);
      }
      __syncthreads();
      for (int expert = threadIdx.x; expert < map.experts; expert += kMaxThreads)
        next[expert] += count_and_clear(expert);
      __syncthreads();
    }
  }

 private:
  __device__ __forceinline__ bool is_expert(int64_t id) const { return 0 <= id && id < params_.map.experts; }

  __device__ __forceinline__ uint32_t& mask(int expert, int word) const {
    return masks_[word * params_.map.experts + expert];
  }

  __device__ __forceinline__ void mark(int expert, int token) {
    atomicOr(&mask(expert, token / kWordBits), 1u << token % kWordBits);
  }

  __device__ __forceinline__ int marked_before(int expert, int token) const {
    int count = __popc(mask(expert, token / kWordBits) & ((1u << token % kWordBits) - 1));
    for (int word = 0; word < token / kWordBits; ++word) count += __popc(mask(expert, word));
    return count;
  }

  __device__ __forceinline__ int count_and_clear(int expert) {
    int count = 0;
    for (int word = 0; word < params_.mask_words; ++word) {
      count += __popc(mask(expert, word));
      mask(expert, word) = 0;
    }
    return count;
  }

  const Scan& params_;
  uint32_t* masks_;
};

__global__ void __launch_bounds__(kMaxThreads, 1) count_choices(const __grid_constant__ Scan params) {
  __shared__ uint32_t masks[kMaxExperts];
  __shared__ int counts[kMaxExperts + 1];
  const int experts = params.map.experts;
  int& first_bad_choice = counts[experts];

  for (int entry = threadIdx.x; entry <= experts; entry += kMaxThreads)
    counts[entry] = entry < experts ? 0 : kNoBadChoice;
  Tile(params, masks).walk(counts, [&](int choice, int64_t id, int) {
    if (id < -1 || id >= experts) atomicMin(&first_bad_choice, choice);
  });
  for (int entry = threadIdx.x; entry <= experts; entry += kMaxThreads)
    scratch_of(params, blockIdx.x)[entry] = counts[entry];
}

// Sets each expert's first row for this block, and returns the rows needed. Block 0 stores the counts and
// offsets, cut to the rows that exist so that a GEMM that trusts them stays in bounds.
__device__ __forceinline__ int lay_out_experts(const Scan& params, int* first_rows) {
  const Map& map = params.map;
  int rows = 0;
  for (int first = 0; first < map.experts; first += kMaxThreads) {
    const int expert = first + threadIdx.x;
    int count = 0, in_earlier_blocks = 0;
    if (expert < map.experts) {
#pragma unroll 16
      for (int block = 0; block < gridDim.x; ++block) {
        const int in_block = scratch_of(params, block)[expert];
        count += in_block;
        if (block < blockIdx.x) in_earlier_blocks += in_block;
      }
    }
    const BlockSum padded = block_sum(ceil_div(count, map.alignment) * map.alignment);
    const int offset = rows + padded.before;
    rows += padded.total;
    if (expert >= map.experts) continue;
    first_rows[expert] = offset + in_earlier_blocks;
    if (blockIdx.x == 0) {
      map.offsets[expert] = min(offset, map.num_rows);
      map.counts[expert] = max(0, min(count, map.num_rows - offset));
    }
  }
  return rows;
}

// By one warp.
__device__ __forceinline__ void write_report(const Scan& params, int rows_needed) {
  int bad = kNoBadChoice;
  for (int block = lane_index(); block < gridDim.x; block += kWarpSize)
    bad = min(bad, scratch_of(params, block)[params.map.experts]);
  bad = __reduce_min_sync(kAllLanes, bad);
  if (lane_index() != 0) return;
  params.map.offsets[params.map.experts] = min(rows_needed, params.map.num_rows);
  *params.report = bad == kNoBadChoice ? ScanReport{rows_needed, -1, 0}
                                       : ScanReport{rows_needed, bad, load_id(params, bad)};
}

__global__ void __launch_bounds__(kMaxThreads, 1) assign_rows(const __grid_constant__ Scan params) {
  __shared__ uint32_t masks[kMaxExperts];
  __shared__ int next_rows[kMaxExperts];

  const int rows_needed = lay_out_experts(params, next_rows);
  Tile(params, masks).walk(next_rows, [&](int choice, int64_t id, int row) {
    const bool exists = row != kNoRow && row < params.map.num_rows;
    params.plain_rows[choice] = exists ? row : kNoRow;
    params.map.rows[choice] = exists ? row : id == -1 ? kNoRow : kLostRow;
  });
  if (blockIdx.x == 0 && warp_index() == 0) write_report(params, rows_needed);
}

void launch_scan(const Launcher& launcher, Scan params) {
  params.mask_words = std::min(kMaxMaskWords, kMaxExperts / params.map.experts);
  const int tile_tokens = params.mask_words * kWordBits;
  const int tiles = std::max(1, ceil_div(params.map.tokens, tile_tokens));
  const int tiles_per_block = ceil_div(tiles, std::min(launcher.max_sms, kMaxScanBlocks));
  params.tokens_per_block = tiles_per_block * tile_tokens;
  Grid grid(0, 1, Grid::kMaxWarps);
  grid.blocks = ceil_div(tiles, tiles_per_block);
  launcher.launch(count_choices, grid, params);
  launcher.launch(assign_rows, grid, params);
}

}  // namespace ll_ep::permute

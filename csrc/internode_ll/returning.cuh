// What combine's two sends share: where a route's row goes, and in which format.
#pragma once

#include "common/nan_fill.cuh"
#include "internode_ll/combine_formats.cuh"
#include "internode_ll/flags.cuh"
#include "internode_ll/kernels.h"
#include "internode_ll/returned_rows.cuh"

namespace ll_ep::internode_ll {

// In place of a format, for rows that travel as they are.
struct Unchanged {};

// Such rows need no work on their way.
template <typename Encoded, typename Rows>
constexpr bool kIsPlain = std::is_same_v<Encoded, Unchanged> && std::is_same_v<Rows, SingleRow>;

// A sum keeps several rows' loads in flight, which takes more registers yet.
constexpr int kSummingWarps = 16;

constexpr int warps_to_ready(bool is_weighted) { return is_weighted ? kSummingWarps : kRoomyWarps; }

template <typename Rows>
constexpr int kWarpsToReady = warps_to_ready(std::is_same_v<Rows, WeightedSum>);

template <typename Encoded, typename Piece>
__device__ __forceinline__ void return_in_cells(const CombineSend& params, const Send& send,
                                                const Route& route, Piece& piece) {
  const CellLayout& cells = params.cells;
  const uint32_t number =
      cells.returned_row(route.return_row & ~kInCells, params.shape.topk, params.window.rank);
  if (!send.is_live(route.rank) || uint64_t{number + 1} * cells.row_size > cells.combine_slot_size) return;
  const uint32_t place = cells.combine_slot(slot_of(send.epoch)) + number * cells.row_size;
  Cell* const row = ptx::pinned(send.offsets[route.rank].from(cells.first + place) + 2 * lane_index());
  const Flag flag = flag_of(send.epoch);
  piece.for_each([&](uint4 values, unsigned vector, bool exists) {
    Cell* const run = row + vector / kWarpSize * kCellsPerRun;
    if constexpr (std::is_same_v<Encoded, Unchanged>) {
      if (exists) Flagged<uint4>(values, flag).store(run);
    } else {
      const Encoded encoded = Encoded::encode({values.x, values.y, values.z, values.w});
      if (exists) Flagged<Encoded>(encoded, flag).store(run);
    }
  });
}

template <typename Encoded, typename Rows>
__device__ __forceinline__ void return_stamped(const CombineSend& params, const Send& send,
                                               const Route& route, typename Rows::Piece& piece) {
  const Window& window = params.window;
  const bool is_live = send.is_live(route.rank);
  const Lines place =
      window.combine_rows(slot_of(send.epoch), window.rank) + route.return_row * params.shape.row_size;
  if (!is_live) return;
  char* const row = send.on(window, route.rank, place);
  if constexpr (std::is_same_v<Encoded, Unchanged>) {
    piece.store(row);
  } else {
    piece.for_each([&](uint4 values, unsigned vector, bool exists) {
      const Encoded encoded = Encoded::encode({values.x, values.y, values.z, values.w});
      if (exists) encoded.store(row, vector, params.shape.hidden);
    });
  }
}

// The way that this rank's own rows take is the likely one.
template <typename Encoded, typename Rows, bool kOwnFlags = false>
__device__ __forceinline__ void return_piece(const CombineSend& params, const Send& send, const Route& route,
                                             typename Rows::Piece& piece) {
  const auto take = [&](bool in_cells) {
    if (!in_cells) return_stamped<Encoded, Rows>(params, send, route, piece);
    if (in_cells && kHasFlags) return_in_cells<Encoded>(params, send, route, piece);
  };
  // Of two sides, ptxas puts first the one that it is told is the rarer. That one then needs no jump.
  if (LL_EP_UNLIKELY(bool(route.return_row & kInCells) == kOwnFlags)) {
    take(kOwnFlags);
  } else {
    take(!kOwnFlags);
  }
}

// Until its hook has run, a combine's result is NaN. The last blocks have the least else to do.
__device__ __forceinline__ void spoil_pending_sums(const CombineSend& params) {
  const int warp = warp_index() - peer_warps(params.window);
  const int blocks = params.working_blocks;
  if (!params.pending_vectors || warp < 0 || blockIdx.x >= blocks) return;
  const uint32_t step = (warps_per_block() - peer_warps(params.window)) * blocks * kWarpSize;
#pragma unroll 1
  for (uint32_t vector = ((warp + 1) * blocks - 1 - blockIdx.x) * kWarpSize + lane_index();
       vector < params.pending_vectors; vector += step)
    params.pending_sums[vector] = {kNanBits, kNanBits, kNanBits, kNanBits};
}

inline void complete(CombineSend& params, int vectors_per_lane = RowSplit::kVectorsPerLane) {
  params.split = RowSplit(params.shape.hidden / kBf16PerVector, vectors_per_lane);
  params.max_rows = params.window.combine_rows_size() / params.shape.row_size;
}

// `choose` takes a value of the format's type, and one of the rows'.
template <typename Choose>
auto by_combine_kind(Format format, bool is_weighted, Choose choose) {
  const auto by_rows = [&](auto encoded) {
    return is_weighted ? choose(encoded, WeightedSum{}) : choose(encoded, SingleRow{});
  };
  if (format == Format::kFp8) return by_rows(Fp8Vector{});
  return format == Format::kLogfmt ? by_rows(LogfmtVector{}) : by_rows(Unchanged{});
}

template <typename KernelFor>
void preload_each_combine_kind(KernelFor kernel_for) {
  for (const Format format : {Format::kBf16, Format::kFp8, Format::kLogfmt})
    for (const bool is_weighted : {false, true}) preload(kernel_for(format, is_weighted));
}

}  // namespace ll_ep::internode_ll

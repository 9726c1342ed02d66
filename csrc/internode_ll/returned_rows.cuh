// What combine's sends return for a route: its row of the experts' output, or its share of a weighted sum. A
// warp calls fetch() with the route's index, then open(), and then load() for any piece.
#pragma once

#include "common/formats.cuh"
#include "common/row_piece.cuh"
#include "internode_ll/parameters.h"

namespace ll_ep::internode_ll {

__device__ __forceinline__ bool is_in_bounds(const CombineSend& params, const Route& route) {
  return ExpertRows::contains(params.shape, route) & (route.rank < params.window.ranks) &
         ((route.return_row & ~kInCells) < params.max_rows);
}

class SingleRow {
 public:
  using Piece = RowPiece<uint4>;

  __device__ __forceinline__ void fetch(const CombineSend& params, uint32_t index) {
    route_ = params.handle.routes[index + threadIdx.y];  // See load_epoch().
  }

  // False if the route has no row to return.
  __device__ __forceinline__ bool open(const CombineSend& params) const {
    return is_in_bounds(params, route_);
  }

  __device__ __forceinline__ Route route() const { return route_; }

  template <typename Test>
  __device__ __forceinline__ bool holds_for_each_route(Test test) const {
    return test(route_);
  }

  __device__ __forceinline__ bool load(const CombineSend& params, int number, Piece& piece) const {
    piece.load(params.x.row(route_), params.split, number);
    return true;
  }

 private:
  Route route_;
};

// Some runs of 32 vectors, each summed over the rows that the warp's lanes name.
template <typename Pair>
class SummedPiece {
 public:
  // The sum has `terms` terms. Their rows and weights are those of the lanes from `first_lane` on.
  __device__ __forceinline__ void load(const uint4* row, float weight, int first_lane, int terms,
                                       int first_run, int end_run, int row_vectors) {
    row_ = row, weight_ = weight, first_lane_ = first_lane, end_lane_ = first_lane + terms;
    first_run_ = first_run, end_run_ = end_run, row_vectors_ = row_vectors;
    load_from({first_run, first_lane});
  }

  // As RowPiece's.
  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) {
    float2 sums[kPairs] = {};
#pragma unroll 1
    for (Place at{first_run_, first_lane_};; load_from(at)) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float weight = __shfl_sync(kAllLanes, weight_, at.lane);
        const uint32_t pairs[kPairs] = {held_[i].x, held_[i].y, held_[i].z, held_[i].w};
#pragma unroll
        for (int j = 0; j < kPairs; ++j) sums[j] = add_product(sums[j], Pair::unpack(pairs[j]), weight);
        const int vector = at.run * kWarpSize + lane_index();
        if (!step(at)) continue;
        const uint4 rounded{Pair::pack(sums[0]), Pair::pack(sums[1]), Pair::pack(sums[2]),
                            Pair::pack(sums[3])};
        visit(vector < row_vectors_ ? rounded : uint4{}, vector, vector < row_vectors_);
        if (at.run == end_run_) return;
#pragma unroll
        for (float2& sum : sums) sum = {};
      }
    }
  }

  __device__ __forceinline__ void store(char* row) {
    for_each([&](uint4 values, int vector, bool exists) {
      if (exists) ptx::pinned(reinterpret_cast<uint4*>(row))[vector] = values;
    });
  }

 private:
  static constexpr int kInFlight = 8, kPairs = kBf16PerVector / 2;

  struct Place {
    int run, lane;
  };

  // True if that ends a run.
  __device__ __forceinline__ bool step(Place& at) const {
    if (++at.lane < end_lane_) return false;
    at = {at.run + 1, first_lane_};
    return true;
  }

  __device__ __forceinline__ void load_from(Place at) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, step(at)) {
      const auto row = __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(row_), at.lane);
      const int vector = at.run * kWarpSize + lane_index();
      if (at.run < end_run_ && vector < row_vectors_)
        held_[i] = ptx::load_streaming(reinterpret_cast<const uint4*>(row) + vector);
    }
  }

  const uint4* row_;
  float weight_;
  int first_lane_, end_lane_, first_run_, end_run_, row_vectors_;
  uint4 held_[kInFlight];
};

// A token's routes on this rank lie together, in top-k order, and share the columns of its sum among them. So
// each has as much to load as a single row has.
class WeightedSum {
 public:
  using Piece = SummedPiece<Bf16Pair>;

  // The lanes take the routes on either side, so that no load waits to learn where the token's begin.
  __device__ __forceinline__ void fetch(const CombineSend& params, uint32_t index) {
    index_ = index;
    const int reach = params.shape.topk.value - 1;
    load_route(params, static_cast<int>(index) + min(max(lane_index() - kOwnLane, -reach), reach));
  }

  // This follows fetch(), once the route is known to exist. False if it has nothing to return.
  __device__ __forceinline__ bool open(const CombineSend& params) {
    terms_ = min(__shfl_sync(kAllLanes, int{summand_.terms}, kOwnLane), kMaxTopk);
    place_ = __shfl_sync(kAllLanes, int{summand_.place}, kOwnLane);
    first_lane_ = kOwnLane - place_;
    if (LL_EP_UNLIKELY(terms_ > kOwnLane + 1)) {
      first_lane_ = 0;
      load_route(params, static_cast<int>(index_) - place_ + lane_index());
    }
    const bool is_term = lane_index() >= first_lane_ && lane_index() < first_lane_ + terms_;
    return __all_sync(kAllLanes, place_ < terms_ && (!is_term || is_in_bounds(params, route_)));
  }

  __device__ __forceinline__ Route route() const { return route_of(first_lane_); }

  template <typename Test>
  __device__ __forceinline__ bool holds_for_each_route(Test test) const {
#pragma unroll 1
    for (int term = 0; term < terms_; ++term)
      if (!test(route_of(first_lane_ + term))) return false;
    return true;
  }

  // False if this piece has no columns.
  __device__ __forceinline__ bool load(const CombineSend& params, int number, Piece& piece) const {
    const unsigned runs = ceil_div(params.split.vectors, kWarpSize), pieces = params.split.pieces.value;
    const unsigned share = place_ * pieces + number, shares = terms_ * pieces;
    const int first = share * runs / shares, end = (share + 1) * runs / shares;
    if (first == end) return false;
    piece.load(params.x.row(route_), summand_.weight, first_lane_, terms_, first, end, params.split.vectors);
    return true;
  }

 private:
  static constexpr int kOwnLane = kWarpSize / 2 - 1;

  __device__ __forceinline__ void load_route(const CombineSend& params, int index) {
    const int ours = min(max(index, 0), static_cast<int>(params.shape.max_routes) - 1);
    route_ = params.handle.routes[ours];
    summand_ = params.handle.summands[ours];
  }

  __device__ __forceinline__ Route route_of(int lane) const {
    const auto of = [=](uint32_t word) { return __shfl_sync(kAllLanes, word, lane); };
    return {of(route_.local_expert), of(route_.expert_row), of(route_.rank), of(route_.return_row)};
  }

  Route route_;
  Summand summand_;
  uint32_t index_;
  int terms_, place_, first_lane_;
};

}  // namespace ll_ep::internode_ll

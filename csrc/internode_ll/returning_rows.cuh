// Packs the rows that a combine returns to one remote peer, and sums or compresses them on the way.
#pragma once

#include "internode_ll/combine_formats.cuh"
#include "internode_ll/node_sums.cuh"
#include "internode_ll/returned_rows.cuh"

namespace ll_ep::internode_ll {

// A whole warp calls it. One copy serves all of a piece's vectors.
inline __device__ __noinline__ void store_compressed(Format format, unsigned hidden, Stretch stretch,
                                                     char* row, uint4 values, unsigned vector, bool exists) {
  const VectorPairs pairs = {values.x, values.y, values.z, values.w};
  const auto store = [&](const auto& encoded) {
    if (exists) encoded.store(row, vector, hidden, stretch);
  };
  format == Format::kFp8 ? store(Fp8Vector::encode(pairs)) : store(LogfmtVector::encode(pairs));
}

// Whose rows they are, and where they go.
enum class Returning { kOwn, kOwnToRoom, kNodeSums, kNone };

class ReturningRows {
 public:
  Lines size;

  __device__ __forceinline__ ReturningRows(const PutCombine& params, Epoch epoch, int peer, Returning what)
      : params_(params),
        shape_(params.shape),
        handle_(params.wait.handle),
        epoch_(epoch),
        peer_(peer),
        what_(what),
        remote_(handle_.remote_routes[peer]),
        row_size_(what == Returning::kOwnToRoom ? params.wait.sums.row_size : params.row_size),
        is_whole_(what != Returning::kNone && shape_.is_whole(*handle_.receipt)) {
    // A dispatch that was not received whole leaves these unwritten. They must not turn into stray writes.
    rows_ = !is_whole_                     ? 0
            : what == Returning::kNodeSums ? min(remote_.node_rows, params.wait.sums.cap)
                                           : own_rows();
    const uint64_t room = what == Returning::kOwnToRoom ? params.wait.sums.room_rows * row_size_.value
                                                        : params.wait.window.combine_rows_size();
    size = (uint64_t{first_row()} + rows_) * row_size_.value <= room ? rows_ * row_size_.value : 0;
  }

  // From the start of the room, or of the peer's rows from this rank.
  __device__ __forceinline__ Lines offset() const { return first_row() * row_size_.value; }

  __device__ __forceinline__ MessageHeader message_header() const {
    const Header header{shape_.combine_signature(is_whole_), static_cast<uint32_t>(*handle_.epoch)};
    return {header_words(epoch_, header), 0, 0, kNotSummed, what_ == Returning::kNodeSums};
  }

  // The whole block calls it.
  __device__ __forceinline__ void pack(const Stretch& stretch) const {
    const bool compresses = shape_.has_scales() && what_ != Returning::kOwnToRoom;
    stretch.for_each_piece(0, row_size_, params_.split.pieces, [&](int row, int piece, char* target) {
      const auto store = [&](uint4 values, unsigned vector, bool exists) {
        if (compresses)
          return store_compressed(shape_.format, shape_.hidden, stretch, target, values, vector, exists);
        if (exists) stretch.store(reinterpret_cast<uint4*>(target) + vector, values);
      };
      if (what_ != Returning::kNodeSums && !shape_.is_weighted) return copy(row, piece, store);
      const Terms terms = what_ == Returning::kNodeSums ? neighbours_rows(row) : experts_rows(row);
      if (!terms.count) return;
      shape_.format == Format::kFp16 ? sum<Fp16Pair>(terms, piece, store)
                                     : sum<Bf16Pair>(terms, piece, store);
    });
  }

 private:
  // Lane t has term t.
  struct Terms {
    const uint4* row;
    float weight;
    int count;
  };

  __device__ __forceinline__ const Route& route(uint32_t index) const {
    return handle_.routes[remote_.first + index];
  }

  __device__ __forceinline__ uint32_t own_rows() const {
    if (!remote_.count || uint64_t{remote_.first} + remote_.count > shape_.max_routes) return 0;
    return shape_.is_weighted ? min(route(remote_.count - 1).return_row + 1, remote_.count) : remote_.count;
  }

  __device__ __forceinline__ uint32_t first_row() const {
    if (what_ == Returning::kOwnToRoom) return remote_.first_summed_row;
    return what_ == Returning::kNodeSums ? remote_.first_node_return_row : remote_.first_return_row;
  }

  template <typename Store>
  __device__ __forceinline__ void copy(int row, int number, Store store) const {
    const Route ours = route(row);
    if (!ExpertRows::contains(shape_, ours)) return;
    RowPiece<uint4> piece{};
    piece.load(params_.x.row(ours), params_.split, number);
    piece.for_each(store);
  }

  template <typename Pair, typename Store>
  __device__ __forceinline__ void sum(const Terms& terms, int number, Store store) const {
    const RowSplit& split = params_.split;
    const int runs = split.vectors_per_piece / kWarpSize;
    const int end = min((number + 1) * runs, ceil_div(split.vectors, kWarpSize));
    if (number * runs >= end) return;
    SummedPiece<Pair> piece{};
    piece.load(terms.row, terms.weight, 0, terms.count, number * runs, end, split.vectors);
    piece.for_each(store);
  }

  // Routes are in the order of their rows, and every row has some. Each lane looks at the end of a run.
  __device__ __forceinline__ uint32_t first_route_of(uint32_t row) const {
    uint32_t first = row;
#pragma unroll 1
    for (uint32_t end = row + remote_.count - rows_ + 1; first + 1 < end;) {
      const uint32_t run = ceil_div(end - first, kWarpSize), last = first + (lane_index() + 1) * run - 1;
      first += run * __popc(__ballot_sync(kAllLanes, last < end && route(last).return_row < row));
      end = min(first + run, end);
    }
    return first;
  }

  __device__ __forceinline__ Terms experts_rows(uint32_t row) const {
    const uint32_t index = min(first_route_of(row) + lane_index(), remote_.count - 1);
    const Route ours = route(index);
    const Summand summand = handle_.summands[remote_.first + index];
    const int count = min(__shfl_sync(kAllLanes, int{summand.terms}, 0), kMaxTopk);
    const bool in_bounds = __all_sync(kAllLanes, lane_index() >= count || ExpertRows::contains(shape_, ours));
    return {params_.x.row(ours), summand.weight, in_bounds ? count : 0};
  }

  __device__ __forceinline__ Terms neighbours_rows(uint32_t row) const {
    const NodeSums& sums = params_.wait.sums;
    const RowPlace place =
        lane_index() < sums.most_terms ? terms_of(params_.wait, peer_, row)[lane_index()] : kNoPlace;
    const unsigned exist = __ballot_sync(kAllLanes, place < sums.room_rows);
    return {advance<uint4>(room_of(params_.wait, peer_, epoch_), place * sums.row_size.value), 1.0f,
            __popc(exist & ~(exist + 1))};
  }

  const PutCombine& params_;
  const Shape& shape_;
  const Handle& handle_;
  const Epoch epoch_;
  const int peer_;
  const Returning what_;
  const RemoteRoutes remote_;
  const Divisor& row_size_;
  const bool is_whole_;
  uint32_t rows_;
};

}  // namespace ll_ep::internode_ll

// Writes and reads cells. A value that shows its call's flag has arrived, so no fence has to follow it.
#pragma once

#include <cstring>
#include <type_traits>

#include "internode_ll/arrival.cuh"

namespace ll_ep::internode_ll {

template <bool kWeighted>
using ListedEntry = std::conditional_t<kWeighted, WeightedEntry, Entry>;

// A value in one cell, in a pair, or as a vector in two pairs.
template <typename T>
class Flagged {
 public:
  Flagged() = default;
  __device__ __forceinline__ Flagged(const T& value, Flag flag) {
    uint32_t words[kCells];
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (int i = 0; i < kCells; ++i) pairs_[i / 2].word[i % 2] = uint64_t{flag} << 32 | words[i];
  }

  __device__ __forceinline__ void store(Cell* place) const {
    if constexpr (kCells == 1) ptx::store_relaxed(place, pairs_[0].word[0]);
#pragma unroll
    for (int i = 0; i < kCells / 2; ++i) ptx::store_relaxed(pair(place, i), pairs_[i]);
  }

  __device__ __forceinline__ void load(Cell* place) {
    if constexpr (kCells == 1) pairs_[0].word[0] = ptx::load_relaxed(place);
#pragma unroll
    for (int i = 0; i < kCells / 2; ++i) pairs_[i] = ptx::load_relaxed(pair(place, i));
  }

  __device__ __forceinline__ bool has(Flag flag) const {
    bool arrived = true;
#pragma unroll
    for (int i = 0; i < kCells; ++i) arrived &= flag_in(cell(i)) == flag;
    return arrived;
  }

  __device__ __forceinline__ T value() const {
    uint32_t words[kCells];
#pragma unroll
    for (int i = 0; i < kCells; ++i) words[i] = static_cast<uint32_t>(cell(i));
    T value;
    memcpy(static_cast<void*>(&value), words, sizeof(T));
    return value;
  }

 private:
  static constexpr int kCells = sizeof(T) / sizeof(uint32_t);
  static_assert(kCells == 1 || kCells == 2 || kCells == 4);

  __device__ __forceinline__ static Words<Cell>* pair(Cell* place, int number) {
    return reinterpret_cast<Words<Cell>*>(place + number * kToSecondPair);
  }
  __device__ __forceinline__ Cell cell(int number) const { return pairs_[number / 2].word[number % 2]; }

  Words<Cell> pairs_[(kCells + 1) / 2] = {};
};

template <typename T>
__device__ __forceinline__ void put_cells(PeerOffset peer, Cell* place, const T& value, Flag flag) {
  Flagged<T>(value, flag).store(peer.from(place));
}

// For a lane that lacks nothing.
constexpr int kNoneLate = -1;

struct Paused {
  Deadline deadline;
  bool is_in_time;
};

// Both are out of line, like wait_for_credits(). A reference to the window would have the usual path fetch
// the address of the parameters.
inline __device__ __noinline__ Paused pause_for_flags(Window window, Deadline deadline) {
  const bool is_in_time = __all_sync(kAllLanes, deadline.pause(window));
  return {deadline, is_in_time};
}

inline __device__ __noinline__ void give_up_on(Window window, int peer, Phase phase, Epoch epoch) {
  if (peer != kNoneLate) mask_peer(window, peer, {Cause::kSilence, phase, epoch});
}

// A whole warp repeats `poll()` until it holds in every lane. False if time runs out, and then each lane's
// `late_peer()` is masked.
template <Kind kKind, typename Poll, typename LatePeer>
__device__ __forceinline__ bool wait_for_flags(const Window& window, Epoch epoch, Poll poll,
                                               LatePeer late_peer) {
  for (Paused paused{}; LL_EP_UNLIKELY(!__all_sync(kAllLanes, poll()));) {
    paused = pause_for_flags(window, paused.deadline);
    if (paused.is_in_time) continue;
    give_up_on(window, late_peer(), kReceivePhase<kKind>, epoch);
    return false;
  }
  return true;
}

// Each lane that `wants` a value of a dispatch gets that of its own place and source.
template <typename T>
__device__ __forceinline__ bool wait_for_value(const Window& window, Epoch epoch, int source, Cell* place,
                                               T& value, bool wants = true) {
  const Flag flag = flag_of(epoch);
  Flagged<T> got(T{}, flag);
  const auto poll = [&] {
    if (wants) got.load(place);
    return got.has(flag);
  };
  const bool came =
      wait_for_flags<kDispatch>(window, epoch, poll, [&] { return got.has(flag) ? kNoneLate : source; });
  value = got.value();
  return came;
}

}  // namespace ll_ep::internode_ll

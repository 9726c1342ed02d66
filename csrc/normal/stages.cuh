// A warp's pipeline through shared memory: by TMA from sm_90 on, and by 16-byte loads and stores before.
#pragma once

#include "common/warp.cuh"
#include "normal/batch.h"
#include "normal/ptx.cuh"

namespace ll_ep::normal {

constexpr int kWarpBytes = kWarpSize * kVectorBytes;

// A piece of a row that fits in a stage.
struct Piece {
  int row;
  int offset;  // Within the slot.
  int bytes;
};

// The whole warp calls every method, with the same arguments.
class Stages {
 public:
  __device__ __forceinline__ Stages(char* memory, int stage_bytes, uint64_t* barriers)
      : memory_(memory), stage_bytes_(stage_bytes), barriers_(barriers) {
    init();
  }

  __device__ __forceinline__ int stage_bytes() const { return stage_bytes_; }

  // Takes `rows` of `row_bytes` through the stages. `size(row, offset)` cuts them into pieces, `fill` calls
  // expect() and load() for one, and `drain` gets it once it is there. A `drain` that calls store() holds
  // its stage for one more turn.
  template <bool kStores, typename Size, typename Fill, typename Drain>
  __device__ __forceinline__ void run(int rows, int row_bytes, Size size, Fill fill, Drain drain) {
    constexpr int kAhead = kStages - kStores;
    const auto advance = [&](Piece& piece) {
      piece.offset += piece.bytes;
      if (piece.offset == row_bytes) piece.offset = 0, ++piece.row;
      if (piece.row < rows) piece.bytes = size(piece.row, piece.offset);
    };
    Piece ahead{0, 0, size(0, 0)}, current = ahead;
    start();
    filling_ = 0;
#pragma unroll 1
    for (int turn = 0, draining = 0; current.row < rows; ++turn) {
      if (turn >= kAhead) {
        wait_for_loads<kAhead>(draining);
        drain(current, memory_ + draining * stage_bytes_);
        if (kStores) free_previous_stage();
        __syncwarp();
        advance(current);
        draining = next(draining);
      }
      if (ahead.row < rows) {
        fill(ahead);
        advance(ahead);
      }
      end_fill();
      filling_ = next(filling_);
    }
  }

#if __CUDA_ARCH__ >= 900

  __device__ __forceinline__ void expect(int bytes) {
    if (lane_index() == 0) ptx::expect_bytes(barriers_ + filling_, bytes);
  }

  __device__ __forceinline__ void load(int offset, const char* source, int bytes) {
    if (lane_index() == 0)
      ptx::bulk_load(memory_ + filling_ * stage_bytes_ + offset, source, bytes, barriers_ + filling_);
  }

  __device__ __forceinline__ void store(char* target, const char* staged, int bytes) {
    if (lane_index() == 0) ptx::bulk_store(target, staged, bytes);
  }

  // From here on, a fence by any lane covers all the stores so far.
  __device__ __forceinline__ void finish_stores() {
    if (lane_index() == 0) {
      ptx::wait_for_bulk_stores();
      ptx::fence_bulk_copies();
    }
    __syncwarp();
  }

 private:
  __device__ __forceinline__ void init() {
    if (lane_index() == 0)
      for (int stage = 0; stage < kStages; ++stage) ptx::init_barrier(barriers_ + stage);
    __syncwarp();
  }

  // The fence puts the loads behind the barriers' start, and behind the signals that the warp has acquired.
  __device__ __forceinline__ void start() {
    if (lane_index() != 0) return;
    ptx::wait_until_bulk_stores_have_read<0>();
    ptx::fence_bulk_copies();
  }

  __device__ __forceinline__ void end_fill() {}

  // This waits for memory alone, never for a peer.
  template <int kAhead>
  __device__ __forceinline__ void wait_for_loads(int stage) {
    while (!ptx::has_flipped(barriers_ + stage, parities_ >> stage & 1)) continue;
    parities_ ^= 1 << stage;
  }

  __device__ __forceinline__ void free_previous_stage() {
    if (lane_index() != 0) return;
    ptx::commit_bulk_stores();
    ptx::wait_until_bulk_stores_have_read<1>();
  }

  unsigned parities_ = 0;

#else

  __device__ __forceinline__ void expect(int) {}

  __device__ __forceinline__ void load(int offset, const char* source, int bytes) {
    for (int at = lane_index() * kVectorBytes; at < bytes; at += kWarpBytes)
      ptx::vector_load(memory_ + filling_ * stage_bytes_ + offset + at, source + at);
  }

  __device__ __forceinline__ void store(char* target, const char* staged, int bytes) {
#pragma unroll 4
    for (int at = lane_index() * kVectorBytes; at < bytes; at += kWarpBytes)
      ptx::store_payload(reinterpret_cast<uint4*>(target + at), *reinterpret_cast<const uint4*>(staged + at));
  }

  __device__ __forceinline__ void finish_stores() { __syncwarp(); }

 private:
  __device__ __forceinline__ void init() {}
  __device__ __forceinline__ void start() {}
  __device__ __forceinline__ void end_fill() { ptx::commit_vector_loads(); }
  __device__ __forceinline__ void free_previous_stage() {}

  template <int kAhead>
  __device__ __forceinline__ void wait_for_loads(int) {
    ptx::wait_for_vector_loads<kAhead - 1>();
    __syncwarp();
  }

#endif

  __device__ __forceinline__ static int next(int stage) { return stage == kStages - 1 ? 0 : stage + 1; }

  char* memory_;
  int stage_bytes_;
  uint64_t* barriers_;
  int filling_;
};

}  // namespace ll_ep::normal

// The bound on every wait for a peer.
#pragma once

#include "comm/region.h"
#include "common/ptx.cuh"

namespace ll_ep {

// One time limit for all the waits of a thread. It reads the clock only once a poll has failed.
class Deadline {
 public:
  // Follows a failed poll. False once the time is up, or the user has interrupted the wait.
  __device__ __forceinline__ bool pause(const Region& region) {
    const uint64_t now = ptx::wall_clock_ns();
    if (start_ == 0) start_ = now;
    const bool is_long = now - start_ >= kLongWaitNs;
    __nanosleep(is_long ? kLongPauseNs : kPauseNs);
    const bool is_interrupted = is_long && interrupts_.has_come(region.report->interrupts);
    return (now - start_ < region.timeout_ns) & !is_interrupted;
  }

  // The limit counts again from the next pause.
  __device__ __forceinline__ void renew() { start_ = 0; }

  __device__ __forceinline__ int64_t waited_ns() const { return start_ ? ptx::wall_clock_ns() - start_ : 0; }

 private:
  static constexpr unsigned kPauseNs = 20;
  uint64_t start_ = 0;
  InterruptWatch interrupts_;
};

}  // namespace ll_ep

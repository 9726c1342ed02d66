// How a kernel reports a fault, without trapping.
#pragma once

#include "comm/region.h"
#include "common/ptx.cuh"

namespace ll_ep {

// Threads that report the same fault at once write the same values.
__device__ __forceinline__ void publish(const Region& region, volatile Fault& target, const Fault& fault) {
  target.phase = fault.phase;
  target.call = fault.call;
  target.ours = fault.ours;
  target.theirs = fault.theirs;
  ptx::fence_system();  // Both fences' partners are the acquires in ReportReader::new_faults().
  target.cause = fault.cause;
  ptx::fence_system();
  ptx::store_relaxed(&region.report->any, Report::kNews);
}

// Threads would report different ids, so only the first does. A mode's Window has the word that says so.
template <typename Window>
__device__ __forceinline__ void report_bad_id(const Window& window, Phase phase, Epoch call, int token,
                                              int64_t id, Cause cause = Cause::kBadId) {
  if (atomicExch(&window.state().bad_id_claimed, 1) == 0)
    publish(window, window.report->bad_id, {cause, phase, call, token, id});
}

}  // namespace ll_ep

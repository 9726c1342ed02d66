// The host's side of a Report.
#pragma once

#include <cstring>

#include "comm/report.h"
#include "common/binding.h"

namespace ll_ep {

class ReportReader {
 public:
  ReportReader(Address report, int rank, Address interrupt_count)
      : report_(*at<Report>(report)), rank_(rank), interrupt_count_(at<uint32_t>(interrupt_count)) {}

  Address address() const { return reinterpret_cast<Address>(&report_); }

  void clear() {
    std::memset(&report_, 0, sizeof(Report));
    report_.interrupts.count = interrupt_count_;
  }

  void end_all_waits() { __atomic_store_n(&report_.interrupts.ended_a_wait, 1, __ATOMIC_RELAXED); }

  // All faults, if any has been reported since the last look. The acquires' partners are in publish().
  py::list new_faults() {
    py::list found;
    if (__atomic_load_n(&report_.any, __ATOMIC_RELAXED) != Report::kNews) return found;
    __atomic_exchange_n(&report_.any, Report::kOldNews, __ATOMIC_ACQ_REL);
    for (int peer = 0; peer < kMaxRanks; ++peer) add(found, report_.peers[peer], peer);
    for (const Fault* own : {&report_.bad_id, &report_.no_signal, &report_.lost_dispatch})
      add(found, *own, rank_);
    return found;
  }

 private:
  void add(py::list& found, const Fault& fault, int peer) const {
    Cause cause{__atomic_load_n(reinterpret_cast<const uint32_t*>(&fault.cause), __ATOMIC_ACQUIRE)};
    if (cause == Cause::kNone) return;
    // A wait that an interrupt ended says nothing about its peer.
    if ((cause == Cause::kSilence || cause == Cause::kNoSignal) &&
        __atomic_load_n(&report_.interrupts.ended_a_wait, __ATOMIC_RELAXED))
      cause = Cause::kInterrupted;
    found.append(py::make_tuple(static_cast<int>(cause), static_cast<int>(fault.phase), fault.call, peer,
                                fault.ours, fault.theirs));
  }

  Report& report_;
  int rank_;
  const uint32_t* interrupt_count_;
};

}  // namespace ll_ep

// What kernels tell the host when something goes wrong. It lies in host memory that the GPU maps.
#pragma once

#include "comm/interrupts.h"

namespace ll_ep {

// Calls are numbered from 1, so that zeroed control words mean "nothing yet".
using Epoch = uint64_t;

// ll_ep/common/errors.py has both enums too, and a test holds it to these.
enum class Phase : uint32_t { kDispatchSend, kDispatchReceive, kCombineSend, kCombineReceive };
enum class Cause : uint32_t {
  kNone,
  kSilence,
  kOtherShape,
  kOtherHandle,
  kBadId,
  kOtherKind,
  kNoSignal,
  kOtherScale,
  kLostDispatch,
  kInterrupted,
  kAborted,
  kOtherRings,
  kNoRoom,
  kNoExpertRoom,
  kOtherChoices
};

struct Fault {
  Cause cause;  // Written last.
  Phase phase;
  Epoch call;
  int64_t ours;    // Our signature, dispatch number or scale. A bad id's token, a signal's index, or a rank.
  int64_t theirs;  // The peer's. That id, or the threshold.
};

struct Report {
  static constexpr uint32_t kNews = 1, kOldNews = 2;

  Interrupts interrupts;
  uint32_t any;  // One of those, or zero until the first fault.
  Fault bad_id;
  Fault no_signal;
  Fault lost_dispatch;
  Fault peers[kMaxRanks];
};

}  // namespace ll_ep

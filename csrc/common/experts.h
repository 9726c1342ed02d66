#pragma once

#include "common/divisor.h"

namespace ll_ep {

struct ExpertHome {
  int rank;
  int local_expert;
};

// Experts lie on the ranks in order. Where they do not divide, the first ranks hold one more.
struct ExpertMap {
  int count;
  int fuller_ranks;
  Divisor fuller_share;
  Divisor plain_share;

  ExpertMap() = default;
  ExpertMap(int experts, int ranks)
      : count(experts),
        fuller_ranks(experts % ranks),
        fuller_share(experts / ranks + 1),
        plain_share(experts < ranks ? 1 : experts / ranks) {}

  LL_EP_PORTABLE bool contains(int64_t id) const {
    return static_cast<uint64_t>(id) < static_cast<uint64_t>(count);
  }

  LL_EP_PORTABLE ExpertHome home(int expert) const {
    const int past_fuller = expert - fuller_ranks * fuller_share.value;
    if (past_fuller < 0) return {fuller_share.quotient(expert), fuller_share.remainder(expert)};
    return {fuller_ranks + plain_share.quotient(past_fuller), plain_share.remainder(past_fuller)};
  }
};

}  // namespace ll_ep

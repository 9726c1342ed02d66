#pragma once

#include "common/divisor.h"

namespace ll_ep {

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

  LL_EP_PORTABLE bool contains(int id) const {
    return static_cast<unsigned>(id) < static_cast<unsigned>(count);
  }

  // Each quotient is right for its own kind of rank, and too small for the other.
  LL_EP_PORTABLE int rank_of(int expert) const {
    const int if_fuller = fuller_share.quotient(expert);
    const int if_plain = plain_share.quotient(expert < fuller_ranks ? 0 : expert - fuller_ranks);
    return if_fuller > if_plain ? if_fuller : if_plain;
  }

  LL_EP_PORTABLE int first_of(int rank) const {
    return rank * (fuller_share.value - 1) + (rank < fuller_ranks ? rank : fuller_ranks);
  }
};

}  // namespace ll_ep

// Which of a rank's round trips travel in cells. docs/protocol.md has the reason for the limit.
#pragma once

#include "internode_ll/endpoint.h"

namespace ll_ep::internode_ll {

// A dispatch's shape decides for its combine too.
class FlagChoice {
 public:
  FlagChoice(const Endpoint& endpoint, const Shape& shape)
      : dispatch_(endpoint.cells), combine_(endpoint.cells) {
    const int ranks = endpoint.window.ranks, topk = shape.topk.value;
    const int row_bytes = shape.hidden * sizeof(uint16_t);
    const bool returns_per_rank = shape.returns_per_rank();
    const int counts = shape.is_token_major() ? 0 : shape.experts.first_of(1);
    dispatch_.scales_offset = cells_for_vectors(shape.value_bytes);
    dispatch_.row_size = in_whole_lines(dispatch_.scales_offset + shape.scale_words);
    dispatch_.entries_offset = in_whole_lines(CellLayout::kCountsOffset + counts);
    combine_.row_size = cells_for_vectors(row_bytes);
    combine_.rows_per_token = returns_per_rank && ranks < topk ? ranks : 0;

    // Weighted entries are vectors, whose last run may be only begun.
    const int room = dispatch_.inbox_size - dispatch_.entries_offset - shape.is_weighted * kCellsPerRun;
    if (!endpoint.most_flagged_bytes || room < 0 || shape.vector_bytes() != sizeof(uint4)) return;
    const int returned_rows = returns_per_rank ? std::min(ranks, topk) : topk;
    const int entry_cells = (shape.is_weighted ? sizeof(WeightedEntry) : sizeof(Entry)) / sizeof(uint32_t);
    const int fitting = std::min(combine_.combine_slot_size / (returned_rows * combine_.row_size),
                                 room / (dispatch_.row_size + topk * entry_cells));
    most_tokens_ = std::min(fitting, endpoint.most_flagged_bytes / (returned_rows * row_bytes));
    most_deferred_tokens_ =
        std::min(fitting, endpoint.most_flagged_bytes / kHookDivisor / (returned_rows * row_bytes));
  }

  const CellLayout& dispatch_cells() const { return dispatch_; }
  const CellLayout& combine_cells() const { return combine_; }

  bool has_flags(int tokens, bool is_deferred) const {
    return tokens <= (is_deferred ? most_deferred_tokens_ : most_tokens_);
  }

 private:
  // A hook hides the link's latency, and rules out one kernel, so twice the bytes pay less often.
  static constexpr int kHookDivisor = 4;

  static uint32_t cells_for_vectors(int bytes) {
    return ceil_div(bytes, sizeof(uint4) * kWarpSize) * kCellsPerRun;
  }

  static uint32_t in_whole_lines(int cells) {
    constexpr int kCellsPerLine = kLineBytes / sizeof(Cell);
    return ceil_div(cells, kCellsPerLine) * kCellsPerLine;
  }

  CellLayout dispatch_, combine_;
  int most_tokens_ = -1, most_deferred_tokens_ = -1;
};

}  // namespace ll_ep::internode_ll

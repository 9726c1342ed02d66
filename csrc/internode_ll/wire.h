// What a call's payload and its handle hold.
#pragma once

#include "common/experts.h"
#include "common/formats.h"
#include "common/row_split.h"
#include "internode_ll/protocol.h"

namespace ll_ep::internode_ll {

// A token's number has 16 bits.
constexpr int kMaxTokens = 1 << 16;

// Marks a route whose token came in cells, and whose row returns in cells.
constexpr uint32_t kInCells = 1u << 31;

// Asks a rank to give a token to one of its experts.
struct alignas(8) Entry {
  uint32_t token_and_place;
  uint32_t expert_and_row;

  // `place` counts among the sender's tokens for that expert.
  LL_EP_PORTABLE static Entry for_same_node(uint32_t token, uint32_t place, uint32_t local_expert, uint32_t k,
                                            uint32_t topk) {
    return {token << 16 | place, local_expert << 20 | topk << 8 | k};
  }
  LL_EP_PORTABLE static Entry for_remote(uint32_t token, uint32_t place, uint32_t local_expert,
                                         uint32_t row) {
    return {token << 16 | place, local_expert << 20 | kPacked | row};
  }
  LL_EP_PORTABLE uint32_t token() const { return token_and_place >> 16; }
  LL_EP_PORTABLE uint32_t place() const { return token_and_place & 0xffff; }
  LL_EP_PORTABLE uint32_t local_expert() const { return expert_and_row >> 20; }
  LL_EP_PORTABLE bool is_packed() const { return expert_and_row & kPacked; }
  LL_EP_PORTABLE uint32_t row() const { return is_packed() ? expert_and_row & 0xffff : token(); }
  // Its index in a same-node sender's ids.
  LL_EP_PORTABLE uint32_t choice() const {
    return token() * (expert_and_row >> 8 & 0xff) + (expert_and_row & 0xff);
  }

 private:
  static constexpr uint32_t kPacked = 1 << 16;
};

// Goes with each entry of a dispatch that has the weights. A token's entries for one rank then lie together.
struct alignas(8) Summand {
  float weight;    // The sum of all that the token gave this expert.
  uint16_t terms;  // The number of those entries,
  uint16_t place;  // and this one's place among them.
};

struct alignas(16) WeightedEntry : Entry {
  Summand summand;
};

// One of a token's top-k choices, as a rank sees it: -1 and zero unless the expert is its own.
struct alignas(8) Pick {
  int16_t expert;
  uint16_t token;
  float weight;
};

// An inbox holds a count per local expert, then entries, then one row per token of the sender.
// In the token-major layout, a Pick per token and k stands in place of the counts and entries.
// A remote sender packs it: only the tokens that are wanted, with their rows right after the routing.
// A combine has a shape of its own, with the format of the rows that return.
struct Shape {
  uint64_t signature;
  Format format;
  RowOrder order;
  int hidden;
  Divisor topk;
  ExpertMap experts;
  Lines entries_offset;
  Lines rows_offset;
  Lines row_size;
  uint32_t scales_offset;
  uint32_t scale_words;
  uint32_t value_bytes;
  uint32_t local_experts;
  uint32_t expert_rows;
  uint32_t max_routes;
  bool is_weighted;  // Expert-major, with the weights at dispatch and one row back for a token and rank.
  bool is_in_place;  // Token-major, with the rows read where they land.
  bool returns_per_expert;  // Token-major and compact, with a row back for each token and expert.

  LL_EP_PORTABLE bool is_token_major() const { return order == RowOrder::kTokenMajor; }
  LL_EP_PORTABLE bool returns_per_rank() const {
    return is_token_major() ? !returns_per_expert : is_weighted;
  }
  // The most rows that one rank returns for a token.
  LL_EP_PORTABLE int most_answers() const {
    return returns_per_rank() ? 1 : topk.value < experts.first_of(1) ? topk.value : experts.first_of(1);
  }

  LL_EP_PORTABLE bool is_whole(uint64_t receipt) const {
    return (receipt & ~uint64_t{kInCells}) <= max_routes;
  }
  LL_EP_PORTABLE uint64_t combine_signature(bool dispatch_is_whole) const {
    return dispatch_is_whole ? signature : kLostDispatchSignature;
  }

  LL_EP_PORTABLE bool has_scales() const { return scale_words; }
  // Whether a combine compresses or sums rows on their way.
  bool readies_returned_rows() const { return has_scales() || is_weighted; }

  LL_EP_PORTABLE Entry& entry(char* inbox, uint32_t position) const {
    return advance<Entry>(inbox, entries_offset)[position << is_weighted];
  }
  LL_EP_PORTABLE WeightedEntry& weighted_entry(char* inbox, uint32_t position) const {
    return advance<WeightedEntry>(inbox, entries_offset)[position];
  }

  // A token-major one is all of a token's picks.
  LL_EP_PORTABLE uint32_t entry_bytes() const {
    static_assert(sizeof(Entry) == sizeof(Pick) && sizeof(WeightedEntry) == 2 * sizeof(Entry));
    return sizeof(Entry) * (is_token_major() ? topk.value : 1 + is_weighted);
  }
  LL_EP_PORTABLE Lines packed_rows_offset(uint32_t entries) const {
    return entries_offset + ceil_div(entries * entry_bytes(), kLineBytes);
  }

  // Quantised rows are less aligned where hidden is not a multiple of 32.
  int vector_bytes() const { return value_bytes % 16 == 0 ? 16 : value_bytes % 8 == 0 ? 8 : 4; }
  RowSplit split_values() const { return RowSplit(value_bytes / vector_bytes()); }
};

// Where this rank's token-major rows go within a slot. Rows that are read in place lie as in a dense tensor
// of all ranks' tokens, after all ranks' picks. Any others lie in their source's inbox.
struct TokenPlaces {
  Lines source_size;  // From one source's picks to the next one's.
  uint32_t value_stride, scale_stride;
  uint64_t values, scales;

  LL_EP_PORTABLE char* values_of(char* slot, uint32_t token) const {
    return slot + values + uint64_t{token} * value_stride;
  }
  LL_EP_PORTABLE uint32_t* scales_of(char* slot, uint32_t token) const {
    return reinterpret_cast<uint32_t*>(slot + scales + uint64_t{token} * scale_stride);
  }
};

// What became of one of this rank's ids.
struct alignas(8) Sent {
  // In `return_row`, where the expert's row is summed into that of an earlier choice.
  static constexpr uint32_t kSummed = ~0u;

  int expert;  // Whose row comes back for it, or -1. Ids::kInvalid for a token-major bad id.
  uint32_t return_row;
};

// Where one row of the experts' output goes back to.
struct alignas(16) Route {
  uint32_t local_expert;
  uint32_t expert_row;
  uint32_t rank;
  // For a remote rank, it counts among the rows that return to that one. It may have kInCells.
  uint32_t return_row;
};

// The routes to one remote peer, and the rows that return to it.
struct RemoteRoutes {
  uint32_t first, count;
  uint32_t first_return_row, first_summed_row;  // As in its MessageHeader.
  // If this rank sums its node's rows for that peer.
  uint32_t node_rows, first_node_return_row;
};

// What a dispatch leaves on the device for its hook and for combine.
struct Handle {
  // What the send leaves in `receipt`.
  static constexpr uint64_t kNotReceived = ~0u;

  Epoch* epoch;
  // The low half counts the routes, and the high half the slices of NaN that a failed receive has written.
  // So it is at most Shape::max_routes only if the dispatch has been received whole. Beside the count it has
  // kInCells if every route has.
  uint64_t* receipt;
  Sent* sent;       // [tokens, topk]
  int64_t* ranges;  // DeepEP's layout_range.
  int* sources;     // DeepEP's src_info.
  Route* routes;
  RemoteRoutes* remote_routes;  // By rank. Null if no peer is remote.
  // If the dispatch had the weights.
  Summand* summands;  // By route.
  Pick* choices;      // [tokens, topk], as given. A bad id is Ids::kInvalid.

  LL_EP_PORTABLE uint32_t* route_count() const { return reinterpret_cast<uint32_t*>(receipt); }
  LL_EP_PORTABLE uint32_t* nan_slices() const { return route_count() + 1; }
};

}  // namespace ll_ep::internode_ll

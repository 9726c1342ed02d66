// What the kernels are given. ll_ep/normal/layout.py works out every offset, and docs/normal.md has the
// protocol.
#pragma once

#include "comm/region.h"
#include "common/divisor.h"
#include "common/experts.h"

namespace ll_ep::normal {

constexpr int kMaxChannelsPerBlock = 8;
constexpr int kRouteWarps = 32;
constexpr int kMeetWarps = 8;
constexpr int kVectorBytes = 16;
constexpr int kAbsent = -1;
constexpr int kSummaryTotals = 3;
// A ring across the network is this many chunks, each of which is one put.
constexpr int kChunks = 4;

// At the start of a rank's memory. No peer touches it.
struct State {
  Epoch epoch;
  uint32_t broken;  // Later kernels then return at once, so a graph pays for one timeout only.
  uint32_t layout_saw_bad_id;
  uint32_t bad_id_claimed;
};

// What two ranks must agree on. Counts follow it: see HeaderCounts.
struct alignas(kVectorBytes) Header {
  uint64_t shape;
  uint64_t rings;
  // Of the handle, or zero when the call makes a new one. In Params it is what the buffer's numbers start at.
  Epoch dispatch;
};

// One rank's view of the buffer. Ranks are `nodes` runs of `node_ranks`.
struct Window : Region {
  int node;
  int nodes;
  Divisor node_ranks;
  int header_bytes;
  int64_t header_stamps;    // [parity][rank]
  int64_t headers;          // [parity][rank]
  int64_t staged_headers;   // [parity][rank]
  int64_t same_node_words;  // [channel][arrived, freed][ring]
  int64_t remote_words;     // [channel][arrived, freed][other node][chunk]

  LL_EP_PORTABLE State& state() const { return *reinterpret_cast<State*>(base); }
  LL_EP_PORTABLE int first_neighbour() const { return node * node_ranks.value; }
  LL_EP_PORTABLE int place_in_node() const { return rank - first_neighbour(); }
  // A token's mask has a bit for each rank and then for each node. Rings are numbered alike.
  LL_EP_PORTABLE int columns() const { return ranks + nodes; }
  LL_EP_PORTABLE int mask_words() const { return ceil_div(columns(), 32); }
};

struct Rings {
  int channels;
  int channels_per_block;
  int slot_bytes;
  int same_node_run;  // The most rows that pass through a same-node ring between two signals.
  Divisor same_node_depth;
  Divisor chunk_rows;
  int64_t same_node_slots;  // [channel][ring][depth]
  int64_t remote_slots;     // [channel][other node][kChunks * chunk_rows]
  int64_t staged_slots;     // The same, for rows on their way out.
};

// A slot holds a row's side, which starts with its scales, and then its values.
struct Wire {
  int side_bytes;
  int value_bytes;
  int scale_words;
  int topk;
  int weights_at;  // These four are in words of the side, or kAbsent.
  int ids_at;
  int places_at;  // Each choice's place among the rows that this rank sends to its expert.
  int mask_at;
};

// A dispatch's record of who sent what.
struct Handle {
  Epoch* dispatch;
  int tokens;
  uint32_t* masks;            // [token][mask word]
  uint32_t* forwarded_masks;  // The same, of the tokens that this rank spreads over its node.
  int* sent;                  // [column][channel]: this rank's tokens.
  int* starts;                // [ring][channel], and the end: the first row received from each.
  int* expert_starts;         // [source][local expert], if the rows are grouped by expert.
  int* expert_offsets;        // [local expert], and the end. Likewise.
  int* expert_rows;           // [received row][k]. Likewise.
  int* has_bad_id;            // [token]
};

struct Ids {
  char* data;
  bool wide;

  LL_EP_PORTABLE int64_t get(int64_t index) const {
    return wide ? reinterpret_cast<const int64_t*>(data)[index] : reinterpret_cast<const int*>(data)[index];
  }
  LL_EP_PORTABLE void set(int64_t index, int id) const {
    if (wide)
      reinterpret_cast<int64_t*>(data)[index] = id;
    else
      reinterpret_cast<int*>(data)[index] = id;
  }
};

struct Strided {
  char* data;
  int64_t stride;

  LL_EP_PORTABLE char* row(int index) const { return data + index * stride; }
};

struct LayoutParams {
  Window window;
  ExpertMap experts;
  Ids ids;
  int tokens;
  int topk;
  int* counts;  // Zeroed: [ranks], [nodes] and [experts].
  uint8_t* in_rank;
};

// The kernels of one dispatch or combine. What a call does not have is null.
struct Params {
  Window window;
  Rings rings;
  Wire wire;
  Handle handle;
  Header header;
  int stage_bytes;
  bool is_combine;
  bool is_fresh;  // A dispatch that makes its handle.
  bool is_fp16;

  Strided x;
  Strided sides;  // Of the rows of `x`. A combine's are its weights.
  Strided out;

  // Statistics, which the call adds to.
  uint32_t* counted_tokens;  // [local expert]
  int64_t* waited_ns;        // [peer]

  // Dispatch.
  const uint8_t* in_rank;
  const uint32_t* scales;
  Ids ids;
  const float* weights;       // In a combine, those that the rows of `handle.expert_rows` are summed by.
  const int* choice_rows;     // A scan of the ids: each choice's row,
  const int* choice_offsets;  // and each expert's first.
  ExpertMap experts;
  const int* tokens_per_expert;
  int* expert_counts;  // [local expert]
  int* summary;        // For the host: rows, forwarded tokens, grouped rows, and the experts' counts.
  int alignment;
  int row_room;
  int forward_room;
  int expert_row_room;
  int out_rows;  // Of the ids and weights.
  uint32_t* out_scales;
  Ids out_ids;
  float* out_weights;
  float* out_row_weights;

  // Combine.
  Strided biases[2];
  Strided out_sides;

  LL_EP_PORTABLE uint32_t* side_of(int token) const { return reinterpret_cast<uint32_t*>(sides.row(token)); }
};

struct Span {
  char* data;
  int64_t bytes;  // A multiple of 4.
};

// What a call has returned, for the kernel that follows it.
struct Results {
  static constexpr int kMostArrays = 5;

  const State* state;
  const int* has_bad_id;  // Null unless the arrays have a row for each of `tokens`.
  int tokens;
  Span arrays[kMostArrays];
};

}  // namespace ll_ep::normal

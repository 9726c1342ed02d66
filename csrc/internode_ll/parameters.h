// Each kernel's one parameter.
#pragma once

#include "common/arguments.h"
#include "internode_ll/cells.h"
#include "internode_ll/window.h"
#include "internode_ll/wire.h"

namespace ll_ep::internode_ll {

// Of a row, that a warp quantises at once.
constexpr int kChunkValues = 512;
constexpr int kTallyBytesPerExpert = 20;

// The experts' output. Strides count 16-byte vectors.
struct ExpertRows {
  const uint4* data;
  uint32_t expert_stride;
  uint32_t row_stride;

  // A handle that is used out of stream order holds anything. It must not turn into stray reads.
  LL_EP_PORTABLE static bool contains(const Shape& shape, const Route& route) {
    return (route.local_expert < shape.local_experts) & (route.expert_row < shape.expert_rows);
  }
  LL_EP_PORTABLE const uint4* row(const Route& route) const {
    return data + (uint64_t{route.local_expert} * expert_stride + uint64_t{route.expert_row} * row_stride);
  }
};

// An expert-major dispatch's scales. Strides count words.
struct Scales {
  uint32_t* data;
  uint32_t expert_stride;
  uint32_t word_stride;
  uint32_t
      tile_stride;  // Zero where rows are consecutive. Otherwise, tiles of 128 interleave four runs of 32.

  LL_EP_PORTABLE uint32_t* of(uint32_t expert, uint32_t row, bool tiled) const {
    const uint32_t place = tiled ? row / 128 * tile_stride + row % 32 * 4 + row % 128 / 32 : row;
    return data + (uint64_t{expert} * expert_stride + place);
  }
};

// Counters that the experts' GEMM raises as it finishes blocks of rows.
struct RowSignals {
  const uint32_t* counters;  // Null if the rows are complete.
  uint32_t per_expert;
  Divisor block_rows;
  uint32_t threshold;

  LL_EP_PORTABLE uint32_t index_of(const Route& route) const {
    return route.local_expert * per_expert + block_rows.quotient(route.expert_row);
  }
};

// The ids and weights that a token-major dispatch returns.
struct PickOutputs {
  void* ids;
  bool wide_ids;
  int absent_id;  // In place of -1.
  float* weights;

  template <typename Id>
  LL_EP_PORTABLE void write_id(uint32_t index, Id id) const {
    if (wide_ids) {
      static_cast<int64_t*>(ids)[index] = id;
    } else {
      static_cast<int*>(ids)[index] = id;
    }
  }

  LL_EP_PORTABLE void write(uint32_t index, int expert, float weight) const {
    if (expert < 0) expert = absent_id;
    write_id(index, expert);
    weights[index] = weight;
  }
};

// What a compact dispatch returns. `Compact` in low_latency/base.py has their shapes.
struct CompactRows {
  char* values;
  uint32_t* scales;
  PickOutputs picks;
  int* choice_rows;
  int* metadata;
  int* rank_ends;
  int* expert_ends;
  int* counts;
};

// Each 64 bytes of these that a kernel touches is a cache miss, so the rarely used come last.
// A dispatch's receive has its handle's epoch first, so that its first poll waits for one miss only.
// The launchers fill the splits, the divisors and the numbers of blocks.

struct DispatchSend {
  Window window;
  Shape shape;
  Handle handle;
  const uint4* x;
  uint32_t token_stride;  // In 16-byte vectors.
  Ids ids;
  int tokens;
  Divisor chunks;
  Divisor token_lanes;  // The routing's threads for each token.
  int token_blocks;
  const float* weights;
  const float* global_scale;
  int* pending_counts;  // The receive's, if it is left to a hook.
  CellLayout cells;
};

struct DispatchRecv {
  const Epoch* epoch;
  Window window;
  Shape shape;
  Handle handle;
  char* values;
  Scales scales;
  int* counts;
  RowSplit split;
  Counters<int> cumulative_counts;
  Counters<int64_t> waited_ns;
  CellLayout cells;
  RowSplit flagged_split;
};

struct TokenSend {
  Window window;
  Shape shape;
  Handle handle;
  const char* values;
  int64_t token_stride;  // In bytes.
  const uint32_t* scales;
  Ids ids;
  const float* weights;
  int tokens;
  int slot;
  TokenPlaces places;
  PickOutputs picks;
  const float* global_scale;
  int working_blocks;
  RowSplit split;
  Divisor parts;
  CellLayout cells;
};

struct TokenRecv {
  const Epoch* epoch;
  Window window;
  Shape shape;
  Handle handle;
  char* values;
  uint32_t* scales;
  PickOutputs picks;
  Lines source_size;  // As in TokenPlaces.
  RowSplit split;
  Divisor cap;
  Counters<int> cumulative_counts;
  Counters<int64_t> waited_ns;
  CellLayout cells;
  RowSplit flagged_split;
};

struct CompactRecv {
  const Epoch* epoch;
  Window window;
  Shape shape;
  Handle handle;
  CompactRows out;
  uint32_t cap;
  int first_expert, local_experts;
  uint32_t rows;  // Of the values.
  bool is_expanded, zeroes_padding;
  uint32_t scale_row_stride, scale_word_stride;
  int marking_warps;  // For each source's picks.
  int pick_bits;      // That a pick's number needs.
  Divisor alignment, ranks, token_rows;
  RowSplit split, flagged_split;
  CellLayout cells;
  Counters<int> cumulative_counts;
  Counters<int64_t> waited_ns;
};

struct CombineSend {
  Window window;
  Shape shape;
  Handle handle;
  Epoch* epoch;
  ExpertRows x;
  RowSplit split;
  uint32_t max_rows;
  int working_blocks;
  RowSignals signals;
  uint4* pending_sums;  // The receive's, if it is left to a hook.
  uint32_t pending_vectors;
  CellLayout cells;
};

struct CombineRecv {
  Window window;
  Shape shape;
  Handle handle;
  const Epoch* epoch;
  Ids ids;
  const float* weights;
  int tokens;
  char* out;
  Divisor chunks;
  Counters<int64_t> waited_ns;
  CellLayout cells;
};

struct BiasedCombineRecv : CombineRecv {
  const uint4* biases[2];  // Dense, as `out` is. Either may be null.
};

// A whole call in one kernel.
template <typename SendParams, typename ReceiveParams>
struct SendRecv {
  SendParams send;
  ReceiveParams receive;
};

// What a combine needs to sum within a node. See node_sums.cuh.
struct NodeSums {
  uint32_t most_terms;  // Of a sum. Zero if calls of this layout never sum.
  uint32_t room_rows;   // On a forwarder, for each of its sources.
  Lines rooms;          // From the start of a combine slot.
  Divisor row_size;     // Rows lie there uncompressed.
  uint32_t cap, choices;
  ExpertMap experts;

  // These lie in the handle.
  RowPlace* terms;     // [remote nodes, cap, most_terms]: the rows of the room that each sum takes.
  uint32_t* sum_rows;  // [tokens, topk]: Sent::return_row, if the choice's node sums.
  const Sent* sent;
  Sent* returned;  // [tokens, topk]: what the receive reads in its place.
};

struct WaitKernel {
  Window window;
  NetworkWindow network;
  Phase phase;
  Epoch* epoch;
  Handle handle;
  Counters<int64_t> waited_ns;
  bool may_have_bundles;  // Some number of tokens of this call's shape goes in bundles.
  bool forwards_first;    // This rank has sent bundles, so it is likely to have got some.
  NodeSums sums;
};

constexpr int kPutWarps = 16;
constexpr int kChunksInFlight = 8;
constexpr int kMostBundleParts = 32;

// The caller's side of a dispatch, in any layout.
struct DispatchedTokens {
  const char* values;
  int64_t token_stride;    // In bytes.
  const uint32_t* scales;  // If the caller has quantised.
  const float* global_scale;
  Ids ids;
  const float* weights;
  int tokens;
  bool is_compact;
};

struct PutDispatch : DispatchedTokens {
  WaitKernel wait;
  Shape shape;
  char* outbox;  // Room for each remote peer's routing.
  int parts;     // The blocks that pack one message or bundle.
  Divisor row_size;
  Divisor pieces;  // Of a row, for the warps that pack it.
  RowSplit values_split, row_split;
};

struct PutCombine {
  WaitKernel wait;
  bool is_first;    // Otherwise it follows a wait kernel and the send.
  bool offers_sum;  // If its routing allows that.
  Shape shape;
  ExpertRows x;
  Divisor row_size;
  RowSplit split;
  int parts, sum_parts;
};

}  // namespace ll_ep::internode_ll

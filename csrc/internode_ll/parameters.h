// Each kernel's one parameter.
#pragma once

#include "common/arguments.h"
#include "internode_ll/window.h"
#include "internode_ll/wire.h"

namespace ll_ep::internode_ll {

// The experts' output. Strides count 16-byte vectors.
struct ExpertRows {
  const uint4* data;
  uint32_t expert_stride;
  uint32_t row_stride;

  // A dispatch that timed out can leave routes unwritten. They must not turn into stray reads.
  LL_EP_PORTABLE static bool contains(const Shape& shape, const Route& route) {
    return (route.local_expert < shape.local_experts) & (route.expert_row < shape.expert_rows);
  }
  LL_EP_PORTABLE const uint4* row(const Route& route) const {
    return data + (uint64_t{route.local_expert} * expert_stride + uint64_t{route.expert_row} * row_stride);
  }
};

// The ids and weights that a token-major dispatch returns.
struct PickOutputs {
  void* ids;
  bool wide_ids;
  float* weights;

  LL_EP_PORTABLE void write(uint32_t index, int expert, float weight) const {
    if (wide_ids) {
      static_cast<int64_t*>(ids)[index] = expert;
    } else {
      static_cast<int*>(ids)[index] = expert;
    }
    weights[index] = weight;
  }
};

// In each struct, the launcher fills the fields that follow the blank line.

struct DispatchSend {
  Window window;
  Shape shape;
  Handle handle;
  const uint4* x;
  uint32_t token_stride;  // In 16-byte vectors.
  Ids ids;
  int tokens;

  Divisor chunks;
};

struct DispatchRecv {
  Window window;
  Shape shape;
  Handle handle;
  char* values;
  uint32_t* scales;
  int* counts;
  Counters<int> cumulative_counts;
  Counters<int64_t> waited_ns;

  RowSplit split;
};

struct TokenSend {
  Window window;
  Shape shape;
  Handle handle;
  const char* values;
  const uint32_t* scales;
  Ids ids;
  const float* weights;
  int tokens;
  PickOutputs picks;

  RowSplit split;
  Divisor parts;
};

struct TokenRecv {
  Window window;
  Shape shape;
  Handle handle;
  char* values;
  uint32_t* scales;
  PickOutputs picks;
  Counters<int> cumulative_counts;
  Counters<int64_t> waited_ns;

  RowSplit split;
  uint32_t cap;
};

struct CombineSend {
  Window window;
  Shape shape;
  Handle handle;
  Epoch* epoch;
  ExpertRows x;

  RowSplit split;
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
  Counters<int64_t> waited_ns;

  Divisor chunks;
};

struct Gate {
  Window window;
  NetworkWindow network;
  Phase phase;
  Epoch* epoch;
  FarRoutes* far_routes;
  Counters<int64_t> waited_ns;
};

struct AddressParcels {
  Window window;
  NetworkWindow network;
  Shape shape;
  Handle handle;
  Outbox outbox;
  Ids ids;
  const float* weights;
  int tokens;
};

struct ShipDispatch {
  Window window;
  NetworkWindow network;
  Shape shape;
  Handle handle;
  Outbox outbox;
  Divisor row_size;
};

struct ShipCombine {
  Window window;
  NetworkWindow network;
  Shape shape;
  Handle handle;
  const Epoch* epoch;
  ExpertRows x;
  Divisor row_size;
};

}  // namespace ll_ep::internode_ll

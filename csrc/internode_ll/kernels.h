// The four kernels' parameters and launchers. Every offset and size comes from ll_ep/layout.py.
#pragma once

#include "common/experts.h"
#include "common/formats.h"
#include "common/launch.h"
#include "common/row_split.h"
#include "internode_ll/protocol.h"
#include "internode_ll/report.h"

namespace ll_ep::internode_ll {

// One rank's buffer. A peer's lies `rank_stride` bytes further for each rank.
struct Window {
  int rank;
  int ranks;
  int64_t rank_stride;
  LocalState* state;
  Mailbox* mailboxes;
  char* inboxes;
  int64_t inbox_bytes;
  char* combine_slots;
  int64_t combine_slot_bytes;
  Report* report;
  uint64_t timeout_ns;

  LL_EP_PORTABLE char* inbox(Epoch epoch, int source) const {
    return inboxes + (slot_of(epoch) * ranks + source) * inbox_bytes;
  }
  LL_EP_PORTABLE char* combine_slot(Epoch epoch) const {
    return combine_slots + slot_of(epoch) * combine_slot_bytes;
  }
};

// An inbox holds a count per local expert, then entries, then one row per token of the sender.
struct Shape {
  uint64_t signature;
  Format format;
  int hidden;
  Divisor topk;
  ExpertMap experts;
  int local_experts;
  int expert_rows;
  int max_routes;
  int entries_offset;
  int rows_offset;
  int row_bytes;
  int value_bytes;
  int scales_offset;
  int scale_words;
  int combine_row_bytes;
};

// Asks a rank to give a token to one of its experts.
struct alignas(8) Entry {
  uint16_t token;
  uint16_t place;  // Among the sender's tokens for that expert.
  uint16_t local_expert;
  uint8_t k;
  uint8_t topk;
};

// Where one row of the experts' output goes back to.
struct alignas(16) Route {
  int local_expert;
  int expert_row;
  int rank;
  int combine_row;
};

// What a dispatch leaves on the device for its hook and for combine.
struct Handle {
  Epoch* epoch;
  int* route_count;
  int16_t* sent_to;  // [tokens, topk]: the expert whose row will come back at this place, or -1.
  int64_t* ranges;   // DeepEP's layout_range.
  int* sources;      // DeepEP's src_info.
  Route* routes;
};

struct Ids {
  const void* data;
  bool wide;

  LL_EP_PORTABLE int64_t operator[](int index) const {
    return wide ? static_cast<const int64_t*>(data)[index] : static_cast<const int32_t*>(data)[index];
  }
};

// An optional statistics tensor.
template <typename T>
struct Counters {
  T* data;
  int64_t stride;

  LL_EP_PORTABLE void add(int index, T amount) const {
    if (data) data[index * stride] += amount;
  }
};

// How the blocks of a send divide the stamps.
struct StampSplit {
  Divisor blocks;
  Divisor widest_share;

  StampSplit() = default;
  explicit StampSplit(int block_count) : blocks(block_count), widest_share(ceil_div(kStamps, block_count)) {}
};

// In each struct, the launcher fills the fields that follow the blank line.

struct DispatchSend {
  Window window;
  Shape shape;
  Handle handle;
  const char* x;
  int64_t token_stride;
  Ids ids;
  int tokens;

  Divisor chunks;
  StampSplit stamps;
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

struct CombineSend {
  Window window;
  Shape shape;
  Handle handle;
  Epoch* epoch;
  const char* x;
  int64_t expert_stride;
  int64_t row_stride;

  RowSplit split;
  StampSplit stamps;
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

// `expected_routes` only sizes the blocks: the true number is known on the device alone.
void launch_dispatch_send(const Launcher& launcher, DispatchSend params);
void launch_dispatch_recv(const Launcher& launcher, DispatchRecv params, int expected_routes);
void launch_combine_send(const Launcher& launcher, CombineSend params, int expected_routes);
void launch_combine_recv(const Launcher& launcher, CombineRecv params);

void preload_dispatch_send();
void preload_dispatch_recv();
void preload_combine_send();
void preload_combine_recv();

// Enough to keep memory busy on a rank that sends little and receives much.
constexpr int kMinCopyWarps = 8;

}  // namespace ll_ep::internode_ll

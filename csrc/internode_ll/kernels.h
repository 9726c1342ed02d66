// The kernels' parameters and launchers. Every offset and size comes from ll_ep/layout.py.
#pragma once

#include "common/experts.h"
#include "common/formats.h"
#include "common/launch.h"
#include "common/row_split.h"
#include "internode_ll/protocol.h"
#include "internode_ll/report.h"

namespace ll_ep::internode_ll {

// One rank's buffer. Kernel parameters are fetched 64 bytes at a time, so the rarely used come last.
struct Window {
  char* base;
  Mailbox* mailboxes;
  int rank;
  int ranks;
  int rank_stride;
  Lines inboxes;
  Lines inbox_size;
  Lines combine_slots;
  Lines combine_slot_size;
  Report* report;
  uint64_t timeout_ns;

  LL_EP_PORTABLE LocalState& state() const { return *reinterpret_cast<LocalState*>(base); }
  LL_EP_PORTABLE Lines inbox(int slot, int source) const {
    return inboxes + (slot * ranks + source) * inbox_size;
  }
  LL_EP_PORTABLE Lines combine_slot(int slot) const { return combine_slots + slot * combine_slot_size; }
};

// An inbox holds a count per local expert, then entries, then one row per token of the sender.
// In the token-major layout, a Pick per token and k stands in place of the counts and entries.
struct Shape {
  uint64_t signature;
  Format format;
  int hidden;
  Divisor topk;
  ExpertMap experts;
  Lines entries_offset;
  Lines rows_offset;
  Lines row_size;
  Lines combine_row_size;
  uint32_t scales_offset;
  uint32_t scale_words;
  uint32_t value_bytes;
  uint32_t local_experts;
  uint32_t expert_rows;
  uint32_t max_routes;

  // Rows of 8-bit values are only 8-byte aligned where hidden is an odd multiple of 8.
  bool has_wide_rows() const { return value_bytes % sizeof(uint4) == 0; }
  RowSplit split_values() const {
    return RowSplit(value_bytes / (has_wide_rows() ? sizeof(uint4) : sizeof(uint2)));
  }
};

// Asks a rank to give a token to one of its experts.
struct alignas(8) Entry {
  uint32_t token_and_place;
  uint32_t expert_and_choice;

  // `place` counts among the sender's tokens for that expert.
  LL_EP_PORTABLE static Entry of(uint32_t token, uint32_t place, uint32_t local_expert, uint32_t k,
                                 uint32_t topk) {
    return {token << 16 | place, local_expert << 16 | topk << 8 | k};
  }
  LL_EP_PORTABLE uint32_t token() const { return token_and_place >> 16; }
  LL_EP_PORTABLE uint32_t place() const { return token_and_place & 0xffff; }
  LL_EP_PORTABLE uint32_t local_expert() const { return expert_and_choice >> 16; }
  LL_EP_PORTABLE uint32_t combine_row() const {
    return token() * (expert_and_choice >> 8 & 0xff) + (expert_and_choice & 0xff);
  }
};

// One of a token's top-k choices, as a rank sees it: -1 and zero unless the expert is its own.
struct alignas(8) Pick {
  int expert;
  float weight;
};

// Where one row of the experts' output goes back to.
struct alignas(16) Route {
  uint32_t local_expert;
  uint32_t expert_row;
  uint32_t rank;
  uint32_t combine_row;
};

// What a dispatch leaves on the device for its hook and for combine.
struct Handle {
  Epoch* epoch;
  uint32_t* route_count;
  int16_t* sent_to;  // [tokens, topk]: the expert whose row will come back at this place, or -1.
  int64_t* ranges;   // DeepEP's layout_range.
  int* sources;      // DeepEP's src_info.
  Route* routes;
};

// An id as loaded. Looking at it waits for the load, so that is left until it is needed.
struct RawId {
  int low = -1;
  int high = -1;
};

// topk_idx, as int32 or int64.
struct Ids {
  static constexpr int kInvalid = -2;

  const int* words;
  uint32_t wide;

  LL_EP_PORTABLE RawId load(uint32_t index) const {
    return {words[index << wide], words[(index << wide) + wide]};
  }
  LL_EP_PORTABLE int narrow(RawId id) const { return wide && id.high != id.low >> 31 ? kInvalid : id.low; }
  LL_EP_PORTABLE int64_t whole(RawId id) const {
    return wide ? int64_t{id.high} * (int64_t{1} << 32) + static_cast<uint32_t>(id.low) : id.low;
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

  RowSplit split;
  Divisor parts;
};

struct TokenRecv {
  Window window;
  Shape shape;
  Handle handle;
  char* values;
  uint32_t* scales;
  void* ids;
  bool wide_ids;
  float* weights;

  RowSplit split;
  Divisor cap;
};

struct CombineSend {
  Window window;
  Shape shape;
  Handle handle;
  Epoch* epoch;
  const uint4* x;
  uint32_t expert_stride;  // Strides count 16-byte vectors.
  uint32_t row_stride;

  RowSplit split;

  uint32_t max_combine_rows;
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
void launch_token_send(const Launcher& launcher, TokenSend params);
void launch_token_recv(const Launcher& launcher, TokenRecv params, int expected_routes);
void launch_combine_send(const Launcher& launcher, CombineSend params, int expected_routes);
void launch_combine_recv(const Launcher& launcher, CombineRecv params);

void preload_dispatch_send();
void preload_dispatch_recv();
void preload_token_send();
void preload_token_recv();
void preload_combine_send();
void preload_combine_recv();

// Enough to keep memory busy on a rank that sends little and receives much.
constexpr int kMinCopyWarps = 8;

}  // namespace ll_ep::internode_ll

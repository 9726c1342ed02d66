// One rank's buffer, as its kernels see it. The payload's offsets and sizes come from low_latency/layout.py.
#pragma once

#include "comm/region.h"
#include "internode_ll/bundle.h"

namespace ll_ep::internode_ll {

// Kernel parameters are fetched 64 bytes at a time, and this is just that much.
struct Window : Region {
  Mailbox* mailboxes;
  Lines inboxes;
  Lines inbox_size;
  Lines combine_slots;
  Lines combine_slot_size;
  Lines writer_region;  // Zero, unless each peer has a part of the combine slots to itself.

  LL_EP_PORTABLE LocalState& state() const { return *reinterpret_cast<LocalState*>(base); }
  LL_EP_PORTABLE Lines inbox(int slot, int source) const {
    return inboxes + (slot * ranks + source) * inbox_size;
  }

  // Where the rows that `writer` returns are counted from.
  LL_EP_PORTABLE Lines combine_rows(int slot, int writer) const {
    return combine_slots + slot * combine_slot_size + writer * writer_region;
  }
  LL_EP_PORTABLE Lines combine_rows_size() const { return writer_region ? writer_region : combine_slot_size; }

  // A same-node writer's row is that of its token and k, or in a region of its own, the next one.
  LL_EP_PORTABLE uint32_t return_row(uint32_t choice, uint32_t position) const {
    return writer_region ? position : choice;
  }
};

// The rest of the buffer of a rank that has remote peers.
struct NetworkWindow {
  RemoteMailbox* mailboxes;
  int remote_peers;
  int parts;  // The most blocks that pack for one peer.
  Lines staging;
  Lines staging_size;  // Of one kind and slot.
  Lines stage_sizes[kKinds];
  Forwarding forwarding;

  // No stage moves from call to call, so one peer's credit frees it.
  LL_EP_PORTABLE Lines stage(Kind kind, int slot, int remote_index, int part) const {
    return staging + (kind * kSlots + slot) * staging_size +
           (remote_index * parts + part) * stage_sizes[kind];
  }

  // Below 32 KiB, another block saves less than it costs.
  LL_EP_PORTABLE Lines least_part(Kind kind) const {
    return stage_sizes[kind] < 256 ? stage_sizes[kind] : 256;
  }
};

}  // namespace ll_ep::internode_ll

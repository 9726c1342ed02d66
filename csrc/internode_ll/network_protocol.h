// The protocol with remote peers, as steps that never block. It compiles for the host too.
// A Link has start_put(), set(), equals() and has_reached(). Nothing that it sends keeps its order, except
// that a put adds to its counter after its own bytes have landed.
#pragma once

#include "internode_ll/protocol.h"

namespace ll_ep::internode_ll {

constexpr uint32_t kNotSummed = ~0u;

// Goes with every packed message, even an empty one.
struct alignas(32) MessageHeader {
  Words<uint64_t> header;
  uint32_t first_return_row;  // Dispatch: where the peer is to put its combine's rows.
  uint32_t global_scale;      // Dispatch: as in Mailbox.
  // Dispatch: where those rows lie in its forwarder's room, if they are summed there.
  uint32_t first_summed_row = kNotSummed;
  bool is_node_sum = false;  // Combine: it answers for all ranks of its node.
};

// For one remote peer and one kind.
struct alignas(128) RemoteMailbox {
  MessageHeader message_headers[kSlots];
  uint64_t landed[kSlots];
  Epoch credits[kSlots];

  // This rank writes the rest.
  MessageHeader outgoing[kSlots];
  Epoch returned[kSlots];
  uint64_t promised[kSlots];  // What the peer's `landed` will come to.
  uint64_t bytes_sent;
  uint32_t packed_parts;  // Of the message that is being packed.
};

// Each put of a call adds its number of lines to `landed`, and the message header adds what is missing to
// this. So it is reached when all have landed, in whatever order and however the packed message was cut.
LL_EP_PORTABLE uint64_t total_after(Epoch epoch) { return epoch << 31; }

template <typename Link>
struct NetworkProtocol {
  Link link;
  RemoteMailbox* mailboxes;

  LL_EP_PORTABLE RemoteMailbox& of(int peer, int kind) const { return mailboxes[mailbox_index(peer, kind)]; }

  // The peer has drained the last call in this slot. So that call's puts have also left our staging.
  LL_EP_PORTABLE bool has_credit(Kind kind, int peer, Epoch epoch) const {
    return epoch <= kSlots || link.has_reached(&of(peer, kind).credits[slot_of(epoch)], epoch - kSlots);
  }

  // Each credit goes once: a repeat could land after the next one, and take it back.
  LL_EP_PORTABLE void return_credits(int peer, const EpochPerSlot (&drained)[kKinds]) const {
    for (int kind = 0; kind < kKinds; ++kind) {
      for (int slot = 0; slot < kSlots; ++slot) {
        Epoch& returned = of(peer, kind).returned[slot];
        if (returned == drained[kind].word[slot]) continue;
        returned = drained[kind].word[slot];
        link.set(peer, &of(link.rank, kind).credits[slot], returned);
      }
    }
  }

  LL_EP_PORTABLE uint64_t* counter(Kind kind, Epoch epoch) const {
    return &of(link.rank, kind).landed[slot_of(epoch)];
  }

  // Needs the credit.
  LL_EP_PORTABLE void post_message_header(Kind kind, int peer, Epoch epoch, const MessageHeader& header,
                                          Lines message_size) const {
    MessageHeader& outgoing = of(peer, kind).outgoing[slot_of(epoch)];
    outgoing = header;
    uint64_t& promised = of(peer, kind).promised[slot_of(epoch)];
    link.start_put(peer, &of(link.rank, kind).message_headers[slot_of(epoch)], &outgoing,
                   counter(kind, epoch), total_after(epoch) - promised - message_size);
    promised = total_after(epoch);
  }

  // The counter cannot pass this before our credit, so equality serves, and survives a wrap.
  LL_EP_PORTABLE bool has_landed(Kind kind, int peer, Epoch epoch) const {
    return link.equals(&of(peer, kind).landed[slot_of(epoch)], total_after(epoch));
  }

  LL_EP_PORTABLE const MessageHeader& message_header(Kind kind, int peer, Epoch epoch) const {
    return of(peer, kind).message_headers[slot_of(epoch)];
  }
};

}  // namespace ll_ep::internode_ll

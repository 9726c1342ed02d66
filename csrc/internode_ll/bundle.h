// A bundle is all that a dispatch sends to one remote node, with each token once. It is put to the rank of
// the sender's own index there, the forwarder, which makes each neighbour's packed message from it.
#pragma once

#include "common/row_split.h"
#include "internode_ll/network_protocol.h"

namespace ll_ep::internode_ll {

struct alignas(kLineBytes) BundleHead {
  uint32_t rows;
  Lines row_size;
  RowSplit split;
  uint32_t forwarded_parts;  // The forwarder counts them here.
};

// For one rank of the node.
struct alignas(kLineBytes) Parcel {
  MessageHeader message_header;
  Lines routing, routing_size;
  bool is_sent;  // False if the sender has masked that rank.
};

// A row's place in one rank's packed message.
using RowPlace = uint32_t;
constexpr RowPlace kNoPlace = ~0u;

// The head, the parcels, the rows, each row's place for each rank, and then each rank's routing.
struct Bundle {
  char* start;
  int node_size;

  LL_EP_PORTABLE BundleHead& head() const { return *advance<BundleHead>(start, 0); }
  LL_EP_PORTABLE Parcel& parcel(int on_node) const { return *advance<Parcel>(start, 1 + on_node); }
  LL_EP_PORTABLE Lines rows_offset() const { return 1 + node_size; }
  LL_EP_PORTABLE RowPlace* places(const BundleHead& head) const {
    return advance<RowPlace>(start, rows_offset() + head.rows * head.row_size);
  }
  LL_EP_PORTABLE Lines routings_offset(const BundleHead& head) const {
    return rows_offset() + head.rows * head.row_size +
           ceil_div(head.rows * node_size, kLineBytes / sizeof(RowPlace));
  }
};

// For one peer. Each array ends in the slots.
struct alignas(kLineBytes) ForwardingMailbox {
  // A remote peer that has this rank's index writes these two.
  Epoch bundles[kSlots];  // The last that has landed.
  Epoch node_credits[kKinds][kSlots];

  // A remote peer's forwarder writes these two. The second tells a silent peer from a silent forwarder: it
  // has the last call for which the forwarder has looked out.
  Epoch forwarded[kSlots];
  Epoch attended[kSlots];

  // A same-node peer's combine header, once its rows are where they would be summed. See node_sums.cuh.
  Words<uint64_t> offers[kSlots];

  // This rank's blocks count in the rest.
  uint32_t claimed_parts[kSlots];
  uint32_t packed_parts;
};

// Nodes are runs of `node_size` ranks. A remote node's index leaves out that of the rank that asks.
struct Forwarding {
  ForwardingMailbox* mailboxes;
  int node_size;  // Zero if the buffer sends no bundles.
  int remote_nodes;
  int parts;  // The blocks that forward one bundle.
  Lines bundles, bundle_size, slot_size;
  bool may_sum;  // The caller lets a combine sum within a node.

  LL_EP_PORTABLE int first_of_node(int rank) const { return rank - rank % node_size; }
  LL_EP_PORTABLE int remote_node(int of, int rank) const {
    return of / node_size - (of / node_size > rank / node_size);
  }
  LL_EP_PORTABLE int remote_index(int peer, int rank) const { return peer - (peer > rank) * node_size; }
  // The rank that forwards for `rank` there, and for which `rank` forwards.
  LL_EP_PORTABLE int partner(int rank, int remote_node) const {
    return (remote_node + (remote_node >= rank / node_size)) * node_size + rank % node_size;
  }
  LL_EP_PORTABLE int forwarder(int source, int rank) const {
    return first_of_node(rank) + source % node_size;
  }

  // The forwarder's credit frees both.
  LL_EP_PORTABLE Lines outgoing(int slot, int remote_node) const {
    return bundles + slot * slot_size + 2 * remote_node * bundle_size;
  }
  LL_EP_PORTABLE Lines landing(int slot, int remote_node) const {
    return outgoing(slot, remote_node) + bundle_size;
  }
};

}  // namespace ll_ep::internode_ll

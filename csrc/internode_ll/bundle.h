// A bundle is all that a dispatch sends to one remote node, with each token once. It is put to the rank of
// the sender's own index there, the forwarder, which makes each neighbour's packed message from it.
#pragma once

#include "internode_ll/network_protocol.h"

namespace ll_ep::internode_ll {

// A bundle has one for each rank of the node, then the rows, and then what each parcel points to.
struct alignas(kLineBytes) Parcel {
  MessageHeader message_header;
  Lines routing;  // After the routing comes, for each of the message's rows, its place among the bundle's.
  Lines routing_size, message_size;
  Divisor row_size;
  bool is_sent;              // False if the sender has masked that rank.
  uint32_t forwarded_parts;  // The forwarder counts them here.
};

using RowPlace = uint16_t;

// For one remote peer. Each array has a word for a dispatch slot.
struct alignas(kLineBytes) ForwardingMailbox {
  Epoch bundles[kSlots];  // The last that has landed from that peer, if this rank is its forwarder.

  // Its forwarder writes these two. The second tells a silent peer from a silent forwarder: it has the last
  // call for which the forwarder has looked out.
  Epoch forwarded[kSlots];
  Epoch attended[kSlots];

  // This rank's blocks count in the rest.
  uint32_t claimed_parts[kSlots];
  uint32_t packed_items;
  Lines packed_routing;
};

// Nodes are runs of `node_size` ranks. A remote node's index leaves out that of the rank that asks.
struct Forwarding {
  ForwardingMailbox* mailboxes;
  int node_size;  // Zero if the buffer sends no bundles.
  int remote_nodes;
  int parts;  // The blocks that forward to one neighbour.
  Lines bundles, bundle_size, slot_size;

  LL_EP_PORTABLE int first_of_node(int rank) const { return rank - rank % node_size; }
  LL_EP_PORTABLE int remote_node(int of, int rank) const {
    return of / node_size - (of / node_size > rank / node_size);
  }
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

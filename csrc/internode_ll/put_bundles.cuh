// Routes and packs a bundle for each remote node, before the send. The block that finishes one puts it whole.
#pragma once

#include "internode_ll/message_part.cuh"
#include "internode_ll/message_routing.cuh"
#include "internode_ll/outgoing_rows.cuh"
#include "internode_ll/peer_waiter.cuh"

namespace ll_ep::internode_ll {

template <typename Link>
class BundlePart {
 public:
  // The whole block calls it.
  __device__ __forceinline__ BundlePart(const PutDispatch& params, Epoch epoch, int remote_node, int part)
      : params_(params),
        window_(params.wait.window),
        forwarding_(params.wait.network.forwarding),
        epoch_(epoch),
        part_(part),
        node_size_(forwarding_.node_size),
        forwarder_(forwarding_.partner(window_.rank, remote_node)),
        first_peer_(forwarding_.first_of_node(forwarder_)),
        bundle_{advance(window_.base, forwarding_.outgoing(slot_of(epoch), remote_node)), node_size_},
        wanted_(params.tokens, [&](int token) { return choices_on_node(token); }),
        head_{wanted_.rows, params.shape.row_size, params.row_split} {}

  __device__ __forceinline__ void run() const {
    __shared__ int claimed_pieces;
    if (threadIdx.x == 0) claimed_pieces = 0;
    const bool routes = part_ < node_size_ && RoutingWarps::include_this_one();
    const uint32_t earlier_choices = routes ? choices_below(params_, first_peer_) : 0;
    wait_until_opened<kDispatch>(window_, epoch_);
    const bool is_sent = !is_masked(window_, kDispatch, forwarder_);
#pragma unroll 1
    for (int on_node = part_; routes && on_node < node_size_; on_node += params_.parts)
      make_parcel(on_node, earlier_choices, is_sent);
    // Where blocks abound, those that make a parcel do no more.
    const int without_rows = params_.parts > 2 * node_size_ ? node_size_ : 0;
    if (is_sent && part_ >= without_rows) {
      Stretch share =
          Stretch::part_of(head_.rows * head_.row_size, part_ - without_rows, params_.parts - without_rows,
                           advance(bundle_.start, bundle_.rows_offset()));
      share.claimed_pieces = &claimed_pieces;
      OutgoingRows(params_, wanted_, 0).pack(share);
    }
    if (is_sent && part_ == 0 && threadIdx.x == 0) bundle_.head() = head_;
    __syncthreads();
    if (is_sent && warp_index() == 0) put_if_last();
  }

 private:
  __device__ __forceinline__ unsigned choices_on_node(int token) const {
    return choices_on(params_, token, first_peer_, node_size_);
  }

  // A rank has at most an entry for each of its choices, and its routing may end in a partial line.
  __device__ __forceinline__ Lines routing_offset(int on_node, uint32_t earlier_on_node) const {
    const Shape& shape = params_.shape;
    return bundle_.routings_offset(head_) + on_node * (shape.entries_offset + 1) +
           earlier_on_node * shape.entry_bytes() / kLineBytes;
  }

  // The handle needs the routing even if the bundle is not sent.
  __device__ __forceinline__ void make_parcel(int on_node, uint32_t earlier_choices, bool is_sent) const {
    const NodeSums& sums = params_.wait.sums;
    const int peer = first_peer_ + on_node;
    const uint32_t earlier_on_node = choices_below(params_, peer) - earlier_choices;
    const uint32_t first_node_row = first_return_row_after(params_, earlier_choices);
    const Lines routing = routing_offset(on_node, earlier_on_node);
    const auto on_token = [&](int token, unsigned theirs, uint32_t row) {
      const unsigned on_any = choices_on_node(token);
      if (!on_any || !is_sent) return;
      const uint32_t node_row = wanted_.row_of(token);
      bundle_.places(head_)[node_row * node_size_ + on_node] = theirs ? row : kNoPlace;
      for (unsigned rest = sums.most_terms ? theirs : 0; rest; rest &= rest - 1) {
        const int k = __ffs(rest) - 1;
        sums.sum_rows[token * params_.shape.topk.value + k] =
            k == answered_among(params_, on_any) ? first_node_row + node_row : Sent::kSummed;
      }
    };
    char* const place = is_sent ? advance(bundle_.start, routing)
                                : outbox_of(params_, forwarding_.remote_index(peer, window_.rank));
    const MessageSizes sizes =
        MessageRouting(params_, peer, first_node_row + earlier_on_node, place).write(on_token);
    if (threadIdx.x != 0 || !is_sent) return;
    MessageHeader header =
        message_header_of(params_, epoch_, sizes.entries, first_node_row + earlier_on_node);
    if (sums.most_terms) header.first_summed_row = earlier_on_node;
    bundle_.parcel(on_node) = {header, routing, sizes.routing, !is_masked(window_, kDispatch, peer)};
  }

  // A whole warp calls it.
  __device__ __forceinline__ void put_if_last() const {
    if (!is_last_part(&forwarding_.mailboxes[forwarder_].packed_parts, params_.parts)) return;
    const size_t bytes = size_t{routing_offset(node_size_, wanted_.choices)} * kLineBytes;
    RemoteMailbox& mailbox = params_.wait.network.mailboxes[mailbox_index(forwarder_, kDispatch)];
    if (lane_index() == 0) ptx::add_between_blocks(&mailbox.bytes_sent, bytes);
    const int slot = slot_of(epoch_);
    const Lines landing = forwarding_.landing(slot, forwarding_.remote_node(window_.rank, forwarder_));
    Link(window_).warp_start_put_and_set(forwarder_, advance(window_.base, landing), bundle_.start, bytes,
                                         &forwarding_.mailboxes[window_.rank].bundles[slot], epoch_);
  }

  const PutDispatch& params_;
  const Window& window_;
  const Forwarding& forwarding_;
  const Epoch epoch_;
  const int part_, node_size_, forwarder_, first_peer_;
  const Bundle bundle_;
  const WantedTokens wanted_;
  const BundleHead head_;
};

template <typename Link>
__device__ __forceinline__ void put_bundles(const PutDispatch& params) {
  const Epoch epoch = start_put<Link, kDispatch>(params.wait);
  const Forwarding& forwarding = params.wait.network.forwarding;
  // Each node starts at the next one, so that they do not all crowd one NIC.
  const int own_node = params.wait.window.rank / forwarding.node_size;
#pragma unroll 1
  for (int item = first_put_item(); item < forwarding.remote_nodes * params.parts; item += gridDim.x)
    BundlePart<Link>(params, epoch, (item / params.parts + own_node) % forwarding.remote_nodes,
                     item % params.parts)
        .run();
}

}  // namespace ll_ep::internode_ll

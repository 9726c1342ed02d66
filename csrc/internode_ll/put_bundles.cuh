// Packs a bundle for each remote node. The block that finishes one puts it, as one message.
#pragma once

#include "internode_ll/masks.cuh"
#include "internode_ll/packing.cuh"
#include "internode_ll/wanted_tokens.cuh"

namespace ll_ep::internode_ll {

// Each remote peer stands for several items: the first makes its parcel, and the rest pack its node's rows.
template <typename Link>
class BundleItem {
 public:
  __device__ __forceinline__ BundleItem(const PutDispatch& params, Epoch epoch, int item)
      : params_(params),
        window_(params.window),
        forwarding_(params.network.forwarding),
        epoch_(epoch),
        part_(item / params.network.remote_peers),
        peer_(window_.topology().remote_peers[item % params.network.remote_peers]),
        first_peer_(forwarding_.first_of_node(peer_)),
        forwarder_(forwarding_.forwarder(window_.rank, peer_)),
        bundle_(advance(window_.base,
                        forwarding_.outgoing(slot_of(epoch), forwarding_.remote_node(peer_, window_.rank)))) {
  }

  __device__ __forceinline__ void run() const {
    if (is_masked(window_, kDispatch, forwarder_)) return;
    const Lines rows_end = part_ == 0 ? make_parcel() : pack_rows();
    __syncthreads();
    if (warp_index() == 0) put_if_last(rows_end);
  }

 private:
  __device__ __forceinline__ ForwardingMailbox& mailbox() const { return forwarding_.mailboxes[forwarder_]; }

  __device__ __forceinline__ Lines end_of(const WantedTokens& on_node) const {
    return forwarding_.node_size + on_node.rows * params_.shape.row_size;
  }

  __device__ __forceinline__ Lines pack_rows() const {
    const int node_size = forwarding_.node_size, parts = params_.parts - 1;
    const WantedTokens on_node(params_, first_peer_, node_size);
    const auto token_of = [&](uint32_t row) { return on_node.token_of(row); };
    pack_part(RoutingAndRows{nullptr, 0, encoded_rows(params_, epoch_), params_.row_size, token_of},
              on_node.rows * params_.shape.row_size, (peer_ - first_peer_) * parts + part_ - 1,
              node_size * parts, advance(bundle_, node_size));
    return end_of(on_node);
  }

  __device__ __forceinline__ Lines make_parcel() const {
    __shared__ Lines earlier_routing;
    const WantedTokens on_peer(params_, peer_, 1);
    const MessageSizes sizes(params_.shape, on_peer);
    const Lines places_size = ceil_div(on_peer.rows * sizeof(RowPlace), kLineBytes);
    if (threadIdx.x == 0) earlier_routing = atomicAdd(&mailbox().packed_routing, sizes.routing + places_size);
    const WantedTokens on_node(params_, first_peer_, forwarding_.node_size);

    const Lines routing = end_of(on_node) + earlier_routing;
    RowPlace* const places = advance<RowPlace>(bundle_, routing + sizes.routing);
    const auto on_row = [&](uint32_t row, int token) { places[row] = on_node.row_of(token); };
    const uint32_t first_return_row =
        on_peer.rows ? write_routing(params_, peer_, advance(bundle_, routing), on_row) : 0;
    if (threadIdx.x == 0) {
      const Words<uint64_t> header = header_words(epoch_, {params_.shape.signature, sizes.entries});
      *advance<Parcel>(bundle_, peer_ - first_peer_) = {
          {header, first_return_row, own_global_scale(window_, epoch_)},
          routing,
          sizes.routing,
          sizes.whole,
          params_.row_size,
          !is_masked(window_, kDispatch, peer_),
          0};
    }
    return end_of(on_node);
  }

  // A whole warp calls it.
  __device__ __forceinline__ void put_if_last(Lines rows_end) const {
    const uint32_t items = forwarding_.node_size * params_.parts;
    Lines size = 0;
    if (lane_index() == 0 && ptx::count_arrival(&mailbox().packed_items) + 1 == items) {
      size = rows_end + atomicExch(&mailbox().packed_routing, 0);
      ptx::store_relaxed(&mailbox().packed_items, 0u);
      params_.network.mailboxes[mailbox_index(forwarder_, kDispatch)].bytes_sent +=
          uint64_t{size} * kLineBytes;
    }
    if (!(size = __shfl_sync(kAllLanes, size, 0))) return;
    const int slot = slot_of(epoch_);
    const Lines landing = forwarding_.landing(slot, forwarding_.remote_node(window_.rank, forwarder_));
    Link(window_).warp_start_put_and_set(forwarder_, advance(window_.base, landing), bundle_,
                                         size_t{size} * kLineBytes,
                                         &forwarding_.mailboxes[window_.rank].bundles[slot], epoch_);
  }

  const PutDispatch& params_;
  const Window& window_;
  const Forwarding& forwarding_;
  const Epoch epoch_;
  const int part_, peer_, first_peer_, forwarder_;
  char* const bundle_;
};

// The wait kernel has seen the credit of every rank that the bundles are for.
template <typename Link>
__device__ __forceinline__ void put_bundles(const PutDispatch& params) {
  ptx::follow_previous_kernel();
  const Epoch epoch = *params.handle.epoch;
#pragma unroll 1
  for (int item = blockIdx.x; item < params.network.remote_peers * params.parts; item += gridDim.x)
    BundleItem<Link>(params, epoch, item).run();
}

}  // namespace ll_ep::internode_ll

// Packs each remote peer's message into its stages, and puts it. A block takes one part of one message.
#pragma once

#include "internode_ll/packing.cuh"
#include "internode_ll/wait_kernel.cuh"
#include "internode_ll/wanted_tokens.cuh"

namespace ll_ep::internode_ll {

template <typename Link, Kind kKind>
class MessagePart {
 public:
  int remote_index, peer, part;

  // Each rank starts at another peer, so that they do not all crowd one NIC.
  __device__ __forceinline__ MessagePart(const Window& window, const NetworkWindow& network, Epoch epoch,
                                         int item, int parts)
      : remote_index((item / parts + window.rank) % network.remote_peers),
        peer(window.topology().remote_peers[remote_index]),
        part(item % parts),
        window_(window),
        network_(network),
        protocol_{Link(window), network.mailboxes},
        epoch_(epoch),
        parts_(parts) {}

  // The first part has the message header, and at least the first `front` lines. False if this one has
  // nothing.
  __device__ __forceinline__ bool take_share(Lines size, Lines front = 0) {
    const Lines share = max(Lines(ceil_div(size, parts_)), max(network_.least_part(kKind), front));
    size_ = size, filled_parts_ = ceil_div(size, share), first_ = part * share,
    end_ = min(size, first_ + share);
    return part == 0 || first_ < end_;
  }

  // Where the first block of this kernel does the wait kernel's work. It bounds this wait too, by a mask.
  __device__ __forceinline__ bool wait_for_credit() const {
    bool is_live = false;
    if (threadIdx.x == 0)
      while ((is_live = !is_masked(window_, kKind, peer)) && !protocol_.has_credit(kKind, peer, epoch_))
        __nanosleep(100);
    return __syncthreads_or(is_live);
  }

  // Needs the peer's credit.
  template <typename Contents>
  __device__ __forceinline__ void put(const Contents& contents, Lines target, Header header,
                                      uint32_t first_return_row = 0, uint32_t global_scale = 0) const {
    if (size_ > network_.parts * network_.stage_sizes[kKind]) {
      put_in_rounds(contents, target);
    } else if (size_) {
      pack(contents, first_, end_, advance(stage(0), first_));
      if (is_last_to_pack())
        protocol_.link.block_start_put(peer, advance(window_.base, target), stage(0),
                                       size_t{size_} * kLineBytes, protocol_.counter(kKind, epoch_), size_);
    }
    if (part == 0 && threadIdx.x == 0) {
      protocol_.post_message_header(kKind, peer, epoch_, header, first_return_row, size_, global_scale);
      protocol_.of(peer, kKind).bytes_sent += uint64_t{size_} * kLineBytes + sizeof(MessageHeader);
    }
  }

 private:
  // A peer's stages lie together.
  __device__ __forceinline__ char* stage(int index) const {
    return advance(window_.base, network_.stage(kKind, slot_of(epoch_), remote_index, index));
  }

  // A message is one put, since over libfabric NVSHMEM 3.4.5 fences in each: see its nvshmemt_put_signal().
  __device__ __forceinline__ bool is_last_to_pack() const {
    if (filled_parts_ == 1) return true;
    uint32_t* const packed = &protocol_.of(peer, kKind).packed_parts;
    __syncthreads();
    const bool is_last = threadIdx.x == 0 && ptx::count_arrival(packed) + 1 == filled_parts_;
    if (is_last) ptx::store_relaxed(packed, 0u);
    return __syncthreads_or(is_last);
  }

  template <typename Contents>
  __device__ __forceinline__ void put_in_rounds(const Contents& contents, Lines target) const {
    const Lines stage_size = network_.stage_sizes[kKind];
    uint64_t* const counter = protocol_.counter(kKind, epoch_);
#pragma unroll 1
    for (Lines first = first_; first < end_; first += stage_size) {
      const Lines lines = min(end_ - first, stage_size);
      char* const place = advance(window_.base, target + first);
      const size_t bytes = size_t{lines} * kLineBytes;
      pack(contents, first, first + lines, stage(part));
      if (first + lines < end_) {
        protocol_.link.block_put(peer, place, stage(part), bytes, counter, lines);
      } else {
        protocol_.link.block_start_put(peer, place, stage(part), bytes, counter, lines);
      }
    }
  }

  const Window& window_;
  const NetworkWindow& network_;
  const NetworkProtocol<Link> protocol_;
  const Epoch epoch_;
  const int parts_;
  Lines size_, first_, end_;
  uint32_t filled_parts_;
};

template <typename Link>
__device__ __forceinline__ void put_dispatch(const PutDispatch& params) {
  const Window& window = params.window;
  ptx::follow_previous_kernel();
  const Epoch epoch = *params.handle.epoch;
#pragma unroll 1
  for (int item = blockIdx.x; item < params.network.remote_peers * params.parts; item += gridDim.x) {
    MessagePart<Link, kDispatch> message(window, params.network, epoch, item, params.parts);
    if (is_masked(window, kDispatch, message.peer)) continue;
    const WantedTokens wanted(params, message.peer, 1);
    const MessageSizes sizes(params.shape, wanted);
    if (!message.take_share(sizes.whole, sizes.routing)) continue;
    char* const routing = advance(params.outbox, message.remote_index * params.shape.rows_offset);
    uint32_t first_return_row = 0;
    if (message.part == 0 && wanted.rows) {
      first_return_row = write_routing(params, message.peer, routing, [](uint32_t, int) {});
      __syncthreads();
    }
    const auto token_of = [&](uint32_t row) { return wanted.token_of(row); };
    message.put(
        RoutingAndRows{routing, sizes.routing, encoded_rows(params, epoch), params.row_size, token_of},
        window.inbox(slot_of(epoch), window.rank), {params.shape.signature, sizes.entries}, first_return_row,
        own_global_scale(window, epoch));
  }
}

// The rows that a combine returns to one peer.
class ReturningRows {
 public:
  Lines size, target;
  Header header;

  __device__ __forceinline__ ReturningRows(const PutCombine& params, Epoch epoch, int peer)
      : params_(params) {
    const Window& window = params.wait.window;
    const RemoteRoutes remote = params.handle.remote_routes[peer];
    const bool is_whole = params.shape.is_whole(*params.handle.receipt);
    // A dispatch that was not received whole leaves these unwritten. They must not turn into stray writes.
    const uint64_t start = uint64_t{remote.first_return_row} * params.shape.row_size;
    const uint64_t lines = uint64_t{remote.count} * params.shape.row_size;
    const bool in_bounds = is_whole && uint64_t{remote.first} + remote.count <= params.shape.max_routes &&
                           start + lines <= window.combine_rows_size();
    first_route_ = remote.first;
    size = in_bounds ? lines : 0;
    target = window.combine_rows(slot_of(epoch), window.rank) + start;
    header = {params.shape.combine_signature(is_whole), static_cast<uint32_t>(*params.handle.epoch)};
  }

  __device__ __forceinline__ uint4 load(Lines line, int vector) const {
    if (params_.remote_rows) {
      const uint64_t first_line = uint64_t{first_route_} * params_.row_size.value;
      return reinterpret_cast<const uint4*>(params_.remote_rows)[(first_line + line) * kLineVectors + vector];
    }
    const Route route = params_.handle.routes[first_route_ + params_.row_size.quotient(line)];
    const uint32_t column = params_.row_size.remainder(line) * kLineVectors + vector;
    const bool exists = ExpertRows::contains(params_.shape, route) &&
                        column < params_.shape.hidden * sizeof(uint16_t) / sizeof(uint4);
    return exists ? params_.x.row(route)[column] : uint4{};
  }

 private:
  const PutCombine& params_;
  uint32_t first_route_;
};

template <typename Link>
__device__ __forceinline__ void put_combine(const PutCombine& params) {
  const Window& window = params.wait.window;
  const NetworkWindow& network = params.wait.network;
  ptx::follow_previous_kernel();
  const Epoch epoch =
      params.waits ? number_of_send(window.state().send_counters[kCombine]) : *params.wait.epoch;
  if (params.waits && blockIdx.x == 0) PeerWaiter<Link>(params.wait).run();
#pragma unroll 1
  for (int item = blockIdx.x; item < network.remote_peers * params.parts; item += gridDim.x) {
    MessagePart<Link, kCombine> message(window, network, epoch, item, params.parts);
    const ReturningRows rows(params, epoch, message.peer);
    if (!message.take_share(rows.size)) continue;
    if (params.waits ? message.wait_for_credit() : !is_masked(window, kCombine, message.peer))
      message.put(rows, rows.target, rows.header);
  }
}

}  // namespace ll_ep::internode_ll

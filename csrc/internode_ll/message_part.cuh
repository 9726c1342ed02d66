// A block's part in packing one remote peer's message into its stages, and in putting it.
#pragma once

#include "internode_ll/packing.cuh"
#include "internode_ll/parameters.h"

namespace ll_ep::internode_ll {

// The first block waits for the credits, so it is the last to get work.
__device__ __forceinline__ int first_put_item() { return gridDim.x - 1 - blockIdx.x; }

template <typename Link, Kind kKind>
class MessagePart {
 public:
  const int remote_index, peer, part;

  // Each rank starts at another peer, so that they do not all crowd one NIC.
  __device__ __forceinline__ static int remote_index_of(const WaitKernel& wait, int turn) {
    return (turn + wait.window.rank) % wait.network.remote_peers;
  }

  __device__ __forceinline__ MessagePart(const WaitKernel& wait, Epoch epoch, int remote_index, int part,
                                         int parts)
      : remote_index(remote_index),
        peer(wait.window.topology().remote_peers[remote_index]),
        part(part),
        window_(wait.window),
        network_(wait.network),
        protocol_{Link(wait.window), wait.network.mailboxes},
        epoch_(epoch),
        parts_(parts) {}

  // The first part has the message header, and at least the first `front` lines. False if this one is empty.
  __device__ __forceinline__ bool take_share(Lines size, Lines front = 0) {
    const Lines share = max(Lines(ceil_div(size, parts_)), max(network_.least_part(kKind), front));
    size_ = size, filled_parts_ = ceil_div(size, share), first_ = part * share,
    end_ = min(size, first_ + share);
    return part == 0 || first_ < end_;
  }

  // Needs the peer's credit. The whole block is to run `pack(stretch)`.
  template <typename Pack>
  __device__ __forceinline__ void put(Pack pack, Lines target, const MessageHeader& header) const {
    const Lines stage_size = network_.stage_sizes[kKind];
    const bool fits = size_ <= network_.parts * stage_size;
    const Lines step = fits ? size_ : stage_size;
#pragma unroll 1
    for (Lines first = first_; first < end_; first += step) {
      const Stretch stretch{first, min(first + step, end_), fits ? advance(stage(0), first) : stage(part)};
      pack(stretch);
      if (fits && !is_last_to_pack()) break;
      send(fits ? Stretch{0, size_, stage(0)} : stretch, target, stretch.end < end_);
    }
    if (part == 0 && threadIdx.x == 0) {
      protocol_.post_message_header(kKind, peer, epoch_, header, size_);
      ptx::add_between_blocks(&protocol_.of(peer, kKind).bytes_sent,
                              uint64_t{size_} * kLineBytes + sizeof(MessageHeader));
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
    __syncthreads();
    return __syncthreads_or(warp_index() == 0 &&
                            is_last_part(&protocol_.of(peer, kKind).packed_parts, filled_parts_));
  }

  __device__ __forceinline__ void send(const Stretch& packed, Lines target, bool reuses_stage) const {
    const Lines lines = packed.end - packed.first;
    char* const place = advance(window_.base, target + packed.first);
    const size_t bytes = size_t{lines} * kLineBytes;
    uint64_t* const counter = protocol_.counter(kKind, epoch_);
    if (reuses_stage) {
      protocol_.link.block_put(peer, place, packed.target, bytes, counter, lines);
    } else {
      protocol_.link.block_start_put(peer, place, packed.target, bytes, counter, lines);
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

}  // namespace ll_ep::internode_ll

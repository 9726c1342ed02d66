// A buffer as the host holds it, made from Python's layout.
#pragma once

#include <array>

#include "comm/region_binding.h"
#include "internode_ll/kernels.h"

namespace ll_ep::internode_ll {

inline Lines lines(const py::handle& object, const char* name) {
  return static_cast<Lines>(field<int64_t>(object, name) / kLineBytes);
}

// Built at run time, from network.nvshmem.cu.
struct NetworkKernels {
  CUfunction wait_kernel, put_dispatch, put_bundles, put_combine;
};

// One rank's buffer on one device.
struct Endpoint {
  // A field of each mailbox: the bytes from the buffer's start to the first, and from each to the next.
  using MailboxField = std::pair<int64_t, int64_t>;

  Window window;
  CellLayout cells{};
  int most_flagged_bytes = 0;  // That may return to this rank in cells. Zero if it cannot use flags.
  NetworkWindow network{};
  int least_saved_bytes = 0;  // For a dispatch to go in bundles.
  NetworkKernels network_kernels{};
  Launcher launcher;

  Endpoint(const py::object& memory, uint64_t timeout_ns, const py::object& layout, int device, int max_sms) {
    const Region region = region_of(memory, timeout_ns);
    window = {region,
              reinterpret_cast<Mailbox*>(region.base + sizeof(LocalState)),
              lines(layout, "inboxes_offset"),
              lines(layout, "inbox_bytes"),
              lines(layout, "combine_slots_offset"),
              lines(layout, "combine_slot_bytes"),
              lines(layout, "writer_region_bytes")};
    network.mailboxes = reinterpret_cast<RemoteMailbox*>(window.mailboxes + kKinds * window.ranks);
    network.forwarding.mailboxes =
        reinterpret_cast<ForwardingMailbox*>(network.mailboxes + kKinds * window.ranks);
    require_room("control words", offset_of(network.forwarding.mailboxes + window.ranks),
                 field<int64_t>(layout, "cells_offset"));
    const DeviceGuard guard(device);
    launcher = {device, max_sms, runs_hopper_code(device), nullptr};
    place_cells(layout);
    preload_dispatch_send_recv();
    preload_token_send_recv();
    preload_compact_send_recv();
    preload_combine_send_recv();
    preload_dispatch_send();
    preload_dispatch_recv();
    preload_token_send();
    preload_token_recv();
    preload_compact_send();
    preload_compact_recv();
    preload_combine_send();
    preload_combine_send_signalled();
    preload_combine_recv();
    preload_combine_recv_biased();
    preload_wait_kernel();
  }

  void connect(const py::object& layout, const py::object& stages, const std::array<Address, 4>& kernels,
               bool may_sum) {
    network.remote_peers = field(stages, "remote_peers"), network.parts = field(stages, "parts");
    network.staging = lines(layout, "staging_offset"), network.staging_size = lines(layout, "staging_bytes");
    network.stage_sizes[kDispatch] = lines(stages, "dispatch_stage_bytes");
    network.stage_sizes[kCombine] = lines(stages, "combine_stage_bytes");
    const int node_size = field(stages, "node_size"), remote_nodes = field(stages, "remote_nodes");
    network.forwarding = {network.forwarding.mailboxes,
                          node_size,
                          remote_nodes,
                          node_size ? std::clamp(launcher.max_sms / remote_nodes, 1, kMostBundleParts) : 0,
                          network.staging + lines(stages, "bundles_offset"),
                          lines(stages, "bundle_bytes"),
                          network.staging_size,
                          may_sum && node_size};
    least_saved_bytes = field(stages, "least_saved_bytes");
    const auto kernel = [&](int index) { return at<CUfunc_st>(kernels[index]); };
    network_kernels = {kernel(0), kernel(1), kernel(2), kernel(3)};
  }

  // Each part of a peer's message costs a block some microseconds, so with few SMs there are few.
  int parts_for_sms(int most, int sms) const {
    return std::min(most, ceil_div(2 * sms, network.remote_peers));
  }

  MailboxField masks() const { return {offset_of(&window.mailboxes->masked), sizeof(Mailbox)}; }
  MailboxField bytes_sent() const {
    return {offset_of(&network.mailboxes->bytes_sent), sizeof(RemoteMailbox)};
  }

  Launcher on(Address stream) const {
    Launcher on_stream = launcher;
    on_stream.stream = reinterpret_cast<cudaStream_t>(stream);
    return on_stream;
  }

  bool has_peer_waiter() const { return network.remote_peers || window.writer_region; }

  WaitKernel wait_of(Phase phase, const Handle& handle, Epoch* epoch, Expected expected, const NodeSums& sums,
                     Counters<int64_t> waited_ns = {}) const {
    return {window,
            network,
            phase,
            epoch,
            handle,
            waited_ns,
            expected.may_have_bundles,
            phase == Phase::kDispatchReceive && expected.has_bundles,
            sums};
  }

  void launch_wait(Address stream, const WaitKernel& params) const {
    if (!network.remote_peers) return launch_wait_kernel(on(stream), params);
    // Peers may have far more tokens than this rank, so its own have no say.
    const bool forwards = params.phase == Phase::kDispatchReceive && params.may_have_bundles;
    const int blocks =
        std::min(forwards ? network.forwarding.remote_nodes * network.forwarding.parts : 1, launcher.max_sms);
    on(stream).launch(network_kernels.wait_kernel, Grid::of(blocks, forwards ? kPutWarps : kWaitWarps),
                      params);
  }

 private:
  void place_cells(const py::object& layout) {
    cells.inbox_size = field<uint32_t>(layout, "inbox_cells");
    cells.combine_slots = cells.inbox(kSlots, 0, window.ranks);
    cells.combine_slot_size = field<uint32_t>(layout, "combine_slot_cells");
    const uint32_t count = cells.combine_slot(kSlots);
    const Lines start = lines(layout, "cells_offset");
    require_room("cells", count * sizeof(Cell), int64_t{window.inboxes - start} * kLineBytes);
    cells.first = advance<Cell>(window.base, start);
    if (count && window.ranks <= kMaxFlaggedRanks && launcher.dependent_launch)
      most_flagged_bytes = field(layout, "most_flagged_bytes");
  }

  int64_t offset_of(const void* place) const { return static_cast<const char*>(place) - window.base; }
};

}  // namespace ll_ep::internode_ll

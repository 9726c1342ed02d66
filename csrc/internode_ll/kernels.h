// The launchers of the kernels that are built ahead.
#pragma once

#include <utility>

#include "common/launch.h"
#include "internode_ll/parameters.h"

namespace ll_ep::internode_ll {

// What this rank's own tokens suggest of a call. It only sizes the blocks, except that combine's receive
// relies on `has_flags`: the peers' numbers are known on the device alone.
struct Expected {
  int routes;
  int most_routes;  // If every rank had as many tokens as the cap allows.
  bool has_flags;
  bool may_have_bundles, has_bundles;
};

void launch_dispatch_send(const Launcher& launcher, DispatchSend params, bool has_flags);
void launch_dispatch_recv(const Launcher& launcher, DispatchRecv params, Expected expected);
void launch_token_send(const Launcher& launcher, TokenSend params, bool has_flags);
void launch_token_recv(const Launcher& launcher, TokenRecv params, Expected expected);
void launch_compact_send(const Launcher& launcher, TokenSend params, bool has_flags);
void launch_compact_recv(const Launcher& launcher, CompactRecv params, Expected expected);
void launch_combine_send(const Launcher& launcher, CombineSend params, Expected expected);
void launch_combine_send_signalled(const Launcher& launcher, CombineSend params);
void launch_combine_recv(const Launcher& launcher, CombineRecv params, Expected expected);
void launch_combine_recv_biased(const Launcher& launcher, BiasedCombineRecv params, Expected expected);
void launch_wait_kernel(const Launcher& launcher, const WaitKernel& params);

// For calls with flags. Each launches nothing, and returns false, if its call needs two kernels.
bool launch_dispatch_send_recv(const Launcher& launcher, SendRecv<DispatchSend, DispatchRecv> params,
                               Expected expected);
bool launch_token_send_recv(const Launcher& launcher, SendRecv<TokenSend, TokenRecv> params,
                            Expected expected);
bool launch_compact_send_recv(const Launcher& launcher, SendRecv<TokenSend, CompactRecv> params,
                              Expected expected);
bool launch_combine_send_recv(const Launcher& launcher, SendRecv<CombineSend, CombineRecv> params,
                              Expected expected);

// These complete the parameters for a grid of at most `max_sms` blocks.
Grid size_dispatch_send(DispatchSend& params, int max_sms, bool has_flags);
Grid size_dispatch_recv(DispatchRecv& params, int max_sms, Expected expected);
Grid size_token_send(TokenSend& params, int max_sms, bool has_flags);
Grid size_token_recv(TokenRecv& params, int max_sms, Expected expected);
Grid size_compact_recv(CompactRecv& params, int max_sms, Expected expected);
Grid size_combine_send(CombineSend& params, int max_sms, Expected expected);
Grid size_combine_recv(CombineRecv& params, int max_sms, bool is_narrow, bool has_flags);
bool sums_narrow_vectors(const CombineRecv& params, int max_sms);

// Of shared memory. Every GPU from sm_80 on gives a block that much.
constexpr int kMostCompactIndexBytes = 96 << 10;
int compact_index_bytes(const CompactRecv& params);

void preload_dispatch_send_recv();
void preload_token_send_recv();
void preload_compact_send_recv();
void preload_combine_send_recv();
void preload_dispatch_send();
void preload_dispatch_recv();
void preload_token_send();
void preload_token_recv();
void preload_compact_send();
void preload_compact_recv();
void preload_combine_send();
void preload_combine_send_signalled();
void preload_combine_recv();
void preload_combine_recv_biased();
void preload_wait_kernel();

constexpr int kWaitWarps = kMaxRanks / kWarpSize;

// A block of this many leaves each thread more registers, for kernels that do more beside holding a piece.
constexpr int kRoomyWarps = 24;

// Enough to keep memory busy on a rank that sends little and receives much.
constexpr int kMinCopyWarps = 8;

// Cells take twice the registers of their payload, and a sum keeps eight rows' cells in flight.
constexpr int kFlaggedWarps = 16;
constexpr int kOneKernelWarps = kFlaggedWarps;

// A send's blocks with payload. If it has flags, they leave the courier an SM of its own.
inline int max_working_blocks(int max_sms, bool has_flags) {
  return std::min(max_sms - (has_flags && max_sms > 2), kStamps);
}
inline int with_courier(int working_blocks, int max_sms, bool has_flags) {
  return std::min(working_blocks + has_flags, max_sms);
}

// Half the SMs send and half receive, if that gives each work item a warp. `size(blocks)` returns both grids.
template <typename Params, typename Size>
bool launch_as_one_kernel(const Launcher& launcher, void (*kernel)(Params), const Params& params,
                          Expected expected, Size size) {
  // Fewer blocks start and end sooner, so there are no more than the peers' tokens could use.
  constexpr int kLeastBlocks = 16, kItemValues = 512, kItemsPerBlock = 4;
  const int most_items =
      std::min(expected.most_routes, 1 << 16) * ceil_div(params.send.shape.hidden, kItemValues);
  const int blocks =
      std::min({launcher.max_sms / 2, kStamps, std::max(most_items / kItemsPerBlock, kLeastBlocks)});
  if (blocks < 2) return false;
  const auto [send, receive] = size(blocks);
  if (std::max(send.items, receive.items) > blocks * kOneKernelWarps) return false;
  const int warps = std::max({send.warps, receive.warps, ceil_div(most_items, blocks * kRun) * kRun});
  Grid grid = Grid::of(std::max(send.blocks, receive.blocks), std::min(warps, kOneKernelWarps));
  grid.roles = 2, grid.shared_bytes = std::max(send.shared_bytes, receive.shared_bytes);
  launcher.launch(kernel, grid, params);
  return true;
}

}  // namespace ll_ep::internode_ll

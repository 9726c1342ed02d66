// A call between its send and its receive.
#pragma once

#include <type_traits>
#include <variant>

#include "internode_ll/endpoint.h"

namespace ll_ep::internode_ll {

// The send fills it with all that the receive needs. It holds addresses, so the caller keeps the tensors.
class SentCall {
 public:
  struct Received {};  // By the send's own kernel.
  using Receive =
      std::variant<Received, DispatchRecv, TokenRecv, CompactRecv, CombineRecv, BiasedCombineRecv>;

  SentCall(const Endpoint& endpoint, const Receive& receive, Epoch* epoch, Expected expected,
           const NodeSums& sums = {})
      : endpoint_(endpoint), receive_(receive), epoch_(epoch), expected_(expected), sums_(sums) {}

  // For a token-major combine that was sent as deferred.
  void add_biases(Address first, Address second) {
    receive_ = BiasedCombineRecv{std::get<CombineRecv>(receive_), {at<uint4>(first), at<uint4>(second)}};
  }

  void receive(Address stream) const {
    std::visit([&](const auto& params) { launch(stream, params); }, receive_);
  }

 private:
  void launch(Address, Received) const {}

  template <typename Params>
  void launch(Address stream, const Params& params) const {
    constexpr Phase kPhase =
        std::is_base_of_v<CombineRecv, Params> ? Phase::kCombineReceive : Phase::kDispatchReceive;
    if (endpoint_.has_peer_waiter())
      endpoint_.launch_wait(
          stream, endpoint_.wait_of(kPhase, params.handle, epoch_, expected_, sums_, params.waited_ns));
    launch_receive(endpoint_.on(stream), params);
  }

  void launch_receive(const Launcher& on, const DispatchRecv& params) const {
    launch_dispatch_recv(on, params, expected_);
  }
  void launch_receive(const Launcher& on, const TokenRecv& params) const {
    launch_token_recv(on, params, expected_);
  }
  void launch_receive(const Launcher& on, const CompactRecv& params) const {
    launch_compact_recv(on, params, expected_);
  }
  void launch_receive(const Launcher& on, const CombineRecv& params) const {
    launch_combine_recv(on, params, expected_);
  }
  void launch_receive(const Launcher& on, const BiasedCombineRecv& params) const {
    launch_combine_recv_biased(on, params, expected_);
  }

  Endpoint endpoint_;
  Receive receive_;
  Epoch* epoch_;
  Expected expected_;
  NodeSums sums_;
};

}  // namespace ll_ep::internode_ll

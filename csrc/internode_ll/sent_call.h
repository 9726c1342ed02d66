// A call between its send and its receive.
#pragma once

#include <variant>

#include "internode_ll/endpoint.h"

namespace ll_ep::internode_ll {

// The send fills it with all that the receive needs. It holds addresses, so the caller keeps the tensors.
class SentCall {
 public:
  struct Received {};  // By the send's own kernel.
  using Receive =
      std::variant<Received, DispatchRecv, TokenRecv, CompactRecv, CombineRecv, BiasedCombineRecv>;

  SentCall(const Endpoint& endpoint, const Receive& receive, Epoch* epoch, Expected expected)
      : endpoint_(endpoint), receive_(receive), epoch_(epoch), expected_(expected) {}

  // For a token-major combine that was sent as deferred.
  void add_biases(Address first, Address second) {
    receive_ = BiasedCombineRecv{std::get<CombineRecv>(receive_), {at<uint4>(first), at<uint4>(second)}};
  }

  void receive(Address stream) const {
    std::visit([&](const auto& params) { launch(stream, params); }, receive_);
  }

 private:
  void launch(Address, Received) const {}

  void launch(Address stream, const DispatchRecv& params) const {
    endpoint_.wait_for_peers(stream, Phase::kDispatchReceive, params.handle, epoch_, expected_,
                             params.waited_ns);
    launch_dispatch_recv(endpoint_.on(stream), params, expected_);
  }

  void launch(Address stream, const TokenRecv& params) const {
    endpoint_.wait_for_peers(stream, Phase::kDispatchReceive, params.handle, epoch_, expected_,
                             params.waited_ns);
    launch_token_recv(endpoint_.on(stream), params, expected_);
  }

  void launch(Address stream, const CompactRecv& params) const {
    endpoint_.wait_for_peers(stream, Phase::kDispatchReceive, params.handle, epoch_, expected_,
                             params.waited_ns);
    launch_compact_recv(endpoint_.on(stream), params);
  }

  void launch(Address stream, const BiasedCombineRecv& params) const {
    endpoint_.wait_for_peers(stream, Phase::kCombineReceive, params.handle, epoch_, expected_,
                             params.waited_ns);
    launch_combine_recv_biased(endpoint_.on(stream), params, expected_);
  }

  void launch(Address stream, const CombineRecv& params) const {
    endpoint_.wait_for_peers(stream, Phase::kCombineReceive, params.handle, epoch_, expected_,
                             params.waited_ns);
    launch_combine_recv(endpoint_.on(stream), params, expected_);
  }

  Endpoint endpoint_;
  Receive receive_;
  Epoch* epoch_;
  Expected expected_;
};

}  // namespace ll_ep::internode_ll

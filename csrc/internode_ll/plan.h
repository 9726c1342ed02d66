// Which kernels a call launches, and with what.
#pragma once

#include <array>

#include "internode_ll/flag_choice.h"
#include "internode_ll/network_plan.h"
#include "internode_ll/sent_call.h"

namespace ll_ep::internode_ll {

// All that calls of one shape share, worked out once. Each of its calls launches a send, which takes
// the receive along if that is faster and the call is not `deferred`.
class Plan {
 public:
  Plan(const Endpoint& endpoint, const py::object& shape, const py::object& wire, const py::object& scales)
      : endpoint_(endpoint),
        shape_(shape_of(endpoint.window, shape, wire)),
        scales_{nullptr, field<uint32_t>(scales, "expert_stride"), field<uint32_t>(scales, "word_stride"),
                field<uint32_t>(scales, "tile_stride")},
        network_(endpoint, shape_, field(shape, "cap")),
        handles_(shape_, field(shape, "cap"), endpoint.window.ranks, endpoint.network.remote_peers,
                 endpoint.network.forwarding.remote_nodes, network_.most_terms()),
        flags_(endpoint, shape_),
        absent_id_(field(shape, "absent_id")),
        compact_(compact_receive_of(shape)) {}

  const HandleLayout& handles() const { return handles_; }

  bool is_token_major() const { return shape_.is_token_major(); }

  // A dispatch and its combine must be given the same answer.
  bool has_flags(int tokens, bool is_deferred) const { return flags_.has_flags(tokens, is_deferred); }

  bool has_bundles(int tokens) const { return network_.bundles().has_bundles(tokens); }

  // From the buffer's start to the values, and to the scales, that are read in place.
  std::pair<uint64_t, uint64_t> rows_in_place(int slot) const {
    const uint64_t start = uint64_t{endpoint_.window.inbox(slot, 0)} * kLineBytes;
    return {start + token_places(0).values, start + token_places(0).scales};
  }

  SentCall dispatch(Address stream, Address memory, int tokens, bool has_flags, Address x,
                    int64_t token_stride, Address ids, bool wide_ids, Address weights, Address global_scale,
                    Address values, Address scales, Address counts, bool is_deferred, Address cumulative,
                    int64_t cumulative_stride, Address waited, int64_t waited_stride) const {
    const Window& window = endpoint_.window;
    const Handle handle = handles_.at(at(memory));
    const Ids choices{at<int>(ids), wide_ids};
    const Expected expected = expect(tokens, has_flags);
    const DispatchSend send{window,
                            shape_,
                            handle,
                            at<uint4>(x),
                            vectors(token_stride),
                            choices,
                            tokens,
                            {},
                            {},
                            {},
                            at<float>(weights),
                            at<float>(global_scale),
                            is_deferred ? at<int>(counts) : nullptr,
                            flags_.dispatch_cells()};
    const DispatchRecv receive{
        handle.epoch,
        window,
        shape_,
        handle,
        at(values),
        {at<uint32_t>(scales), scales_.expert_stride, scales_.word_stride, scales_.tile_stride},
        at<int>(counts),
        {},
        {at<int>(cumulative), cumulative_stride},
        {at<int64_t>(waited), waited_stride},
        flags_.dispatch_cells()};
    if (!is_deferred && expected.has_flags &&
        launch_dispatch_send_recv(endpoint_.on(stream), {send, receive}, expected))
      return {endpoint_, SentCall::Received{}, nullptr, expected};
    const NodeSums sums = precede_dispatch(stream, handle, expected,
                                           {at(x), token_stride * int{sizeof(uint16_t)}, nullptr,
                                            send.global_scale, choices, send.weights, tokens});
    launch_dispatch_send(endpoint_.on(stream), send, expected.has_flags);
    return {endpoint_, receive, handle.epoch, expected, sums};
  }

  SentCall dispatch_tokens(Address stream, Address memory, int tokens, bool has_flags, int slot,
                           bool wide_ids, int64_t token_bytes, Address global_scale, Address values,
                           Address scales, Address ids, Address weights, Address received_values,
                           Address received_scales, Address received_ids, Address received_weights,
                           bool is_deferred, Address cumulative, int64_t cumulative_stride, Address waited,
                           int64_t waited_stride) const {
    const Window& window = endpoint_.window;
    const Handle handle = handles_.at(at(memory));
    const Ids choices{at<int>(ids), wide_ids};
    const PickOutputs picks{at(received_ids), wide_ids, absent_id_, at<float>(received_weights)};
    const TokenPlaces places = token_places(window.rank);
    const Expected expected = expect(tokens, has_flags);
    const TokenSend send{window,
                         shape_,
                         handle,
                         at(values),
                         token_bytes,
                         at<uint32_t>(scales),
                         choices,
                         at<float>(weights),
                         tokens,
                         slot,
                         places,
                         picks,
                         at<float>(global_scale),
                         {},
                         {},
                         {},
                         flags_.dispatch_cells()};
    const TokenRecv receive{handle.epoch,
                            window,
                            shape_,
                            handle,
                            at(received_values),
                            at<uint32_t>(received_scales),
                            picks,
                            places.source_size,
                            {},
                            {},
                            {at<int>(cumulative), cumulative_stride},
                            {at<int64_t>(waited), waited_stride},
                            flags_.dispatch_cells()};
    if (!is_deferred && expected.has_flags &&
        launch_token_send_recv(endpoint_.on(stream), {send, receive}, expected))
      return {endpoint_, SentCall::Received{}, nullptr, expected};
    const NodeSums sums = precede_dispatch(stream, handle, expected, tokens_of(send, false));
    launch_token_send(endpoint_.on(stream), send, expected.has_flags);
    return {endpoint_, receive, handle.epoch, expected, sums};
  }

  // `received` has the fields of Python's Compact.
  SentCall dispatch_compact(Address stream, Address memory, int tokens, bool has_flags, bool wide_ids,
                            Address values, Address scales, Address ids, Address weights,
                            const std::array<Address, 10>& received, bool is_deferred, Address cumulative,
                            int64_t cumulative_stride, Address waited, int64_t waited_stride) const {
    const auto [rows, row_scales, row_ids, row_weights, choice_rows, metadata, rank_ends, expert_ends, counts,
                kept_ids] = received;
    const Window& window = endpoint_.window;
    const Handle handle = handles_.at(at(memory));
    const Ids choices{at<int>(ids), wide_ids};
    const Expected expected = expect(tokens, has_flags);
    TokenSend send{window,
                   shape_,
                   handle,
                   at(values),
                   shape_.value_bytes,
                   at<uint32_t>(scales),
                   choices,
                   at<float>(weights),
                   tokens,
                   kAnySlot,
                   token_places(window.rank),
                   {at(kept_ids), wide_ids}};
    send.cells = flags_.dispatch_cells();
    CompactRecv receive = compact_;
    receive.epoch = handle.epoch, receive.handle = handle;
    receive.out = {at(rows),
                   at<uint32_t>(row_scales),
                   {at(row_ids), wide_ids, -1, at<float>(row_weights)},
                   at<int>(choice_rows),
                   at<int>(metadata),
                   at<int>(rank_ends),
                   at<int>(expert_ends),
                   at<int>(counts)};
    receive.cumulative_counts = {at<int>(cumulative), cumulative_stride};
    receive.waited_ns = {at<int64_t>(waited), waited_stride};
    if (!is_deferred && has_flags &&
        launch_compact_send_recv(endpoint_.on(stream), {send, receive}, expected))
      return {endpoint_, SentCall::Received{}, nullptr, expected};
    const NodeSums sums = precede_dispatch(stream, handle, expected, tokens_of(send, true));
    launch_compact_send(endpoint_.on(stream), send, has_flags);
    return {endpoint_, receive, handle.epoch, expected, sums};
  }

  SentCall combine(Address stream, Address memory, int tokens, bool has_flags, Address epoch, Address x,
                   int64_t expert_stride, int64_t row_stride, Address ids, bool wide_ids, Address weights,
                   Address out, bool has_hook, bool is_deferred, bool spoils_out, Address waited,
                   int64_t waited_stride, int sms, Address signals, uint32_t signals_per_expert,
                   int block_rows, uint32_t threshold) const {
    const Window& window = endpoint_.window;
    const Handle handle = handles_.at(at(memory));
    Launcher launcher = endpoint_.on(stream);
    launcher.max_sms = std::min(launcher.max_sms, sms);
    const CombineSend send{window,
                           shape_,
                           handle,
                           at<Epoch>(epoch),
                           {at<uint4>(x), vectors(expert_stride), vectors(row_stride)},
                           {},
                           {},
                           {},
                           {at<uint32_t>(signals), signals_per_expert, Divisor(block_rows), threshold},
                           at<uint4>(out),
                           spoils_out ? tokens * vectors(shape_.hidden) : 0,
                           flags_.combine_cells()};
    CombineRecv receive{window,
                        shape_,
                        handle,
                        send.epoch,
                        {at<int>(ids), wide_ids},
                        at<float>(weights),
                        tokens,
                        at(out),
                        {},
                        {at<int64_t>(waited), waited_stride},
                        flags_.combine_cells()};
    const Expected expected = expect(tokens, has_flags);
    if (!is_deferred && !signals && expected.has_flags &&
        launch_combine_send_recv(launcher, {send, receive}, expected))
      return {endpoint_, SentCall::Received{}, nullptr, expected};
    const NodeSums sums = network_.sums_in(handles_, handle, tokens);
    if (sums.most_terms) receive.handle.sent = sums.returned;
    const auto wait = [&] {
      return endpoint_.wait_of(Phase::kCombineSend, handle, send.epoch, expected, sums);
    };
    // The network is the slower link, so it starts first, unless a GEMM is still writing the rows.
    if (endpoint_.network.remote_peers && !signals) {
      network_.put_combine(endpoint_, launcher, wait(), send.x, true, has_hook);
    } else if (endpoint_.has_peer_waiter()) {
      endpoint_.launch_wait(stream, wait());
    }
    signals ? launch_combine_send_signalled(launcher, send) : launch_combine_send(launcher, send, expected);
    // After the last signal, the GEMM has no more use for its SMs.
    if (endpoint_.network.remote_peers && signals)
      network_.put_combine(endpoint_, endpoint_.on(stream), wait(), send.x, false, has_hook);
    return {endpoint_, receive, send.epoch, expected, sums};
  }

 private:
  static uint32_t vectors(int64_t bf16_stride) {
    return static_cast<uint32_t>(bf16_stride * sizeof(uint16_t) / sizeof(uint4));
  }

  static Shape shape_of(const Window& window, const py::object& shape, const py::object& wire) {
    Shape made{field<uint64_t>(shape, "signature"),
               field<Format>(shape, "format"),
               field<RowOrder>(shape, "order"),
               field(shape, "hidden"),
               Divisor(field(shape, "topk")),
               ExpertMap(field(shape, "experts"), window.ranks),
               lines(wire, "entries_offset"),
               lines(wire, "rows_offset"),
               lines(wire, "row_bytes"),
               field<uint32_t>(wire, "scales_offset"),
               field<uint32_t>(shape, "scale_words"),
               field<uint32_t>(shape, "value_bytes"),
               1,  // A token-major combine sees its rows as one expert's.
               field<uint32_t>(shape, "expert_rows")};
    made.is_weighted = field<bool>(shape, "is_weighted");
    made.is_in_place = field<bool>(shape, "is_in_place");
    made.returns_per_expert = field<bool>(shape, "returns_per_expert");
    const int64_t cap = field(shape, "cap");
    int64_t routing_bytes = sizeof(Pick) * cap * made.topk.value;
    made.max_routes = made.expert_rows;
    if (made.returns_per_expert) {
      made.local_experts = ceil_div(field(shape, "received_rows"), made.expert_rows);
      made.max_routes *= made.most_answers();
    }
    if (!made.is_token_major()) {
      made.local_experts = made.experts.first_of(window.rank + 1) - made.experts.first_of(window.rank);
      // Without weights, a peer's top-k may be larger than ours.
      const int64_t entries_from_one =
          cap * std::min<int>(made.is_weighted ? made.topk.value : kMaxTopk, made.local_experts);
      routing_bytes = (made.is_weighted ? sizeof(WeightedEntry) : sizeof(Entry)) * entries_from_one;
      made.max_routes = std::max<int64_t>(window.ranks * entries_from_one, 1);
    }
    require_room("routing", routing_bytes, int64_t{made.rows_offset - made.entries_offset} * kLineBytes);
    return made;
  }

  // All that its calls share, if the shape is compact.
  CompactRecv compact_receive_of(const py::object& shape) const {
    const py::object compaction = shape.attr("compaction");
    if (compaction.is_none()) return {};
    const Window& window = endpoint_.window;
    CompactRecv made{nullptr, window, shape_};
    made.cap = field(shape, "cap"), made.first_expert = shape_.experts.first_of(window.rank);
    made.local_experts = shape_.experts.first_of(window.rank + 1) - made.first_expert;
    made.rows = field(compaction, "rows"), made.alignment = Divisor(field(compaction, "alignment"));
    made.is_expanded = field<bool>(compaction, "is_expanded");
    made.zeroes_padding = field<bool>(compaction, "zeroes_padding");
    const uint32_t column = field(compaction, "scale_column");
    made.scale_row_stride = column ? 1 : shape_.scale_words, made.scale_word_stride = std::max(column, 1u);
    made.cells = flags_.dispatch_cells();
    require_room("the index of a compact dispatch", compact_index_bytes(made), kMostCompactIndexBytes);
    return made;
  }

  TokenPlaces token_places(int source) const {
    const Window& window = endpoint_.window;
    if (!shape_.is_in_place) {
      const uint64_t values = (uint64_t{window.inbox_size} * source + shape_.rows_offset) * kLineBytes;
      const uint32_t stride = shape_.row_size * kLineBytes;
      return {window.inbox_size, stride, stride, values, values + shape_.scales_offset};
    }
    const uint32_t scale_bytes = shape_.scale_words * sizeof(uint32_t);
    const uint64_t rows = shape_.expert_rows, first_row = rows / window.ranks * source;
    const uint64_t values = uint64_t{shape_.rows_offset} * window.ranks * kLineBytes;
    return {shape_.rows_offset, shape_.value_bytes, scale_bytes, values + first_row * shape_.value_bytes,
            values + rows * shape_.value_bytes + first_row * scale_bytes};
  }

  static DispatchedTokens tokens_of(const TokenSend& send, bool is_compact) {
    return {send.values, send.token_stride, send.scales, send.global_scale,
            send.ids,    send.weights,      send.tokens, is_compact};
  }

  // Launches what must come before a dispatch's send.
  NodeSums precede_dispatch(Address stream, const Handle& handle, Expected expected,
                            const DispatchedTokens& tokens) const {
    if (!endpoint_.has_peer_waiter()) return {};
    const NodeSums sums = network_.sums_in(handles_, handle, tokens.tokens);
    const WaitKernel wait = endpoint_.wait_of(Phase::kDispatchSend, handle, handle.epoch, expected, sums);
    if (endpoint_.network.remote_peers) {
      network_.put_dispatch(endpoint_, endpoint_.on(stream), wait, handles_.outbox_of(handle), tokens);
    } else {
      endpoint_.launch_wait(stream, wait);
    }
    return sums;
  }

  Expected expect(int tokens, bool has_flags) const {
    const int ranks = endpoint_.window.ranks, per_token = shape_.is_token_major() ? ranks : shape_.topk.value;
    return {tokens * per_token, static_cast<int>(shape_.expert_rows) / ranks * per_token, has_flags,
            network_.bundles().may_have_bundles(), has_bundles(tokens)};
  }

  Endpoint endpoint_;
  Shape shape_;
  Scales scales_;
  NetworkPlan network_;
  HandleLayout handles_;
  FlagChoice flags_;
  int absent_id_;
  CompactRecv compact_;
};

}  // namespace ll_ep::internode_ll

// Makes an eager call that is like one that Python has checked. Anything else it declines, by returning None
// and before it has done anything, so that Python can make that call or say what is wrong with it.
#pragma once

#include <limits>
#include <tuple>

#include "internode_ll/plan.h"
#include "internode_ll/usual_hook.h"

namespace ll_ep::internode_ll {

// The address and the stride of a statistics tensor.
using CounterPlace = std::pair<Address, int64_t>;

// What a dispatch and a combine share. `known` is one of usual.py's classes, whose fields are read by name.
class UsualCall {
 protected:
  explicit UsualCall(const py::object& known)
      : context_(field<std::shared_ptr<UsualContext>>(known, "context")),
        plan_(field<Plan>(known, "kernels")),
        waited_(field<CounterPlace>(known, "waited")),
        queue_(known.attr("calls")),
        origin_(new UsualHook::Origin{context_, known.attr("adopt"), known.attr("slot")}) {}

  bool enter() const { return queue_.is_next_slot_free() && context_->enter(); }

  // Calls `send()`. Returns the hook, or else receives at once and returns None.
  template <typename Send>
  py::object start(py::handle engine, bool is_deferred, Send send, const py::tuple& tensors,
                   py::handle routing, Routing* receipt) const {
    const Address stream = context_->stream;
    const SentCall sent = [&] {
      const py::gil_scoped_release others_run;
      const SentCall call = send(stream);
      if (!is_deferred) call.receive(stream);
      return call;
    }();
    const py::object hook = is_deferred
                                ? LightType<UsualHook>::make(origin_, engine, sent, tensors, routing, receipt)
                                : py::none();
    queue_.add(hook);
    return hook;
  }

  std::shared_ptr<UsualContext> context_;
  Plan plan_;
  CounterPlace waited_;

 private:
  UsualQueue queue_;
  std::shared_ptr<UsualHook::Origin> origin_;
};

class UsualDispatch : UsualCall {
 public:
  // `checked` has the values, scales, ids and weights.
  UsualDispatch(const py::object& known, const py::tuple& checked)
      : UsualCall(known),
        values_(*context_, checked[0], sizeof(uint4)),
        scales_(*context_, checked[1], sizeof(uint4)),
        ids_(*context_, checked[2]),
        weights_(*context_, checked[3]),
        views_(known.attr("views")),
        handle_layout_(known.attr("handle_layout")),
        layouts_(known.attr("layouts")),
        cap_(field(known, "cap")),
        slot_(known.attr("slot").is_none() ? kAnySlot : field(known, "slot")),
        in_slot_(field<std::pair<Address, Address>>(known, "in_slot")),
        counts_(field<CounterPlace>(known, "counts")) {}

  // Returns the number of tokens, the Routing, the hook, and a tensor for each layout.
  py::object send(py::handle engine, py::handle values, py::handle scales, py::handle ids, py::handle weights,
                  py::handle wants_hook) const {
    const UsualContext& context = *context_;
    const bool is_deferred = wants_hook.cast<bool>();
    int64_t tokens = Argument::kAnyRows;
    Address values_at, scales_at, ids_at, weights_at;
    if (!values_.accepts(context, values, tokens, values_at) || tokens > cap_ ||
        !scales_.accepts(context, scales, tokens, scales_at) || !ids_.accepts(context, ids, tokens, ids_at) ||
        !weights_.accepts(context, weights, tokens, weights_at) || !enter())
      return py::none();

    const py::tuple made(layouts_.size());
    Address out[kMostLayouts] = {};
    for (size_t i = 0; i < layouts_.size(); ++i) {
      py::object tensor = context.allocate(PyTuple_GET_ITEM(layouts_.ptr(), i));
      out[i] = context.reader.address_of(tensor);
      PyTuple_SET_ITEM(made.ptr(), i, tensor.release().ptr());
    }
    if (slot_ != kAnySlot) std::tie(out[0], out[1]) = in_slot_;
    const bool has_spare = spare_->tensor && spare_->stream == context.stream;
    py::object memory = has_spare ? std::move(spare_->tensor) : context.allocate(handle_layout_);
    const Address handle = context.reader.address_of(memory);
    const bool has_flags = plan_.has_flags(tokens, is_deferred), wide_ids = ids_.has_wide_values();
    const py::object routing =
        LightType<Routing>::make(views_, std::move(memory), context.stream, tokens, has_flags, spare_);
    Routing* const record = &LightType<Routing>::of(routing);
    record->is_received = !is_deferred;

    const auto send = [&](Address stream) {
      if (!plan_.is_token_major())
        return plan_.dispatch(stream, handle, tokens, has_flags, values_at, values_.size(1), ids_at, wide_ids,
                              weights_at, 0, out[0], out[1], out[2], is_deferred, counts_.first,
                              counts_.second, waited_.first, waited_.second);
      return plan_.dispatch_tokens(stream, handle, tokens, has_flags, slot_, wide_ids, values_.row_bytes(), 0,
                                   values_at, scales_at, ids_at, weights_at, out[0], out[1], out[2], out[3],
                                   is_deferred, counts_.first, counts_.second, waited_.first, waited_.second);
    };
    return py::make_tuple(tokens, routing, start(engine, is_deferred, send, made, routing, record), made);
  }

 private:
  static constexpr int kMostLayouts = 4;

  Argument values_, scales_, ids_, weights_;
  py::object views_, handle_layout_;
  py::tuple layouts_;
  int cap_, slot_;
  std::pair<Address, Address> in_slot_;
  CounterPlace counts_;
  std::shared_ptr<SpareMemory> spare_ = std::make_shared<SpareMemory>();
};

class UsualCombine : UsualCall {
 public:
  // `checked` has the rows, ids, weights and sums.
  UsualCombine(const py::object& known, const py::tuple& checked)
      : UsualCall(known),
        rows_(*context_, checked[0], sizeof(uint4)),
        ids_(*context_, checked[1]),
        weights_(*context_, checked[2]),
        sums_(*context_, checked[3], sizeof(uint4)),
        sum_strides_(py::make_tuple(sums_.size(1), 1)),
        sum_type_(checked[3].attr("dtype")) {}

  // Returns the sums, which are `out` unless that is None, and the hook. `receipt` is the handle's.
  py::object send(py::handle engine, py::handle routing, py::handle receipt, py::handle rows, py::handle ids,
                  py::handle weights, py::handle out, py::handle wants_hook) const {
    const UsualContext& context = *context_;
    const bool is_deferred = wants_hook.cast<bool>();
    Routing& record = LightType<Routing>::of(routing);
    const bool is_received =
        receipt.is(routing) ? record.is_received : receipt.is_none() || field<bool>(receipt, "is_received");
    int64_t first_size = rows_.size(0), tokens = record.tokens;
    Address rows_at, ids_at, weights_at, sums_at;
    const bool has_out = !out.is_none();
    if (!is_received || record.has_combined || record.stream != context.stream ||
        !rows_.accepts(context, rows, first_size, rows_at) || !ids_.accepts(context, ids, tokens, ids_at) ||
        !weights_.accepts(context, weights, tokens, weights_at) ||
        (has_out && !sums_.accepts(context, out, tokens, sums_at)) || !enter())
      return py::none();

    const int64_t hidden = sums_.size(1);
    const py::object sums =
        has_out ? py::reinterpret_borrow<py::object>(out)
                : context.allocate(py::make_tuple(py::make_tuple(tokens, hidden), sum_strides_, sum_type_));
    sums_at = context.reader.address_of(sums);
    const Address handle = context.reader.address_of(record.peek_memory());
    record.has_combined = true;
    const auto send = [&](Address stream) {
      return plan_.combine(stream, handle, tokens, record.has_flags, handle + HandleLayout::kHeadBytes,
                           rows_at, rows_.size(-2) * hidden, hidden, ids_at, ids_.has_wide_values(),
                           weights_at, sums_at, is_deferred, is_deferred, is_deferred && !has_out,
                           waited_.first, waited_.second, std::numeric_limits<int>::max(), 0, 0, 1, 0);
    };
    return py::make_tuple(
        sums, start(engine, is_deferred, send, py::make_tuple(sums, ids, weights), routing, nullptr));
  }

 private:
  Argument rows_, ids_, weights_, sums_;
  py::object sum_strides_, sum_type_;
};

}  // namespace ll_ep::internode_ll

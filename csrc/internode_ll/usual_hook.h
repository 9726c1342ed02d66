// A usual call's hook, and its place among the pending calls.
#pragma once

#include <optional>

#include "internode_ll/routing_record.h"
#include "internode_ll/sent_call.h"
#include "internode_ll/usual_context.h"

namespace ll_ep::internode_ll {

// It stands for a PendingCall, which `adopt` makes as soon as anything but a plain receive is asked of it.
class UsualHook {
 public:
  struct Origin {
    std::shared_ptr<UsualContext> context;
    py::object
        adopt;  // Takes the SentCall or None, its stream, its tensors, the handle's memory and the receipt.
    py::object slot;
  };

  // `receipt` is null for a combine, and otherwise what `routing` holds.
  UsualHook(std::shared_ptr<Origin> origin, py::handle engine, const SentCall& sent, py::tuple tensors,
            py::handle routing, Routing* receipt) noexcept
      : origin_(std::move(origin)),
        engine_(py::reinterpret_borrow<py::object>(engine)),
        routing_(py::reinterpret_borrow<py::object>(routing)),
        receipt_(receipt),
        tensors_(std::move(tensors)),
        stream_(origin_->context->stream),
        sent_(sent) {}

  void operator()() {
    if (!sent_ || stream_ != origin_->context->stream || !origin_->context->enter()) {
      engine_.attr("hook")(adopted());
      return;
    }
    try {
      const SentCall sent = *sent_;
      const py::gil_scoped_release others_run;
      sent.receive(stream_);
    } catch (...) {
      abandon();
      throw;
    }
    if (receipt_) receipt_->is_received = true;
    let_go();
  }

  bool is_pending() const { return adopted_ ? adopted_.attr("is_pending").cast<bool>() : sent_.has_value(); }
  py::object slot() const { return origin_->slot; }
  void receive() { adopted().attr("receive")(); }
  void abandon() { adopted().attr("abandon")(); }

 private:
  py::object adopted() {
    if (adopted_) return adopted_;
    if (sent_) {
      // A combine's receive may now run on another stream, which must keep the handle's memory.
      const py::object memory = LightType<Routing>::of(routing_).memory();
      adopted_ = origin_->adopt(*sent_, stream_, tensors_, memory, receipt_ ? routing_ : py::none());
    } else {
      adopted_ = origin_->adopt(py::none(), stream_, py::tuple(), py::none(), py::none());
    }
    let_go();
    return adopted_;
  }

  void let_go() { sent_.reset(), tensors_ = {}, routing_ = {}, receipt_ = nullptr; }

  std::shared_ptr<Origin> origin_;
  py::object engine_, routing_;
  Routing* receipt_;
  py::object tensors_, adopted_;
  Address stream_;
  std::optional<SentCall> sent_;
};

// The eager calls of a PendingCalls.
class UsualQueue {
 public:
  explicit UsualQueue(const py::object& calls)
      : calls_(calls), eager_(calls.attr("eager")), append_(eager_.attr("append")) {}

  // Whether free_next_slot() would have nothing to do.
  bool is_next_slot_free() const {
    return !is_pending(0) && (calls_.attr(alternates_).ptr() == Py_True || !is_pending(1));
  }

  // None for a call with no hook.
  void add(const py::object& hook) const {
    const py::object entry = hook.is_none() ? hook : py::weakref(hook, py::handle());
    owned(PyObject_CallOneArg(append_.ptr(), entry.ptr()));
  }

 private:
  bool is_pending(int place) const {
    const py::object reference = eager_[place];
    if (reference.is_none()) return false;
    const py::object call = owned(PyObject_CallNoArgs(reference.ptr()));
    return !call.is_none() && call.attr(is_pending_).ptr() == Py_True;
  }

  py::object calls_;
  py::sequence eager_;
  py::object append_;
  py::str alternates_ = interned("alternates"), is_pending_ = interned("is_pending");
};

}  // namespace ll_ep::internode_ll

// Makes an eager call that is like one that Python has checked. Anything else it declines, by returning None
// and before it has done anything, so that Python can make that call or say what is wrong with it.
#pragma once

#include <limits>
#include <tuple>

#include "common/tensor_reader.h"
#include "internode_ll/plan.h"

namespace ll_ep::internode_ll {

// What all of a buffer's usual calls need.
class UsualContext {
 public:
  // `empty(size, strides, dtype)` allocates on the current device. `memory` is a tensor over the buffer.
  UsualContext(const py::object& memory, const std::vector<Address>& reports, py::object empty)
      : reader(py::type::of(memory)), empty_(std::move(empty)) {
    const TensorView view = reader.view_of(memory);
    device_type_ = view.device_type, device_ = view.device;
    first_byte_ = view.address(), bytes_ = view.sizes[0];
    for (const Address report : reports) reports_.push_back(at<Report>(report));
  }

  // Whether nothing has gone wrong, and `stream` is current and not being captured.
  bool admits(Address stream) const {
    for (const Report* report : reports_)
      if (__atomic_load_n(&report->any, __ATOMIC_RELAXED)) return false;
    int device;
    check_cuda(cudaGetDevice(&device));
    if (device != device_ || reader.current_stream(device_type_, device_) != stream) return false;
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    if (stream) check_cuda(cudaStreamIsCapturing(at<CUstream_st>(stream), &status));
    return status == cudaStreamCaptureStatusNone;
  }

  bool receive(const SentCall& call, Address stream) const {
    if (!admits(stream)) return false;
    const py::gil_scoped_release others_run;
    call.receive(stream);
    return true;
  }

  // Whether the kernels can take the tensor as it is. A send may free a slot while it still reads from it.
  bool can_read(const TensorView& view) const {
    return view.device_type == device_type_ && view.device == device_ && view.is_contiguous() &&
           view.address() - first_byte_ >= bytes_;
  }

  // None for no layout.
  py::object allocate(py::handle layout) const {
    if (layout.is_none()) return py::none();
    PyObject* const tensor = PyObject_Call(empty_.ptr(), layout.ptr(), nullptr);
    if (!tensor) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(tensor);
  }

  TensorReader reader;

 private:
  py::object empty_;
  std::vector<const Report*> reports_;
  int32_t device_type_, device_;
  Address first_byte_, bytes_;
};

// What an argument must be to pass for the checked one, which may have been None.
class Argument {
 public:
  static constexpr int64_t kAnyRows = -1;

  Argument(const UsualContext& context, py::handle checked, int alignment = 1) : alignment_(alignment) {
    if (checked.is_none()) return;
    const TensorView view = context.reader.view_of(checked);
    type_ = view.type, sizes_.assign(view.sizes, view.sizes + view.dimensions);
  }

  // Its first size must be `rows`, or else becomes that.
  bool accepts(const UsualContext& context, py::handle given, int64_t& rows, Address& address) const {
    address = 0;
    if (sizes_.empty()) return given.is_none();
    TensorView view;
    if (!context.reader.read(given, view) || view.type != type_ ||
        view.dimensions != static_cast<int>(sizes_.size()))
      return false;
    if (rows == kAnyRows) rows = view.sizes[0];
    address = view.address();
    return view.sizes[0] == rows && std::equal(sizes_.begin() + 1, sizes_.end(), view.sizes + 1) &&
           address % alignment_ == 0 && context.can_read(view);
  }

  int64_t size(int dimension) const { return sizes_[dimension < 0 ? dimension + sizes_.size() : dimension]; }
  bool has_wide_values() const { return bits() == 64; }
  int64_t row_bytes() const { return size(-1) * bits() / 8; }

 private:
  int bits() const { return type_ >> 8 & 0xff; }

  int alignment_;
  uint32_t type_ = 0;
  std::vector<int64_t> sizes_;
};

// The address and the stride of a statistics tensor.
using CounterPlace = std::pair<Address, int64_t>;

class UsualDispatch {
 public:
  // `checked` has the values, scales, ids and weights. `layouts` has that of the handle, and then those of
  // the results, in the order of the Plan's arguments. `in_slot` is where rows are read in place.
  UsualDispatch(const UsualContext& context, const Plan& plan, const py::tuple& checked, py::tuple layouts,
                int cap, int slot, std::pair<Address, Address> in_slot, CounterPlace counts,
                CounterPlace waited)
      : context_(context),
        plan_(plan),
        values_(context, checked[0], sizeof(uint4)),
        scales_(context, checked[1], sizeof(uint4)),
        ids_(context, checked[2]),
        weights_(context, checked[3]),
        layouts_(std::move(layouts)),
        cap_(cap),
        slot_(slot),
        in_slot_(in_slot),
        counts_(counts),
        waited_(waited) {}

  // Returns the SentCall, the number of tokens, whether they have flags, and a tensor for each layout.
  py::object send(Address stream, py::handle values, py::handle scales, py::handle ids, py::handle weights,
                  bool is_deferred) const {
    int64_t tokens = Argument::kAnyRows;
    Address values_at, scales_at, ids_at, weights_at;
    if (!values_.accepts(context_, values, tokens, values_at) || tokens > cap_ ||
        !scales_.accepts(context_, scales, tokens, scales_at) ||
        !ids_.accepts(context_, ids, tokens, ids_at) ||
        !weights_.accepts(context_, weights, tokens, weights_at) || !context_.admits(stream))
      return py::none();

    const py::tuple made(layouts_.size());
    Address out[kMostLayouts] = {};
    for (size_t i = 0; i < layouts_.size(); ++i) {
      py::object tensor = context_.allocate(layouts_[i]);
      out[i] = context_.reader.address_of(tensor);
      made[i] = std::move(tensor);
    }
    const bool has_flags = plan_.has_flags(tokens, is_deferred), wide_ids = ids_.has_wide_values();
    const auto launch = [&] {
      const py::gil_scoped_release others_run;
      if (!plan_.is_token_major())
        return plan_.dispatch(stream, out[0], tokens, has_flags, values_at, values_.size(1), ids_at, wide_ids,
                              weights_at, 0, out[1], out[2], out[3], is_deferred, counts_.first,
                              counts_.second, waited_.first, waited_.second);
      if (slot_ != kAnySlot) std::tie(out[1], out[2]) = in_slot_;
      return plan_.dispatch_tokens(stream, out[0], tokens, has_flags, slot_, wide_ids, values_.row_bytes(), 0,
                                   values_at, scales_at, ids_at, weights_at, out[1], out[2], out[3], out[4],
                                   is_deferred, counts_.first, counts_.second, waited_.first, waited_.second);
    };
    return py::make_tuple(launch(), tokens, has_flags, made);
  }

 private:
  static constexpr int kMostLayouts = 5;

  UsualContext context_;
  Plan plan_;
  Argument values_, scales_, ids_, weights_;
  py::tuple layouts_;
  int cap_, slot_;
  std::pair<Address, Address> in_slot_;
  CounterPlace counts_, waited_;
};

class UsualCombine {
 public:
  // `checked` has the rows, ids, weights and sums.
  UsualCombine(const UsualContext& context, const Plan& plan, const py::tuple& checked, CounterPlace waited)
      : context_(context),
        plan_(plan),
        rows_(context, checked[0], sizeof(uint4)),
        ids_(context, checked[1]),
        weights_(context, checked[2]),
        sums_(context, checked[3], sizeof(uint4)),
        sum_strides_(py::make_tuple(sums_.size(1), 1)),
        sum_type_(checked[3].attr("dtype")),
        waited_(waited) {}

  // Returns the SentCall and the sums, which are `out` unless that is None.
  py::object send(Address stream, py::handle handle, int64_t tokens, bool has_flags, py::handle rows,
                  py::handle ids, py::handle weights, py::handle out, bool is_deferred) const {
    int64_t first_size = rows_.size(0);
    Address rows_at, ids_at, weights_at, sums_at;
    const bool has_out = !out.is_none();
    if (!rows_.accepts(context_, rows, first_size, rows_at) || !ids_.accepts(context_, ids, tokens, ids_at) ||
        !weights_.accepts(context_, weights, tokens, weights_at) ||
        (has_out && !sums_.accepts(context_, out, tokens, sums_at)) || !context_.admits(stream))
      return py::none();

    const int64_t hidden = sums_.size(1);
    const py::object sums =
        has_out ? py::reinterpret_borrow<py::object>(out)
                : context_.allocate(py::make_tuple(py::make_tuple(tokens, hidden), sum_strides_, sum_type_));
    sums_at = context_.reader.address_of(sums);
    const Address memory = context_.reader.address_of(handle);
    const auto launch = [&] {
      const py::gil_scoped_release others_run;
      return plan_.combine(stream, memory, tokens, has_flags, memory + HandleLayout::kHeadBytes, rows_at,
                           rows_.size(-2) * hidden, hidden, 0, ids_at, ids_.has_wide_values(), weights_at,
                           sums_at, is_deferred, is_deferred && !has_out, waited_.first, waited_.second,
                           std::numeric_limits<int>::max(), 0, 0, 1, 0);
    };
    return py::make_tuple(launch(), sums);
  }

 private:
  UsualContext context_;
  Plan plan_;
  Argument rows_, ids_, weights_, sums_;
  py::object sum_strides_, sum_type_;
  CounterPlace waited_;
};

}  // namespace ll_ep::internode_ll

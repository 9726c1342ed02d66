// When a buffer's calls may skip Python's checks, and which tensors they then take.
#pragma once

#include "comm/region_binding.h"
#include "common/launch.h"
#include "common/tensor_reader.h"

namespace ll_ep::internode_ll {

// A name that is looked up at every call.
inline py::str interned(const char* name) {
  return py::reinterpret_steal<py::str>(PyUnicode_InternFromString(name));
}

class UsualContext {
 public:
  // `memory` is a tensor over the buffer, and `empty(size, strides, dtype)` allocates on the current device.
  // `streams` is the buffer's StreamOrder, and `moments` its clock.
  UsualContext(py::object backend, const py::object& memory, const std::vector<Address>& reports,
               py::object empty, py::object streams, py::object moments)
      : reader(py::type::of(memory)),
        backend_(std::move(backend)),
        empty_(std::move(empty)),
        streams_(std::move(streams)),
        moments_(std::move(moments)) {
    const TensorView view = reader.view_of(memory);
    device_type_ = view.device_type, device_ = view.device;
    first_byte_ = view.address(), bytes_ = view.sizes[0];
    for (const Address report : reports) reports_.push_back(at<Report>(report));
  }

  // Whether nothing has changed or gone wrong, and `stream` is the last call's, the current one, and not
  // being captured. If so, a call must follow.
  bool enter() const {
    if (is_retired || backend_.attr(has_changed_).ptr() != Py_False) return false;
    for (const Report* report : reports_)
      if (__atomic_load_n(&report->any, __ATOMIC_RELAXED)) return false;
    int device;
    check_cuda(cudaGetDevice(&device));
    if (device != device_ || reader.current_stream(device_type_, device_) != stream ||
        streams_.attr(handle_).cast<Address>() != stream)
      return false;
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    if (stream) check_cuda(cudaStreamIsCapturing(at<CUstream_st>(stream), &status));
    if (status != cudaStreamCaptureStatusNone) return false;
    streams_.attr(entered_) = py::reinterpret_steal<py::object>(PyIter_Next(moments_.ptr()));
    return true;
  }

  // Whether the kernels can take the tensor as it is. A send may free a slot while it still reads from it.
  bool can_read(const TensorView& view) const {
    return view.device_type == device_type_ && view.device == device_ && view.is_contiguous() &&
           view.address() - first_byte_ >= bytes_;
  }

  // None for no layout.
  py::object allocate(py::handle layout) const {
    return layout.is_none() ? py::none() : owned(PyObject_Call(empty_.ptr(), layout.ptr(), nullptr));
  }

  TensorReader reader;
  Address stream = 0;  // Of the last call that Python made.
  bool is_retired = false;

 private:
  py::object backend_, empty_, streams_, moments_;
  py::str has_changed_ = interned("has_changed"), handle_ = interned("handle"),
          entered_ = interned("entered");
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

}  // namespace ll_ep::internode_ll

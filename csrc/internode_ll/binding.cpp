// Python's view of the kernels: raw addresses and a stream handle, so that no torch version is built in.
// Arguments are checked in Python. ll_ep/_kernels.pyi has the signatures.
#include <pybind11/pybind11.h>

#include "internode_ll/kernels.h"

namespace py = pybind11;

namespace ll_ep::internode_ll {
namespace {

using Address = uintptr_t;

template <typename T = char>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

template <typename T = int>
T field(const py::handle& object, const char* name) {
  return object.attr(name).cast<T>();
}

Lines lines(const py::handle& object, const char* name) {
  return static_cast<Lines>(field<int64_t>(object, name) / kLineBytes);
}

uint32_t vectors(int64_t bf16_stride) {
  return static_cast<uint32_t>(bf16_stride * sizeof(uint16_t) / sizeof(uint4));
}

// One rank's buffer on one device.
struct Endpoint {
  Window window;
  Launcher launcher;

  Endpoint(const py::object& layout, int rank, Address base, int64_t rank_stride, Address report, int device,
           int max_sms, uint64_t timeout_ns) {
    window = {at(base),
              at<Mailbox>(base + field<int64_t>(layout, "mailboxes_offset")),
              rank,
              field(layout, "ranks"),
              static_cast<int>(rank_stride / kStrideBytes),
              lines(layout, "inboxes_offset"),
              lines(layout, "inbox_bytes"),
              lines(layout, "combine_slots_offset"),
              lines(layout, "combine_slot_bytes"),
              at<Report>(report),
              timeout_ns};
    const DeviceGuard guard(device);
    int major;
    check_cuda(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
    launcher = {device, max_sms, major >= 9, nullptr};
    preload_dispatch_send();
    preload_dispatch_recv();
    preload_token_send();
    preload_token_recv();
    preload_combine_send();
    preload_combine_recv();
  }

  // The acquire loads' partners are the fences in publish().
  py::list faults() const {
    py::list found;
    const Report& report = *window.report;
    if (!__atomic_load_n(&report.any, __ATOMIC_ACQUIRE)) return found;
    const auto add = [&](const Fault& fault, int peer) {
      const uint32_t cause =
          __atomic_load_n(reinterpret_cast<const uint32_t*>(&fault.cause), __ATOMIC_ACQUIRE);
      if (cause)
        found.append(
            py::make_tuple(cause, static_cast<int>(fault.phase), fault.call, peer, fault.ours, fault.theirs));
    };
    for (int peer = 0; peer < window.ranks; ++peer) add(report.peers[peer], peer);
    add(report.bad_id, window.rank);
    return found;
  }
};

// All that calls of one shape share, worked out once.
class Plan {
 public:
  Plan(const Endpoint& endpoint, const py::object& shape, const py::object& wire, const py::object& handle)
      : window_(endpoint.window),
        launcher_(endpoint.launcher),
        shape_{field<uint64_t>(shape, "signature"),
               static_cast<Format>(field(shape, "format")),
               field(shape, "hidden"),
               Divisor(field(shape, "topk")),
               ExpertMap(field(shape, "experts"), window_.ranks),
               lines(wire, "entries_offset"),
               lines(wire, "rows_offset"),
               lines(wire, "row_bytes"),
               lines(wire, "combine_row_bytes"),
               field<uint32_t>(wire, "scales_offset"),
               field<uint32_t>(shape, "scale_words"),
               field<uint32_t>(shape, "value_bytes"),
               field<uint32_t>(handle, "local_experts"),
               field<uint32_t>(shape, "expert_rows"),
               field<uint32_t>(handle, "max_routes")},
        sent_to_(field<int64_t>(handle, "sent_to_offset")),
        ranges_(field<int64_t>(handle, "ranges_offset")),
        sources_(field<int64_t>(handle, "sources_offset")),
        routes_(field<int64_t>(handle, "routes_offset")) {}

  void dispatch_send(Address stream, Address handle, int tokens, Address x, int64_t token_stride, Address ids,
                     bool wide_ids) const {
    launch_dispatch_send(on(stream), {window_,
                                      shape_,
                                      handle_at(handle),
                                      at<uint4>(x),
                                      vectors(token_stride),
                                      {at<int>(ids), wide_ids},
                                      tokens});
  }

  void dispatch_recv(Address stream, Address handle, int tokens, Address values, Address scales,
                     Address counts, Address cumulative, int64_t cumulative_stride, Address waited,
                     int64_t waited_stride) const {
    launch_dispatch_recv(on(stream),
                         {window_,
                          shape_,
                          handle_at(handle),
                          at(values),
                          at<uint32_t>(scales),
                          at<int>(counts),
                          {at<int>(cumulative), cumulative_stride},
                          {at<int64_t>(waited), waited_stride}},
                         expected_routes(tokens));
  }

  void token_send(Address stream, Address handle, int tokens, Address values, Address scales, Address ids,
                  bool wide_ids, Address weights) const {
    launch_token_send(on(stream), {window_,
                                   shape_,
                                   handle_at(handle),
                                   at(values),
                                   at<uint32_t>(scales),
                                   {at<int>(ids), wide_ids},
                                   at<float>(weights),
                                   tokens});
  }

  void token_recv(Address stream, Address handle, int tokens, Address values, Address scales, Address ids,
                  bool wide_ids, Address weights) const {
    launch_token_recv(on(stream),
                      {window_, shape_, handle_at(handle), at(values), at<uint32_t>(scales), at(ids),
                       wide_ids, at<float>(weights)},
                      expected_routes(tokens));
  }

  void combine_send(Address stream, Address handle, int tokens, Address epoch, Address x,
                    int64_t expert_stride, int64_t row_stride) const {
    launch_combine_send(on(stream),
                        {window_, shape_, handle_at(handle), at<Epoch>(epoch), at<uint4>(x),
                         vectors(expert_stride), vectors(row_stride)},
                        expected_routes(tokens));
  }

  void combine_recv(Address stream, Address handle, int tokens, Address epoch, Address ids, bool wide_ids,
                    Address weights, Address out, Address waited, int64_t waited_stride) const {
    launch_combine_recv(on(stream), {window_,
                                     shape_,
                                     handle_at(handle),
                                     at<Epoch>(epoch),
                                     {at<int>(ids), wide_ids},
                                     at<float>(weights),
                                     tokens,
                                     at(out),
                                     {at<int64_t>(waited), waited_stride}});
  }

 private:
  // If every rank has as many tokens as this one.
  int expected_routes(int tokens) const {
    return tokens * (shape_.format >= Format::kTokensBf16 ? window_.ranks : shape_.topk.value);
  }

  Launcher on(Address stream) const {
    Launcher launcher = launcher_;
    launcher.stream = reinterpret_cast<cudaStream_t>(stream);
    return launcher;
  }

  Handle handle_at(Address base) const {
    return {at<Epoch>(base),
            at<uint32_t>(base + sizeof(Epoch)),
            at<int16_t>(base + sent_to_),
            at<int64_t>(base + ranges_),
            at<int>(base + sources_),
            at<Route>(base + routes_)};
  }

  Window window_;
  Launcher launcher_;
  Shape shape_;
  int64_t sent_to_, ranges_, sources_, routes_;
};

}  // namespace

PYBIND11_MODULE(_kernels, module) {
  module.attr("STATE_BYTES") = sizeof(LocalState);
  module.attr("MAILBOX_BYTES") = sizeof(Mailbox);
  module.attr("ENTRY_BYTES") = sizeof(Entry);
  module.attr("PICK_BYTES") = sizeof(Pick);
  module.attr("ROUTE_BYTES") = sizeof(Route);
  module.attr("REPORT_BYTES") = sizeof(Report);
  py::class_<Endpoint>(module, "Endpoint", py::module_local())
      .def(py::init<py::object, int, Address, int64_t, Address, int, int, uint64_t>())
      .def("faults", &Endpoint::faults);
  py::class_<Plan>(module, "Plan", py::module_local())
      .def(py::init<const Endpoint&, py::object, py::object, py::object>())
      .def("dispatch_send", &Plan::dispatch_send)
      .def("dispatch_recv", &Plan::dispatch_recv)
      .def("token_send", &Plan::token_send)
      .def("token_recv", &Plan::token_recv)
      .def("combine_send", &Plan::combine_send)
      .def("combine_recv", &Plan::combine_recv);
}

}  // namespace ll_ep::internode_ll

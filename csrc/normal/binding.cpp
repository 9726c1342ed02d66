// Python's view of the kernels: raw addresses and a stream handle, so that no torch version is built in.
// Arguments are checked in Python. ll_ep/native/_normal_kernels.pyi has the signatures.
#include <array>
#include <vector>

#include "comm/region_binding.h"
#include "common/launch.h"
#include "normal/batch.h"
#include "normal/kernels.h"

namespace ll_ep::normal {
namespace {

using Rows = std::pair<Address, int64_t>;
using IdArray = std::pair<Address, bool>;
using Bytes = std::pair<Address, int64_t>;

Strided strided(Rows rows) { return {at(rows.first), rows.second}; }
Ids ids_at(IdArray ids) { return {at(ids.first), ids.second}; }

// A kernel that starts early waits for its predecessor itself, and holds its SMs meanwhile.
enum class Start { kInTurn, kEarly };

// One rank's buffer on one device.
struct Endpoint {
  enum NetworkKernel { kMeet, kDispatch, kCombine };

  Window window{};
  Kernels kernels = built_kernels();
  std::vector<Address> network_kernels;
  int device, channels_per_block, shared_bytes, stage_bytes;
  int64_t same_node_slots, remote_slots;
  bool has_dependent_launch;

  Endpoint(const py::object& memory, uint64_t timeout_ns, const py::object& nodes, int64_t remote_offset,
           int device, int channels_per_sm, int shared_bytes, std::vector<Address> network_kernels)
      : network_kernels(std::move(network_kernels)),
        device(device),
        channels_per_block(channels_per_sm),
        shared_bytes(shared_bytes) {
    const auto same_node = field<std::array<int64_t, 4>>(nodes, "same_node_offsets");
    const auto remote = field<std::array<int64_t, 2>>(nodes, "remote_offsets");
    const int node_ranks = field(nodes, "node_ranks");
    const Region region = region_of(memory, timeout_ns);
    window = {region,
              region.rank / node_ranks,
              field(nodes, "count"),
              Divisor(node_ranks),
              field(nodes, "header_bytes"),
              same_node[0],
              same_node[1],
              remote_offset,
              same_node[2],
              remote_offset + remote[0]};
    same_node_slots = same_node[3];
    remote_slots = remote_offset + remote[1];
    require_room("the state", sizeof(State), window.header_stamps);
    require_room("a header", sizeof(Header) + field(nodes, "header_counts") * sizeof(int),
                 window.header_bytes);
    stage_bytes = stage_bytes_within(shared_bytes, channels_per_block, window.columns());
    has_dependent_launch = runs_hopper_code(device);
    load_kernels();
  }

  void load_kernels() {
    const DeviceGuard guard(device);
    preload(kernels.layout);
    preload(kernels.route);
    preload(kernels.pack);
    preload(kernels.spoil);
    preload(kernels.meet);
    preload(kernels.dispatch, shared_bytes);
    preload(kernels.combine, shared_bytes);
  }

  CUfunction network_kernel(NetworkKernel kernel) const {
    return reinterpret_cast<CUfunction>(network_kernels[kernel]);
  }

  Launcher on(Address stream, Start start) const {
    return {device, 0, has_dependent_launch && start == Start::kEarly,
            reinterpret_cast<cudaStream_t>(stream)};
  }

  void layout(Address stream, int num_sms, int experts, IdArray ids, int tokens, int topk, Address counts,
              Address in_rank) const {
    const LayoutParams params{window,
                              ExpertMap(experts, window.ranks),
                              ids_at(ids),
                              tokens,
                              topk,
                              at<int>(counts),
                              at<uint8_t>(in_rank)};
    on(stream, Start::kInTurn)
        .launch(kernels.layout, Grid::of(std::clamp(ceil_div(tokens, kRouteWarps), 1, num_sms), kRouteWarps),
                params);
  }
};

// One dispatch or combine. Python fills it in as it allocates, and launches its kernels in turn.
class Call {
 public:
  Call(const Endpoint& endpoint, Address stream, const py::object& wire, const py::object& rings,
       Epoch first_dispatch)
      : endpoint_(endpoint), stream_(stream), blocks_(field(rings, "num_sms")) {
    p_.window = endpoint.window;
    p_.rings = {field(rings, "channels"),
                endpoint.channels_per_block,
                field(rings, "slot_bytes"),
                field(rings, "same_node_run"),
                Divisor(field(rings, "same_node_depth")),
                Divisor(field(rings, "chunk_rows")),
                endpoint.same_node_slots,
                endpoint.remote_slots,
                endpoint.remote_slots + field<int64_t>(rings, "remote_slots_bytes")};
    const auto [weights, ids, places, mask] = field<std::array<int, 4>>(wire, "side_places");
    p_.wire = {field(wire, "side_bytes"),
               field(wire, "value_bytes"),
               field(wire, "scale_words"),
               field(wire, "topk"),
               weights,
               ids,
               places,
               mask};
    p_.header = {field<uint64_t>(wire, "signature"), field<uint64_t>(rings, "signature"), first_dispatch};
    p_.experts = ExpertMap(field(wire, "experts"), p_.window.ranks);
    p_.stage_bytes = endpoint.stage_bytes;
    p_.is_combine = field<bool>(wire, "is_combine");
    p_.is_fresh = field<bool>(wire, "is_fresh");
    check_stage();
  }

  void set_inputs(Rows x, Rows sides, Address weights) {
    p_.x = strided(x);
    p_.sides = strided(sides);
    p_.weights = at<float>(weights);
  }

  void set_counters(Address tokens, Address waited_ns) {
    p_.counted_tokens = at<uint32_t>(tokens);
    p_.waited_ns = at<int64_t>(waited_ns);
  }

  void set_choices(Address scales, IdArray ids) {
    p_.scales = at<uint32_t>(scales);
    p_.ids = ids_at(ids);
  }

  void set_handle(int tokens, Address dispatch, Address masks, Address sent, Address starts,
                  Address has_bad_id, Address forwarded_masks) {
    p_.handle.tokens = tokens;
    p_.handle.dispatch = at<Epoch>(dispatch);
    p_.handle.masks = at<uint32_t>(masks);
    p_.handle.sent = at<int>(sent);
    p_.handle.starts = at<int>(starts);
    p_.handle.has_bad_id = at<int>(has_bad_id);
    p_.handle.forwarded_masks = at<uint32_t>(forwarded_masks);
  }

  void set_routing(Address in_rank, Address per_expert, Address summary, int row_room, int forward_room,
                   int expert_row_room) {
    p_.in_rank = at<uint8_t>(in_rank);
    p_.tokens_per_expert = at<int>(per_expert);
    p_.summary = at<int>(summary);
    p_.row_room = row_room;
    p_.forward_room = forward_room;
    p_.expert_row_room = expert_row_room;
  }

  void set_grouping(Address choice_rows, Address choice_offsets, Address counts, Address offsets,
                    Address starts, int alignment) {
    p_.choice_rows = at<int>(choice_rows);
    p_.choice_offsets = at<int>(choice_offsets);
    p_.expert_counts = at<int>(counts);
    p_.handle.expert_offsets = at<int>(offsets);
    p_.handle.expert_starts = at<int>(starts);
    p_.alignment = alignment;
  }

  void set_expert_rows(Address rows, int topk) {
    p_.handle.expert_rows = at<int>(rows);
    p_.wire.topk = topk;
  }

  void route() const {
    endpoint_.on(stream_, Start::kInTurn).launch(endpoint_.kernels.route, Grid::of(blocks_, kRouteWarps), p_);
  }

  void meet() const {
    launch(Start::kEarly, endpoint_.kernels.meet, Endpoint::kMeet, Grid::of(1, kMeetWarps));
  }

  // It leaves an SM to `meet`.
  void pack(int rows, IdArray ids, Address weights) {
    p_.out_rows = rows;
    p_.out_ids = ids_at(ids);
    p_.out_weights = at<float>(weights);
    const Grid grid = Grid::of(std::max(blocks_ - 1, 1), kRouteWarps);
    endpoint_.on(stream_, Start::kEarly).launch(endpoint_.kernels.pack, grid, p_);
  }

  void dispatch(Rows values, Address scales, Address row_weights) {
    p_.out = strided(values);
    p_.out_scales = at<uint32_t>(scales);
    p_.out_row_weights = at<float>(row_weights);
    launch(Start::kEarly, endpoint_.kernels.dispatch, Endpoint::kDispatch, stream_grid());
  }

  void combine(Rows sums, Rows side_sums, const std::vector<Rows>& biases, bool is_fp16) {
    p_.out = strided(sums);
    p_.out_sides = strided(side_sums);
    std::transform(biases.begin(), biases.end(), p_.biases, strided);
    p_.is_fp16 = is_fp16;
    launch(Start::kInTurn, endpoint_.kernels.combine, Endpoint::kCombine, stream_grid());
  }

  // `arrays` are all that the call returns.
  void spoil_if_failed(const std::vector<Bytes>& arrays) const {
    Results results{reinterpret_cast<const State*>(p_.window.base),
                    p_.is_combine ? p_.handle.has_bad_id : nullptr, p_.handle.tokens};
    std::transform(arrays.begin(), arrays.end(), results.arrays,
                   [](Bytes array) { return Span{at(array.first), array.second}; });
    endpoint_.on(stream_, Start::kInTurn)
        .launch(endpoint_.kernels.spoil, Grid::of(blocks_, kRouteWarps), results);
  }

 private:
  // A stage holds a side and some values, or some values of every term of a sum.
  void check_stage() const {
    const int terms = std::max(p_.window.node_ranks.value + p_.window.nodes + kBiases, kWarpSize);
    const int needed = std::max(p_.wire.side_bytes + kVectorBytes, terms * kVectorBytes);
    if (needed > p_.stage_bytes)
      throw py::value_error("this call needs stages of " + std::to_string(needed) +
                            " bytes, but this GPU's shared memory allows " + std::to_string(p_.stage_bytes) +
                            ": send fewer scales with a row, or use fewer ranks");
  }

  Grid stream_grid() const {
    Grid grid = Grid::of(blocks_, kWarpsPerChannel * p_.rings.channels_per_block);
    grid.shared_bytes = endpoint_.shared_bytes;
    return grid;
  }

  void launch(Start start, void (*built)(Params), Endpoint::NetworkKernel across_nodes, Grid grid) const {
    const Launcher launcher = endpoint_.on(stream_, start);
    if (endpoint_.network_kernels.empty())
      launcher.launch(built, grid, p_);
    else
      launcher.launch(endpoint_.network_kernel(across_nodes), grid, p_);
  }

  const Endpoint& endpoint_;
  Address stream_;
  int blocks_;
  Params p_{};
};

}  // namespace

PYBIND11_MODULE(_normal_kernels, module) {
  module.attr("SUMMARY_TOTALS") = kSummaryTotals;
  py::class_<Call>(module, "Call", py::module_local())
      .def("set_inputs", &Call::set_inputs)
      .def("set_counters", &Call::set_counters)
      .def("set_choices", &Call::set_choices)
      .def("set_handle", &Call::set_handle)
      .def("set_routing", &Call::set_routing)
      .def("set_grouping", &Call::set_grouping)
      .def("set_expert_rows", &Call::set_expert_rows)
      .def("route", &Call::route, WithoutGil())
      .def("meet", &Call::meet, WithoutGil())
      .def("pack", &Call::pack, WithoutGil())
      .def("dispatch", &Call::dispatch, WithoutGil())
      .def("combine", &Call::combine, WithoutGil())
      .def("spoil_if_failed", &Call::spoil_if_failed, WithoutGil());
  py::class_<Endpoint>(module, "Endpoint", py::module_local())
      .def(py::init<py::object, uint64_t, py::object, int64_t, int, int, int, std::vector<Address>>())
      .def("layout", &Endpoint::layout, WithoutGil())
      .def("call",
           [](const Endpoint& endpoint, Address stream, const py::object& wire, const py::object& rings,
              Epoch first_dispatch) { return Call(endpoint, stream, wire, rings, first_dispatch); });
}

}  // namespace ll_ep::normal

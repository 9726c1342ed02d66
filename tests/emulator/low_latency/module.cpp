// The real classes for Python, and the emulator's controls.
#include "happens_before.h"
#include "internode_ll/classes.h"
#include "nic.h"

void copy_on_stream(int rank, char* target, const char* source, size_t bytes);

namespace ll_ep::internode_ll {

std::vector<uintptr_t> network_kernels();

PYBIND11_MODULE(emulated_kernels, module) {
  bind_regions(module);
  bind_classes(module);
  module.def("mask", [](Endpoint& endpoint, int kind, int peer) {
    endpoint.window.mailboxes[mailbox_index(peer, kind)].masked = kLeftOut;
  });
  // As if every call up to this one had been made with stamps, and received. All ranks must do it.
  module.def("skip_to", [](Endpoint& endpoint, Epoch last) {
    const Window& window = endpoint.window;
    const EpochPerSlot drained = with_slot({{last - 1, last - 1}}, slot_of(last), last);
    for (int kind = 0; kind < kKinds; ++kind) {
      window.state().send_counters[kind] = last * kShares, window.state().drained[kind] = drained;
      for (int peer = 0; peer < window.ranks; ++peer) {
        Mailbox& mailbox = window.mailboxes[mailbox_index(peer, kind)];
        mailbox.credits = drained;
        for (const Epoch epoch : drained.word) mailbox.headers[slot_of(epoch)] = header_words(epoch, {});
        std::fill_n(mailbox.stamps[0].word, kStamps, last);
      }
    }
  });
  module.def("copy", [](int rank, Address target, Address source, size_t bytes) {
    copy_on_stream(rank, at(target), at(source), bytes);
  });
  module.def("reset", [](int ranks, int edit, bool finds_races) {
    streams::reset(ranks, finds_races), gpu::edit = edit;
  });
  module.def("network_kernels", network_kernels);
  module.def("start_network", [](const std::vector<Address>& heaps, int most_delay, int most_threads) {
    nic::reset(heaps, most_delay), most_network_threads = most_threads;
  });
  module.def("traffic_from", [](int rank) {
    const nic::Traffic traffic = nic::traffic_from(rank);
    return std::tuple{traffic.bytes, traffic.puts, traffic.signals};
  });
  module.def("network_words_offset",
             [](int ranks) { return sizeof(LocalState) + kKinds * ranks * sizeof(Mailbox); });
  module.def("queued_kernels", streams::queued_kernels);
  module.def("stop_after", streams::stop_after);
  module.def("allocate", [](const std::string& name, size_t bytes, size_t alignment, size_t first_checked) {
    return reinterpret_cast<Address>(happens_before::allocate(name, bytes, alignment, first_checked));
  });
  module.def("run", [](unsigned seed) { return streams::run(seed), happens_before::race(); });
}

}  // namespace ll_ep::internode_ll

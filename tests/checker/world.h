// The memory of a few ranks, and a link between them that delays and reorders every store.
#pragma once

#include <algorithm>
#include <cassert>
#include <cstddef>
#include <vector>

#include "internode_ll/protocol.h"

namespace checker {

using namespace ll_ep;
using namespace ll_ep::internode_ll;

constexpr int kRanks = 3, kBlocks = 2, kMostInFlight = 64;

// The words that one rank writes on another, for one kind of call.
constexpr int kFirstStamp = 0, kFirstHeader = kBlocks, kFirstCredit = kFirstHeader + 2 * kSlots;
constexpr int kFirstPayload = kFirstCredit + kSlots, kCells = kFirstPayload + kSlots * kBlocks;

// Few values ever occur, so a state keeps each as a byte.
inline std::vector<uint64_t> values{0};

inline uint8_t code_of(uint64_t value) {
  const size_t code = std::find(values.begin(), values.end(), value) - values.begin();
  if (code == values.size()) values.push_back(value);
  assert(code < 256);
  return code;
}

struct Place {
  uint8_t owner, writer, kind, cell;

  int key() const { return ((owner * kRanks + writer) * kKinds + kind) * kCells + cell; }
};

struct Store {
  Place place;
  uint8_t code;
  uint8_t blocks;  // A bit for each block of the writer whose release() must wait for it.
};

struct World {
  uint8_t memory[kRanks * kRanks * kKinds * kCells];
  uint8_t in_flight;
  Store stores[kMostInFlight];  // Sorted by place, so that equal worlds have equal bytes.

  uint64_t read(Place place) const { return values[memory[place.key()]]; }

  void post(Place place, uint64_t value, int block) {
    Store* const end = stores + in_flight;
    Store* const at = std::find_if(stores, end, [&](const Store& s) { return s.place.key() > place.key(); });
    const bool follows_one = at != stores && at[-1].place.key() == place.key();
    if (!follows_one && read(place) == value) return;  // Nobody could tell when it lands.
    assert(in_flight < kMostInFlight);
    std::copy_backward(at, end, end + 1);
    *at = {place, code_of(value), static_cast<uint8_t>(1 << block)};
    ++in_flight;
  }

  // Only stores to one word keep their order.
  bool can_land(int index) const {
    return index == 0 || stores[index - 1].place.key() != stores[index].place.key();
  }

  void land(int index) {
    memory[stores[index].place.key()] = stores[index].code;
    std::copy(stores + index + 1, stores + in_flight, stores + index);
    stores[--in_flight] = {};
  }

  bool can_release(int rank, int block) const {
    return std::none_of(stores, stores + in_flight,
                        [&](const Store& s) { return s.place.writer == rank && s.blocks >> block & 1; });
  }

  // A kernel's stores happen before the next one, so any of its blocks' release() waits for them.
  void end_kernel(int rank) {
    for (int i = 0; i < in_flight; ++i)
      if (stores[i].place.writer == rank) stores[i].blocks = (1 << kBlocks) - 1;
  }
};

// Protocol only takes addresses in these. The link turns each into a Place.
inline Mailbox addresses[kRanks * kKinds];

// As weak as peer memory may be: a vector lands word by word.
struct Link {
  int rank;
  int block;
  World* world;

  template <typename Word>
  void signal(int peer, Words<Word>* address, Words<Word> words) const {
    for (int i = 0; i < words.kCount; ++i) signal(peer, &address->word[i], words.word[i]);
  }

  template <typename Word>
  void signal(int peer, Word* address, Word value) const {
    if (const Place place = locate(peer, address); place.cell < kCells) world->post(place, value, block);
  }

  template <typename Word>
  Words<Word> acquire(const Words<Word>* address) const {
    Words<Word> words{};
    for (int i = 0; i < words.kCount; ++i)
      if (const Place place = locate(rank, &address->word[i]); place.cell < kCells)
        words.word[i] = world->read(place);
    return words;
  }

  template <typename Word>
  Words<Word> peek(const Words<Word>* address) const {
    return acquire(address);
  }

  // Stamps that no block here uses get no cell.
  static Place locate(int owner, const void* address) {
    const size_t bytes = static_cast<const char*>(address) - reinterpret_cast<const char*>(addresses);
    const size_t mailbox = bytes / sizeof(Mailbox), offset = bytes % sizeof(Mailbox);
    size_t cell = offset / sizeof(uint32_t) < kBlocks ? kFirstStamp + offset / sizeof(uint32_t) : kCells;
    if (offset >= offsetof(Mailbox, headers))
      cell = kFirstHeader + (offset - offsetof(Mailbox, headers)) / sizeof(uint64_t);
    return {uint8_t(owner), uint8_t(mailbox / kKinds), uint8_t(mailbox % kKinds), uint8_t(cell)};
  }
};

static_assert(offsetof(Mailbox, credits) == offsetof(Mailbox, headers) + sizeof(Mailbox::headers));

}  // namespace checker

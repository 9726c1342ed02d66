// Ranks that take the steps of protocol.h in the order of handshake.cuh, one step at a time.
#pragma once

#include <stdexcept>
#include <string>

#include "world.h"

namespace checker {

struct Violation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A program has a letter per kernel: D and C send, d and c receive the older pending call, and e receives
// the newer pending dispatch.
struct Scenario {
  std::string program;
  int ranks;
  std::string fault;
};

enum Stage : uint8_t { kStart, kPollCredit, kReturnCredits, kAwaitCredit, kWrite, kStamp, kDone };

struct Block {
  Stage stage;
  uint8_t epoch;
  uint8_t peer;     // That a receive has got to.
  uint8_t missing;  // A bit for each peer whose credit a send lacked.
};

struct Rank {
  uint8_t kernel;
  uint8_t sends[kKinds];
  uint8_t pending[kKinds][kSlots];
  uint8_t drained[kKinds][kSlots];
  uint16_t send_counters[kKinds];
  Block blocks[kBlocks];
};

struct State {
  Rank ranks[kRanks];
  uint8_t unread[kRanks * kRanks * kKinds * kCells];
  World world;
};

class Kernel {
 public:
  Kernel(const Scenario& scenario, State& state, int rank, int block)
      : scenario_(scenario),
        state_(state),
        rank_(rank),
        block_(block),
        me_(state.ranks[rank]),
        thread_(me_.blocks[block]),
        letter_(scenario.program[me_.kernel]),
        kind_(letter_ == 'C' || letter_ == 'c' ? kCombine : kDispatch),
        protocol_{{rank, block, &state.world}, addresses} {}

  // False if the block has nothing to do, or has to wait.
  bool step() {
    if (!letter_) return false;
    if (letter_ != 'D' && letter_ != 'C') return block_ == 0 && receive();
    if (block_ >= blocks(rank_, me_.sends[kind_] + 1) || !send()) return false;
    const int count = blocks(rank_, me_.sends[kind_] + 1);
    if (std::all_of(me_.blocks, me_.blocks + count, [](const Block& b) { return b.stage == kDone; })) {
      uint8_t* const pending = me_.pending[kind_];
      pending[pending[0] != 0] = ++me_.sends[kind_];
      end();
    }
    return true;
  }

 private:
  bool send() {
    const Epoch epoch = thread_.epoch;
    switch (thread_.stage) {
      case kStart:
        thread_.epoch = epoch_of_send(me_.send_counters[kind_]);
        if (thread_.epoch != me_.sends[kind_] + 1) throw Violation("a block read the wrong epoch");
        if (has_fault("clear-other-half") && block_ == 0) clear_other_half();
        return enter(kPollCredit);
      case kPollCredit:
        thread_.missing = has_fault("no-credit") ? 0 : peers_without_credit();
        if (!thread_.missing) return enter(kWrite);
        return enter(has_fault("no-credit-returned-while-waiting") ? kAwaitCredit : kReturnCredits);
      case kReturnCredits:
        if (!state_.world.can_release(rank_, block_)) return false;
        for_each_peer([&](int peer) {
          if (thread_.missing >> peer & 1) return_credits(peer);
        });
        return enter(kAwaitCredit);
      case kAwaitCredit:
        if (peers_without_credit() & thread_.missing) return false;
        thread_.missing = 0;
        return enter(kWrite);
      case kWrite:
        me_.send_counters[kind_] += share_of_counter(block_, blocks(rank_, epoch));
        for_each_peer([&](int peer) {
          state_.world.post(payload(peer, rank_, epoch, block_), epoch, block_);
          if (block_ == 0)
            protocol_.post_header(kind_, peer, epoch, {1, uint32_t(epoch), blocks(rank_, epoch)});
        });
        return enter(kStamp);
      case kStamp:
        if (!has_fault("flag-before-payload") && !state_.world.can_release(rank_, block_)) return false;
        for_each_peer([&](int peer) {
          protocol_.post_stamp(kind_, peer, epoch, block_);
          if (block_ != 0) return;
          protocol_.refresh_stamp(kind_, peer, epoch, blocks(rank_, epoch));
          return_credits(peer);
        });
        return enter(kDone);
      default:
        return false;
    }
  }

  // A peer at a time: its call is seen to have arrived in one step, and read in a later one.
  bool receive() {
    uint8_t* const pending = me_.pending[kind_];
    const Epoch epoch = pending[letter_ == 'e'];
    const int peer = thread_.peer + (thread_.peer == rank_);
    if (thread_.stage == kStart) {
      Header header;
      if (!protocol_.has_arrived(kind_, peer, epoch, 0, header)) return false;
      if (header.detail != epoch) throw Violation("a stale header was read");
      return enter(kDone);
    }
    for (int block = 0; block < blocks(peer, epoch); ++block) {
      const Place place = payload(rank_, peer, epoch, block);
      if (state_.world.read(place) != epoch) throw Violation("a stale payload was read");
      state_.unread[place.key()] = false;
    }
    thread_.peer = peer + 1;
    if (thread_.peer + (thread_.peer == rank_) < scenario_.ranks) return enter(kStart);
    me_.drained[kind_][slot_of(epoch)] = epoch;
    if (letter_ != 'e') pending[0] = pending[1];
    pending[1] = 0;
    end();
    return true;
  }

  // In one step, as a warp's one load does for up to 32 peers.
  int peers_without_credit() const {
    int missing = 0;
    for_each_peer([&](int peer) { missing |= !protocol_.has_credit(kind_, peer, thread_.epoch) << peer; });
    return missing;
  }

  Place payload(int owner, int writer, Epoch epoch, int block) const {
    int slot = slot_of(epoch);
    if (has_fault("one-slot")) slot = 0;
    if (has_fault("host-chosen-slot"))
      slot = slot_of((epoch - 1) % 3);  // As a graph of three calls froze it.
    return {uint8_t(owner), uint8_t(writer), uint8_t(kind_), uint8_t(kFirstPayload + slot * kBlocks + block)};
  }

  // DeepEP's way to make flags reusable.
  void clear_other_half() {
    for_each_peer([&](int peer) {
      for (const uint64_t& word : protocol_.from(peer, kind_).headers[1 - slot_of(thread_.epoch)].word)
        state_.world.memory[Link::locate(rank_, &word).key()] = 0;
    });
  }

  void return_credits(int peer) {
    EpochPerSlot drained[kKinds];
    for (int kind = 0; kind < kKinds; ++kind) std::copy_n(me_.drained[kind], kSlots, drained[kind].word);
    protocol_.return_credits(peer, drained);
  }

  template <typename Visit>
  void for_each_peer(Visit visit) const {
    for (int peer = 0; peer < scenario_.ranks; ++peer)
      if (peer != rank_) visit(peer);
  }

  bool enter(Stage stage) {
    thread_.stage = stage;
    return true;
  }

  void end() {
    std::fill_n(me_.blocks, kBlocks, Block{});
    state_.world.end_kernel(rank_);
    ++me_.kernel;
  }

  // One rank's grid changes from call to call. If all did, there would be too many states.
  static int blocks(int rank, Epoch epoch) { return rank == 0 && epoch % 2 ? kBlocks : 1; }
  bool has_fault(const char* name) const { return scenario_.fault == name; }

  const Scenario& scenario_;
  State& state_;
  const int rank_, block_;
  Rank& me_;
  Block& thread_;
  const char letter_;
  const Kind kind_;
  const Protocol<Link> protocol_;
};

}  // namespace checker

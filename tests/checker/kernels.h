// Ranks that take the steps of protocol.h and network_protocol.h in the kernels' order, one at a time.
#pragma once

#include <string>

#include "network.h"

namespace checker {

// A program has a letter per kernel: D and C send, d and c receive the older pending call, and e receives
// the newer pending dispatch. x forgets the older pending dispatch, as when its hook is never run.
// Where there are remote peers, G and H wait for their credits, and S and T pack and put, ahead of the sends.
struct Scenario {
  std::string program;
  std::string nodes;  // A character per rank.
  std::string fault;

  int ranks() const { return nodes.size(); }
  bool has_remote_peers() const { return nodes.find_first_not_of(nodes[0]) != std::string::npos; }
};

enum Stage : uint8_t { kStart, kDrop, kPollCredit, kReturnCredits, kAwaitCredit, kWrite, kStamp, kDone };

struct Block {
  Stage stage;
  uint8_t epoch;
  uint8_t peer;  // That it has got to.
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
  Network network;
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
        kind_(std::strchr("CcHT", letter_) ? kCombine : kDispatch),
        protocol_{{rank, block, &state.world}, addresses},
        remote_{{rank, &state.network}, state.network.mailboxes[rank]} {}

  // False if the block has nothing to do, or has to wait.
  bool step() {
    if (!letter_) return false;
    if (letter_ == 'G' || letter_ == 'H') return block_ == 0 && wait_kernel();
    if (letter_ == 'S' || letter_ == 'T') return block_ == 0 && pack_and_put();
    if (letter_ == 'x') return block_ == 0 && forget();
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

  // A send with no same-node peer touches only its rank's own state, so its order among other steps is moot.
  bool is_private() const {
    return (letter_ == 'D' || letter_ == 'C') &&
           std::count(scenario_.nodes.begin(), scenario_.nodes.end(), scenario_.nodes[rank_]) == 1;
  }

 private:
  bool send() {
    const Epoch epoch = thread_.epoch;
    switch (thread_.stage) {
      case kStart:
        thread_.epoch = number_of_send(me_.send_counters[kind_]);
        if (thread_.epoch != me_.sends[kind_] + 1) throw Violation("a block read the wrong epoch");
        if (has_fault("clear-other-half") && block_ == 0) clear_other_half();
        return is_slot_taken() ? enter(kDrop) : poll_from(0, false);
      case kDrop:
        if (!drop_unreceived_call()) return false;
        if (thread_.stage == kDrop) return true;
        poll_from(0, false);
        return enter(kReturnCredits);
      case kPollCredit:
      case kReturnCredits:
      case kAwaitCredit:
        return gather_credits(false);
      case kWrite:
        if (is_courier(epoch) && !state_.world.can_release(rank_, block_)) return false;
        me_.send_counters[kind_] += share_of_counter(block_, blocks(rank_, epoch));
        for_each_same_node_peer([&](int peer) {
          const int stamps = has_flags(rank_, epoch) ? 0 : blocks(rank_, epoch);
          if (is_courier(epoch))
            return_credits(peer), protocol_.refresh_stamp(kind_, peer, epoch, stamps, epoch);
          state_.world.post(payload(peer, rank_, epoch, block_), epoch, block_);
          if (block_ == 0) protocol_.post_header(kind_, peer, epoch, {1, uint32_t(epoch), stamps});
        });
        return enter(has_flags(rank_, epoch) ? kDone : kStamp);
      case kStamp:
        if (!has_fault("flag-before-payload") && !state_.world.can_release(rank_, block_)) return false;
        for_each_same_node_peer([&](int peer) { protocol_.post_stamp(kind_, peer, epoch, block_); });
        return enter(kDone);
      default:
        return false;
    }
  }

  // A peer at a time, since a block need not see them all at once.
  bool gather_credits(bool remote_too) {
    const int peer = thread_.peer;
    if (thread_.stage == kReturnCredits) {
      if (!state_.world.can_release(rank_, block_)) return false;
      for_each_same_node_peer([&](int each) {
        if (each == peer || !has_fault("credit-returned-to-the-awaited-only")) return_credits(each);
      });
      return enter(kAwaitCredit);
    }
    if (has_fault("no-credit") || (is_remote(peer) ? remote_.has_credit(kind_, peer, thread_.epoch)
                                                   : protocol_.has_credit(kind_, peer, thread_.epoch)))
      return poll_from(peer + 1, remote_too);
    if (thread_.stage == kAwaitCredit) return false;
    return enter(has_fault("no-credit-returned-while-waiting") ? kAwaitCredit : kReturnCredits);
  }

  bool poll_from(int peer, bool remote_too) {
    while (peer < scenario_.ranks() && (peer == rank_ || (is_remote(peer) && !remote_too))) ++peer;
    thread_.peer = peer;
    return enter(peer < scenario_.ranks() ? kPollCredit : kWrite);
  }

  bool is_slot_taken() const {
    return !is_slot_free({{me_.drained[kind_][0], me_.drained[kind_][1]}}, thread_.epoch);
  }

  // A peer at a time. It returns to kStart once this block or another has freed the slot.
  bool drop_unreceived_call() {
    const Epoch epoch = thread_.epoch - kSlots;
    const int peer = thread_.peer + (thread_.peer == rank_);
    if (is_slot_taken() && peer < scenario_.ranks()) {
      Header header;
      if (!has_fault("dropped-before-it-arrived") && !has_come(peer, epoch, header)) return false;
      thread_.peer = peer + 1;
      return true;
    }
    if (is_slot_taken()) {
      for (int writer = 0; writer < scenario_.ranks(); ++writer)
        for (int block = 0; block < kBlocks; ++block)
          state_.unread[payload(rank_, writer, epoch, block).key()] = false;
      me_.drained[kind_][slot_of(epoch)] = epoch;
    }
    return enter(kStart);
  }

  bool forget() {
    uint8_t* const pending = me_.pending[kind_];
    pending[0] = pending[1];
    pending[1] = 0;
    end();
    return true;
  }

  bool has_come(int peer, Epoch epoch, Header& header) const {
    return is_remote(peer) ? remote_.has_landed(kind_, peer, epoch)
                           : protocol_.has_arrived(kind_, peer, epoch, 0, header);
  }

  bool wait_kernel() {
    if (thread_.stage == kDrop) return drop_unreceived_call();
    if (thread_.stage == kStart) {
      thread_.epoch = number_of_send(me_.send_counters[kind_]);
      if (is_slot_taken()) return enter(kDrop);
      for_each_remote_peer([&](int peer) {
        if (has_fault("repeated-credits")) std::fill_n(remote_.of(peer, kind_).returned, kSlots, 0);
        with_drained([&](const auto& drained) { remote_.return_credits(peer, drained); });
      });
      return poll_from(0, true);
    }
    if (!gather_credits(true)) return false;
    if (thread_.stage == kWrite) end();
    return true;
  }

  // A packed message of two lines has two parts, or on every other such call, one part that goes in two
  // rounds.
  bool pack_and_put() {
    const Epoch epoch = me_.sends[kind_] + 1;
    const int lines = blocks(rank_, epoch);
    const bool in_rounds = lines > 1 && epoch % 4 == 3;
    const bool last_round = !in_rounds || thread_.stage != kStart;
    const auto stage = [&](int peer, int line) {
      const int slot = has_fault("one-stage") ? 0 : slot_of(epoch);
      return Place{uint8_t(peer), uint8_t(rank_), uint8_t(kind_),
                   uint8_t(slot * kBlocks + (in_rounds ? 0 : line))}
          .key();
    };
    bool blocked = false;
    if (in_rounds && last_round && !has_fault("rounds-do-not-wait"))
      for_each_remote_peer(
          [&](int peer) { blocked |= state_.network.is_reading(Message::kPayload, rank_, stage(peer, 0)); });
    if (blocked) return false;

    for_each_remote_peer([&](int peer) {
      for (int line = in_rounds && last_round; line < (last_round ? lines : 1); ++line) {
        state_.network.require_free(Message::kPayload, rank_, stage(peer, line));
        state_.network.stages[stage(peer, line)] = code_of(epoch);
        const bool apart = has_fault("flag-before-payload");
        remote_.link.post(Message::kPayload, peer, remote_.counter(kind_, epoch), !apart, stage(peer, line),
                          0, payload(peer, rank_, epoch, line));
        if (apart) remote_.link.post(Message::kSignalAlone, peer, remote_.counter(kind_, epoch), 1);
      }
      if (last_round)
        remote_.post_message_header(kind_, peer, epoch, {header_words(epoch, {1, uint32_t(epoch)})}, lines);
    });
    if (!last_round) return enter(kWrite);
    end();
    return true;
  }

  // A peer at a time: its call is seen to have arrived in one step, and read in a later one.
  bool receive() {
    uint8_t* const pending = me_.pending[kind_];
    const Epoch epoch = pending[letter_ == 'e'];
    const int peer = thread_.peer + (thread_.peer == rank_);
    if (thread_.stage == kStart) {
      Header header;
      if (!has_come(peer, epoch, header)) return false;
      if (is_remote(peer)) header.detail = remote_.message_header(kind_, peer, epoch).header.word[1];
      const bool lacks_flag =
          has_flags(peer, epoch) && state_.world.read(payload(rank_, peer, epoch, 0)) != epoch;
      if (lacks_flag && !has_fault("flag-not-awaited")) return false;
      if (header.detail != epoch) throw Violation("a stale header was read");
      return enter(kDone);
    }
    for (int block = 0; block < blocks(peer, epoch); ++block) {
      const Place place = payload(rank_, peer, epoch, block);
      if (state_.world.read(place) != epoch) throw Violation("a stale payload was read");
      state_.unread[place.key()] = false;
    }
    thread_.peer = peer + 1;
    if (thread_.peer + (thread_.peer == rank_) < scenario_.ranks()) return enter(kStart);
    me_.drained[kind_][slot_of(epoch)] = epoch;
    if (letter_ != 'e') pending[0] = pending[1];
    pending[1] = 0;
    end();
    return true;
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
    for_each_remote_peer([&](int peer) { remote_.of(peer, kind_).landed[1 - slot_of(thread_.epoch)] = 0; });
    for_each_same_node_peer([&](int peer) {
      for (const uint64_t& word : protocol_.from(peer, kind_).headers[1 - slot_of(thread_.epoch)].word)
        state_.world.memory[Link::locate(rank_, &word).key()] = 0;
    });
  }

  void return_credits(int peer) {
    with_drained([&](const auto& drained) {
      for (int kind = 0; kind < kKinds; ++kind) protocol_.return_credits(kind, peer, drained[kind]);
    });
  }

  template <typename Use>
  void with_drained(Use use) const {
    EpochPerSlot drained[kKinds];
    for (int kind = 0; kind < kKinds; ++kind) std::copy_n(me_.drained[kind], kSlots, drained[kind].word);
    use(drained);
  }

  bool is_remote(int peer) const { return scenario_.nodes[peer] != scenario_.nodes[rank_]; }

  template <typename Visit>
  void for_each_same_node_peer(Visit visit) const {
    for (int peer = 0; peer < scenario_.ranks(); ++peer)
      if (peer != rank_ && !is_remote(peer)) visit(peer);
  }

  template <typename Visit>
  void for_each_remote_peer(Visit visit) const {
    for (int peer = 0; peer < scenario_.ranks(); ++peer)
      if (is_remote(peer)) visit(peer);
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
  bool is_courier(Epoch epoch) const { return block_ == blocks(rank_, epoch) - 1; }
  // A payload here is its call's epoch, and so its own flag. One that lands after its call was dropped is
  // harmless, but would count as unread.
  bool has_flags(int rank, Epoch epoch) const {
    return rank == 1 && epoch % 3 == 0 && !scenario_.has_remote_peers() &&
           scenario_.program.find('x') == std::string::npos;
  }
  bool has_fault(const char* name) const { return scenario_.fault == name; }

  const Scenario& scenario_;
  State& state_;
  const int rank_, block_;
  Rank& me_;
  Block& thread_;
  const char letter_;
  const Kind kind_;
  const Protocol<Link> protocol_;
  const NetworkProtocol<RemoteLink> remote_;
};

}  // namespace checker

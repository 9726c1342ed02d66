// Runs the kernels' protocol steps on the host, for two ranks over a link that delivers at once.
#include <cassert>
#include <cstring>
#include <initializer_list>

#include "common/experts.h"
#include "internode_ll/cells.h"
#include "internode_ll/protocol.h"

using namespace ll_ep;
using namespace ll_ep::internode_ll;

constexpr int kRanks = 2;
Mailbox memory[kRanks][kRanks * kKinds];

struct HostLink {
  int rank;

  template <typename T>
  void signal(int peer, T* ours, T value) const {
    *reinterpret_cast<T*>(reinterpret_cast<char*>(ours) + (peer - rank) * long{sizeof(memory[0])}) = value;
  }
  template <typename T>
  T peek(const T* ours) const {
    return *ours;
  }
  template <typename T>
  T acquire(const T* ours) const {
    return *ours;
  }
  void release() const {}
};

const Protocol<HostLink> sender{{0}, memory[0]}, receiver{{1}, memory[1]};

bool arrived(Epoch epoch) {
  Header header;
  for (int group = 0; group < kStampGroups; ++group)
    if (!receiver.has_arrived(kDispatch, 0, epoch, group, header)) return false;
  assert(header.signature == 7 && header.detail == static_cast<uint32_t>(epoch * 3));
  return true;
}

// The call must arrive with its last block's stamp and no sooner, and leave the one before it arrived.
void send(Epoch epoch, int blocks, bool follows_another) {
  assert(!arrived(epoch));
  sender.post_header(kDispatch, 1, epoch, {7, static_cast<uint32_t>(epoch * 3), blocks});
  sender.refresh_stamp(kDispatch, 1, epoch, blocks, epoch);
  for (int block = 0; block < blocks; ++block) {
    assert(!arrived(epoch));
    sender.post_stamp(kDispatch, 1, epoch, block);
    assert(!follows_another || arrived(epoch - 1));
  }
  assert(arrived(epoch));
}

void test_stamps_from_zeros_and_across_wraps() {
  for (const Epoch start : {Epoch{0}, Epoch{1} << 16, Epoch{1} << 31, Epoch{1} << 32}) {
    std::memset(memory, 0, sizeof(memory));
    const Epoch first = start ? start - 300 : 1;
    if (start) {  // As the calls before it would have left the mailbox.
      for (const Epoch earlier : {first - 2, first - 1}) sender.post_header(kDispatch, 1, earlier, {7, 0, 1});
      for (int stamp = 0; stamp < kStamps; ++stamp) sender.post_stamp(kDispatch, 1, first - 1, stamp);
    }
    for (Epoch epoch = first; epoch < first + 600; ++epoch)
      send(epoch, 1 + epoch * 37 % kStamps, epoch > first);
  }
}

void test_unused_stamps_stay_young() {
  std::memset(memory, 0, sizeof(memory));
  for (Epoch epoch = 1; epoch <= 1000; ++epoch) send(epoch, 1, epoch > 1);
  for (const auto& group : receiver.from(0, kDispatch).stamps)
    for (const uint32_t stamp : group.word) assert(stamp > 1000 - kStamps);
}

void test_a_slot_needs_the_credit_for_its_own_last_call() {
  std::memset(memory, 0, sizeof(memory));
  assert(sender.has_credit(kCombine, 1, 1) && sender.has_credit(kCombine, 1, 2));
  EpochPerSlot drained[kKinds] = {};
  drained[kCombine].word[slot_of(2)] = 2;
  drained[kDispatch].word[slot_of(1)] = 1;
  for (int kind = 0; kind < kKinds; ++kind) receiver.return_credits(kind, 0, drained[kind]);
  assert(!sender.has_credit(kCombine, 1, 3) && sender.has_credit(kCombine, 1, 4));
  assert(sender.has_credit(kDispatch, 1, 3) && !sender.has_credit(kDispatch, 1, 5));
}

void test_the_epoch_moves_with_the_last_block() {
  uint64_t counter = 0;
  for (int blocks = 1; blocks <= kShares; ++blocks) {
    for (int block = 0; block < blocks; ++block) {
      assert(number_of_send(counter) == static_cast<Epoch>(blocks));
      counter += share_of_counter(block, blocks);
    }
  }
  assert(number_of_send(counter) == kShares + 1);
}

void test_a_flag_is_ancient_only_well_before_its_epoch_comes_round() {
  constexpr Epoch kPeriod = kFlagPeriod;
  for (const Epoch then : {Epoch{1}, kPeriod - 1, kPeriod, 2 * kPeriod, 5 * kPeriod / 2}) {
    assert(flag_of(then) != 0 && flag_of(then) == flag_of(then + kPeriod) && !is_ancient(0, flag_of(then)));
    for (const Epoch age :
         {Epoch{0}, Epoch{2}, kPeriod / 4 - 1, kPeriod - 4})  // The last is a peer that is ahead.
      assert(!is_ancient(flag_of(then), flag_of(then + age)));
    for (const Epoch age : {kPeriod / 4, kPeriod / 2, 3 * kPeriod / 4 - 1})
      assert(is_ancient(flag_of(then), flag_of(then + age)));
  }
}

void test_every_expert_has_its_rank() {
  for (int ranks = 1; ranks <= kMaxRanks; ++ranks) {
    for (const int experts : {1, 7, 160, 255, 256, 257, 896, 4095, kMaxExperts}) {
      const ExpertMap map(experts, ranks);
      int expert = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        assert(map.first_of(rank) == expert);
        for (int i = 0; i < experts / ranks + (rank < experts % ranks); ++i)
          assert(map.rank_of(expert++) == rank);
      }
    }
  }
}

void test_division_is_exact() {
  for (int value = 1; value <= kMaxExperts + 1; ++value) {
    const int last_multiple = INT32_MAX / value * value;
    for (const int n : {0, value - 1, value, last_multiple - 1, last_multiple, INT32_MAX})
      assert(Divisor(value).quotient(n) == n / value && Divisor(value).remainder(n) == n % value);
  }
}

int main() {
  test_stamps_from_zeros_and_across_wraps();
  test_unused_stamps_stay_young();
  test_a_slot_needs_the_credit_for_its_own_last_call();
  test_the_epoch_moves_with_the_last_block();
  test_a_flag_is_ancient_only_well_before_its_epoch_comes_round();
  test_every_expert_has_its_rank();
  test_division_is_exact();
}

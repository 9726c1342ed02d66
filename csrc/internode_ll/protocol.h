// The low-latency protocol: its control words, and its decisions as steps that never block.
// It compiles for the host too. A Link has signal(), peek(), acquire() and release(), as PeerLink does.
// docs/protocol.md has the argument for why it is safe.
#pragma once

#include "common/divisor.h"
#include "internode_ll/slot_history.h"

namespace ll_ep::internode_ll {

// Each kind of call has epochs of its own.
enum Kind : int { kDispatch, kCombine };
constexpr int kKinds = 2;

// One for each block of a send.
constexpr int kStamps = 128;
constexpr int kStampGroups = kStamps / Words<uint32_t>::kCount;

struct Header {
  uint64_t signature;  // Of the call's shape: ranks must agree on it.
  uint32_t detail;     // Dispatch: the number of entries. Combine: which dispatch it answers.
  // How many blocks write payload, and so a stamp. Zero where the payload proves its own arrival: a
  // same-node peer's by its flags, and a remote peer's by its length.
  int stamps;
};

// Two bits tell an epoch from the last one in its slot. The second word has room for more, which tell
// it from a header that was left while the peers had masked each other.
constexpr int kSignatureBits = 62, kDetailAndStampsBits = 40;

// No shape has it. A combine that carries it has no rows, since its rank did not receive all of the dispatch.
constexpr uint64_t kLostDispatchSignature = (uint64_t{1} << kSignatureBits) - 1;

template <Kind kKind>
LL_EP_PORTABLE bool agrees(const Header& theirs, const Header& ours) {
  return (theirs.signature == ours.signature) & (kKind == kDispatch || theirs.detail == ours.detail);
}

// Why a peer is masked. In a buffer that shrinks, results are right without one that is left out.
enum Mask : uint32_t { kUnmasked, kLeftOut, kFaulty };

// What one peer tells this rank about one kind. Only that peer writes it, and nobody clears it.
struct alignas(128) Mailbox {
  Words<uint32_t> stamps[kStampGroups];
  Words<uint64_t> headers[kSlots];
  EpochPerSlot credits;
  uint32_t masked;                 // Written by this rank. It lies here to be fetched with the words above.
  uint64_t heartbeat;              // Changes while the peer is itself waiting. See peer_waiter.cuh.
  uint32_t global_scales[kSlots];  // The bits of an NVFP4 dispatch's. They are part of its payload.
};

// Words that only this rank's kernels touch.
struct LocalState {
  alignas(128) uint64_t send_counters[kKinds];
  // The number of the first dispatch that named a slot, or 0. Only later ones need a history.
  Epoch first_named;
  // A dispatch reads one and writes the other, since its blocks do not wait for each other.
  SlotHistory histories[2];
  alignas(128) EpochPerSlot drained[kKinds];
  uint32_t bad_id_claimed;
  // The last call whose send has had its credits, where other blocks of its kernel wait for that.
  alignas(128) Words<Epoch> opened;
  Words<Epoch> sum_verdict;  // A combine's epoch, and its SumVerdict.
  uint32_t claimed_offer_parts, offered_parts;
  EpochPerSlot relayed[kKinds];  // The credits that this rank has given for its whole node.
};

LL_EP_PORTABLE int mailbox_index(int writer, int kind) { return writer * kKinds + kind; }

// The blocks of one send add shares that sum to kShares, each after it has read the counter. So the
// number moves on only when all have seen it, and none has to wait for another. It is the call's epoch,
// unless a dispatch has named a slot.
constexpr int kShares = 2 * kStamps;
LL_EP_PORTABLE Epoch number_of_send(uint64_t counter) { return counter / kShares + 1; }

LL_EP_PORTABLE int share_of_counter(int block, int blocks) { return block == 0 ? kShares - (blocks - 1) : 1; }

// Where calls take the slots in turn, whether a receive can still have this one: it has been sent, and no
// later send has taken its slot.
LL_EP_PORTABLE bool is_in_its_slot(Epoch epoch, uint64_t send_counter) {
  return number_of_send(send_counter) - 1 - epoch < kSlots;
}

// Whether a rank's own record, or a peer's credit, shows the last call in this turn's slot as drained.
LL_EP_PORTABLE bool is_slot_free(const EpochPerSlot& drained, Turn turn) {
  return in_slot(drained, slot_of(turn.epoch)) >= turn.previous;
}

// Each word carries the epoch, so a receiver can read it together with the stamps.
LL_EP_PORTABLE Words<uint64_t> header_words(Epoch epoch, Header header) {
  return {{epoch << kSignatureBits | header.signature,
           epoch << kDetailAndStampsBits | uint64_t(header.stamps) << 32 | header.detail}};
}

struct HeaderWords {
  Words<uint64_t> even, odd;

  // False unless this call's header has arrived.
  LL_EP_PORTABLE bool read(Epoch epoch, Header& header) const {
    const uint64_t signature = (slot_of(epoch) ? odd.word[0] : even.word[0]) ^ epoch << kSignatureBits;
    const uint64_t detail = (slot_of(epoch) ? odd.word[1] : even.word[1]) ^ epoch << kDetailAndStampsBits;
    header = {signature, static_cast<uint32_t>(detail), static_cast<int>(detail >> 32)};
    return (signature >> kSignatureBits | detail >> kDetailAndStampsBits) == 0;
  }
};

template <typename Link>
struct Protocol {
  Link link;
  Mailbox* mailboxes;

  LL_EP_PORTABLE Mailbox& from(int writer, int kind) const { return mailboxes[mailbox_index(writer, kind)]; }

  // The last call that `peer` has drained from each slot.
  // The acquire's partner is the release before return_credits().
  LL_EP_PORTABLE EpochPerSlot credits_from(Kind kind, int peer) const {
    return link.acquire(&from(peer, kind).credits);
  }

  LL_EP_PORTABLE bool has_credit(Kind kind, int peer, Turn turn) const {
    return is_slot_free(credits_from(kind, peer), turn);
  }

  // Follows a release().
  LL_EP_PORTABLE void return_credits(int kind, int peer, const EpochPerSlot& drained) const {
    link.signal(peer, &from(link.rank, kind).credits, drained);
  }

  // Needs the credit.
  LL_EP_PORTABLE void post_header(Kind kind, int peer, Epoch epoch, Header header) const {
    link.signal(peer, &from(link.rank, kind).headers[slot_of(epoch)], header_words(epoch, header));
  }

  // Follows the payload that it stands for, and a release().
  LL_EP_PORTABLE void post_stamp(Kind kind, int peer, Epoch epoch, int stamp) const {
    uint32_t* stamps = reinterpret_cast<uint32_t*>(from(link.rank, kind).stamps);
    link.signal(peer, stamps + stamp, static_cast<uint32_t>(epoch));
  }

  // Stamps keep 32 bits of the epoch. Each send rewrites one that it has no block for, in rotation, so
  // that none grows old enough to wrap. Follows a release().
  LL_EP_PORTABLE void refresh_stamp(Kind kind, int peer, Epoch epoch, int stamps, uint32_t number) const {
    const int stamp = static_cast<int>(number % kStamps);
    if (stamp >= stamps) post_stamp(kind, peer, epoch, stamp);
  }

  // Both slots, so that no load has to wait for the epoch.
  LL_EP_PORTABLE HeaderWords load_headers(Kind kind, int peer) const {
    const Mailbox& mailbox = from(peer, kind);
    return {link.peek(&mailbox.headers[0]), link.peek(&mailbox.headers[1])};
  }

  // The call has arrived from `peer` once this has held for every group of stamps.
  // The acquire's partner is the release before post_stamp().
  LL_EP_PORTABLE bool has_arrived(Kind kind, int peer, Epoch epoch, int group, Header& header) const {
    const HeaderWords headers = load_headers(kind, peer);
    const Words<uint32_t> stamps = link.acquire(&from(peer, kind).stamps[group]);
    const bool has_header = headers.read(epoch, header);
    // The top bit is set by a stamp that is both in use and behind, in fewer steps than comparisons take.
    uint32_t late = 0;
    const uint32_t past_the_used = group * Words<uint32_t>::kCount - header.stamps;
    for (int i = 0; i < Words<uint32_t>::kCount; ++i)
      late |= (past_the_used + i) & (stamps.word[i] - static_cast<uint32_t>(epoch));
    return has_header & !(late >> 31);
  }
};

}  // namespace ll_ep::internode_ll

// Runs normal mode's kernels, as they are, under seeded interleavings, and compares every value that they
// give.
//
//     program NODES RANKS_PER_NODE TOKENS SEEDS [FAULT, or the number of an edit]
#include <cstdio>

#include "cluster.h"

using namespace cluster;

constexpr int kTopk = 3, kLocalExperts = 2, kScaleWords = 3, kMostValues = 400, kTrips = 3;
constexpr int kStageBytes = 640;  // So that a row is one piece or several.

using Values = std::vector<uint16_t>;
using Ints = std::vector<int>;

int draw(int limit) { return gpu::random() % limit; }
uint16_t to_bf16(float value) { return __float_as_uint(value) >> 16; }
float to_float(uint16_t value) { return __uint_as_float(uint32_t{value} << 16); }

// Small whole numbers, whose sums are exact in any order.
Values draw_values(size_t count) {
  Values values(count);
  for (uint16_t& value : values) value = to_bf16(draw(8));
  return values;
}

template <typename T>
Strided rows_of(std::vector<T>& values, int width) {
  return {reinterpret_cast<char*>(values.data()), static_cast<int64_t>(width * sizeof(T))};
}

// One rank's tensors for a dispatch, a dispatch by its handle, and a combine.
constexpr uint32_t kCountedBefore = 7;

struct Tensors {
  std::vector<uint32_t> counted = std::vector<uint32_t>(kLocalExperts, kCountedBefore);
  std::vector<int64_t> waited_ns;
  int tokens;
  Values x, out, again, y, bias, sums;
  Ints ids, per_expert, choice_rows, zeros, sent, starts, out_ids, expert_starts, offsets, counts,
      expert_rows, has_bad_id;
  std::vector<uint8_t> in_rank;
  std::vector<float> weights, out_weights, row_weights, y_weights, weight_sums;
  std::vector<uint32_t> scales, out_scales, sides, masks, forwarded;
  Epoch epoch;
};

// Each call cuts the rings up anew, and each trip has other rows and another number of channels.
class Trip {
 public:
  Trip(int most_tokens, bool is_grouped)
      : ranks_(ranks.size()),
        hidden_(8 * (1 + draw(kMostValues / 8))),
        room_(ranks_ * most_tokens),
        per_block_(1 + draw(2)),
        is_grouped_(is_grouped),
        all_(ranks_) {
    const int favourites = draw(3) ? ranks_ * kLocalExperts : kLocalExperts;
    for (Tensors& t : all_) fill(t, draw(5) ? most_tokens - draw(most_tokens / 2) : draw(2), favourites);
    launch_dispatch();
    if (!is_grouped) launch_dispatch_by_handle();
    launch_combine();
  }

  bool is_right() const {
    bool right = true;
    std::vector<std::vector<float>> sums, weight_sums;
    for (const Tensors& t : all_) {
      sums.emplace_back(t.bias.size());
      std::transform(t.bias.begin(), t.bias.end(), sums.back().begin(), to_float);
      weight_sums.emplace_back(t.weight_sums.size());
    }
    for (int rank = 0; rank < ranks_; ++rank) {
      for (int local = 0; local < kLocalExperts; ++local) {
        uint32_t count = kCountedBefore;
        for (const Tensors& source : all_) count += source.per_expert[rank * kLocalExperts + local];
        right &= all_[rank].counted[local] == count;
      }
      Ints next_row = all_[rank].offsets;
      for (int source = 0, row = 0; source < ranks_; ++source)
        for (int token = 0; token < all_[source].tokens; ++token)
          if (all_[source].in_rank[token * ranks_ + rank])
            right &= check_row(rank, row++, all_[source], token, next_row, &sums[source][token * hidden_],
                               &weight_sums[source][token * 4]);
    }
    for (int rank = 0; rank < ranks_; ++rank)
      right &= std::equal(sums[rank].begin(), sums[rank].end(), all_[rank].sums.begin(),
                          [](float sum, uint16_t got) { return sum == to_float(got); }) &&
               weight_sums[rank] == all_[rank].weight_sums;
    return right;
  }

 private:
  static constexpr int kSideWords = 32;

  void fill(Tensors& t, int tokens, int favourites) const {
    const int experts = ranks_ * kLocalExperts, rows = room_ * kLocalExperts + 8,
              cells = 2 * ranks_ * kMostChannels;
    t.tokens = tokens;
    t.waited_ns.resize(ranks_);
    t.x = draw_values(tokens * hidden_), t.bias = draw_values(tokens * hidden_),
    t.y = draw_values(rows * hidden_);
    t.out = t.again = Values(rows * hidden_), t.sums = Values(tokens * hidden_, 1);
    t.in_rank.resize(tokens * ranks_), t.per_expert = t.zeros = Ints(experts);
    for (int choice = 0; choice < tokens * kTopk; ++choice) {
      const int id = draw(favourites + 1) - 1;
      const int first_same = std::find(t.ids.end() - choice % kTopk, t.ids.end(), id) - t.ids.begin();
      t.choice_rows.push_back(first_same < choice ? t.choice_rows[first_same]
                              : id < 0            ? -1
                                                  : t.per_expert[id]++);
      t.ids.push_back(id), t.weights.push_back(1 + draw(2));
      if (id >= 0) t.in_rank[choice / kTopk * ranks_ + id / kLocalExperts] = 1;
    }
    for (int i = 0; i < tokens * kScaleWords; ++i) t.scales.push_back(gpu::random());
    for (int i = 0; i < room_ * 4; ++i) t.y_weights.push_back(draw(100));
    t.sent = t.starts = Ints(cells + 1), t.out_ids = t.expert_rows = Ints(room_ * kTopk, -1);
    t.expert_starts.resize(experts), t.offsets = t.counts = Ints(kLocalExperts + 1);
    t.out_weights.resize(room_ * kTopk), t.row_weights.resize(rows), t.weight_sums.resize(tokens * 4);
    t.out_scales.resize(rows * kScaleWords), t.sides.resize(tokens * kSideWords);
    t.has_bad_id.resize(tokens), t.masks.resize(tokens * 4), t.forwarded.resize(room_ * 4);
  }

  // What all ranks share of one call.
  Params new_call(Wire wire) const {
    Params p{};
    const int depth = 2 + draw(3);
    p.rings = {kBlocks * per_block_,
               per_block_,
               wire.side_bytes + wire.value_bytes,
               depth / 2,
               Divisor(depth),
               Divisor(1 + draw(2)),
               slots_offset,
               slots_offset + slots_bytes,
               slots_offset + 2 * slots_bytes};
    p.wire = wire;
    p.header.shape = gpu::random();
    p.stage_bytes = kStageBytes;
    p.experts = ExpertMap(ranks_ * kLocalExperts, ranks_);
    return p;
  }

  Params on_rank(Params p, int rank) {
    Tensors& t = all_[rank];
    p.window = ranks[rank].window;
    p.handle = {&t.epoch, t.tokens, t.masks.data(), t.forwarded.data(), t.sent.data(), t.starts.data()};
    p.handle.has_bad_id = t.has_bad_id.data();
    p.counted_tokens = t.counted.data(), p.waited_ns = t.waited_ns.data();
    if (is_grouped_) p.handle.expert_rows = t.expert_rows.data();
    return p;
  }

  template <typename Net, bool kDispatch>
  static void launch_on(const Params& p) {
    auto& stream = ranks[p.window.rank].stream;
    if (p.is_fresh) stream.push_back({kBlocks, 2, [p](char* shared) { route_tokens(p, (int*)shared); }});
    stream.push_back({1, kMeetWarps, [p](char* shared) { Meeting<Net>(p).run((int*)shared); }});
    if (kDispatch) stream.push_back({kBlocks, 2, [p](char*) { pack_sides(p); }});
    stream.push_back({kBlocks, kWarpsPerChannel * p.rings.channels_per_block,
                      [p](char* shared) { stream_rows<Net, kDispatch>(p, shared); }});
  }

  template <bool kDispatch>
  static void launch(const Params& p) {
    p.window.nodes > 1 ? launch_on<Network, kDispatch>(p) : launch_on<NoNetwork, kDispatch>(p);
  }

  void launch_dispatch() {
    const Params call =
        new_call({4 * kSideWords, 2 * hidden_, kScaleWords, kTopk, 4, 8, is_grouped_ ? 12 : kAbsent, 16});
    for (int rank = 0; rank < ranks_; ++rank) {
      Tensors& t = all_[rank];
      Params p = on_rank(call, rank);
      p.is_fresh = true;
      p.x = rows_of(t.x, hidden_), p.sides = rows_of(t.sides, kSideWords), p.out = rows_of(t.out, hidden_);
      p.in_rank = t.in_rank.data(), p.tokens_per_expert = t.per_expert.data();
      p.scales = t.scales.data(), p.ids = {(char*)t.ids.data()}, p.weights = t.weights.data();
      p.out_scales = t.out_scales.data(), p.out_ids = {(char*)t.out_ids.data()},
      p.out_weights = t.out_weights.data();
      p.out_rows = p.row_room = p.forward_room = room_, p.expert_row_room = t.row_weights.size();
      if (is_grouped_) {
        p.handle.expert_starts = t.expert_starts.data(), p.handle.expert_offsets = t.offsets.data();
        p.choice_rows = t.choice_rows.data(), p.choice_offsets = t.zeros.data();
        p.expert_counts = t.counts.data(), p.out_row_weights = t.row_weights.data(), p.alignment = 4;
      }
      launch<true>(p);
    }
  }

  void launch_dispatch_by_handle() {
    const Params call = new_call({0, 2 * hidden_, 0, 0, kAbsent, kAbsent, kAbsent, kAbsent});
    for (int rank = 0; rank < ranks_; ++rank) {
      Params p = on_rank(call, rank);
      p.x = rows_of(all_[rank].bias, hidden_), p.out = rows_of(all_[rank].again, hidden_);
      launch<true>(p);
    }
  }

  void launch_combine() {
    const Params call = new_call({is_grouped_ ? 0 : 16, 2 * hidden_, 0, kTopk});
    for (int rank = 0; rank < ranks_; ++rank) {
      Tensors& t = all_[rank];
      Params p = on_rank(call, rank);
      p.is_combine = true;
      p.x = rows_of(t.y, hidden_), p.sides = rows_of(t.y_weights, 4), p.biases[0] = rows_of(t.bias, hidden_);
      p.out = rows_of(t.sums, hidden_), p.out_sides = rows_of(t.weight_sums, 4),
      p.weights = t.out_weights.data();
      launch<false>(p);
    }
  }

  template <typename T>
  static bool same_row(const std::vector<T>& a, int row_of_a, const std::vector<T>& b, int row_of_b,
                       int width) {
    return std::equal(&a[row_of_a * width], &a[row_of_a * width] + width, &b[row_of_b * width]);
  }

  // Checks one token on one rank that received it, and adds what that rank returns to the sums.
  bool check_row(int rank, int row, const Tensors& from, int token, Ints& next_row, float* sums,
                 float* weight_sums) const {
    const Tensors& t = all_[rank];
    bool right = true;
    const auto check_values = [&](int at, float weight) {
      right &= same_row(t.out, at, from.x, token, hidden_) &&
               same_row(t.out_scales, at, from.scales, token, kScaleWords);
      for (int i = 0; i < hidden_; ++i) sums[i] += weight * to_float(t.y[at * hidden_ + i]);
    };
    int rows[kLocalExperts] = {-1, -1};
    for (int k = 0; k < kTopk; ++k) {
      const int id = from.ids[token * kTopk + k],
                local = id >= 0 && id / kLocalExperts == rank ? id % kLocalExperts : -1;
      const float weight = local < 0 ? 0 : from.weights[token * kTopk + k];
      right &= t.out_ids[row * kTopk + k] == local && t.out_weights[row * kTopk + k] == weight;
      if (!is_grouped_ || local < 0) continue;
      if (rows[local] < 0) rows[local] = next_row[local]++;
      right &= t.expert_rows[row * kTopk + k] == rows[local];
      check_values(rows[local], weight);
    }
    if (is_grouped_) return right;
    check_values(row, 1);
    for (int k = 0; k < 4; ++k) weight_sums[k] += t.y_weights[row * 4 + k];
    return right && same_row(t.again, row, from.bias, token, hidden_);
  }

  int ranks_, hidden_, room_, per_block_;
  bool is_grouped_;
  std::vector<Tensors> all_;
};

// Whom rank 0 has given up on, or else any other rank.
std::string faults() {
  for (const Rank& rank : ranks) {
    std::string text;
    for (size_t peer = 0; peer < ranks.size(); ++peer)
      if (const Cause cause = rank.report.peers[peer].cause; cause != Cause::kNone)
        text += (cause == Cause::kSilence ? " silence of " : " disagreement with ") + std::to_string(peer);
    if (!text.empty()) return "gave up on" + text;
  }
  return "";
}

int main(int count, char** arguments) {
  const int nodes = std::stoi(arguments[1]), node_ranks = std::stoi(arguments[2]),
            tokens = std::stoi(arguments[3]);
  gpu::edit = count > 5 ? std::atoi(arguments[5]) : 0;
  seeded_fault = count > 5 && !gpu::edit ? arguments[5] : "";
  for (int seed = 0; seed < std::stoi(arguments[4]); ++seed) {
    gpu::random.seed(seed);
    set_up(nodes, node_ranks, 128 + 2 * kMostValues);
    std::deque<Trip> trips;
    for (int trip = 0; trip < kTrips; ++trip) trips.emplace_back(tokens, (seed + trip) % 3 == 1);
    // The last rank's kernels end before its first meeting, or after it.
    if (seeded_fault == "absent-rank") ranks.back().stream.resize(1);
    if (seeded_fault == "rank-dies-in-call") ranks.back().stream.resize(2);
    run(2 * kWarpsPerChannel * (kStages * kStageBytes + bytes_besides_stages(ranks[0].window.columns())) +
        16);
    std::string verdict = happens_before::race().empty() ? faults() : happens_before::race();
    if (verdict.empty() && !std::all_of(trips.begin(), trips.end(), std::mem_fn(&Trip::is_right)))
      verdict = "a value is wrong";
    if (verdict.empty()) continue;
    std::printf("%s, with seed %d\n", verdict.c_str(), seed);
    return 1;
  }
  std::puts("safe");
}

// Indexers: they score a sequence's cached entries for each token, and select the best.
#include <algorithm>
#include <bit>
#include <cmath>

#include "cpu/dispatch.h"
#include "cpu/matmul.h"
#include "cpu/ops/cpu_operations.h"
#include "cpu/ops/kv_cache.h"
#include "cpu/ops/scratch_sizes.h"

namespace hybridload::cpu {
namespace {

constexpr int64_t kSelectionScores = 1 << 22;  // that are held at once, or one token's

// The rank of the last score that is chosen, and how many of that rank are.
struct Threshold {
  uint32_t least;
  int ties;
};

// A radix selection, from the highest digit down. It overwrites the ranks.
Threshold threshold_of(uint32_t* ranks, int count, int top_k) {
  constexpr int kBits = 11, kDigits = 1 << kBits;
  for (const int shift : {32 - kBits, 32 - 2 * kBits, 0}) {
    const auto digit_of = [&](uint32_t rank) -> int { return rank >> shift & (kDigits - 1); };
    int counts[kDigits] = {}, digit = kDigits - 1, kept = 0;
    for (int at = 0; at < count; ++at) ++counts[digit_of(ranks[at])];
    while (counts[digit] < top_k) top_k -= counts[digit--];
    for (int at = 0; at < count; ++at) {
      const uint32_t rank = ranks[at];
      ranks[kept] = rank;
      kept += digit_of(rank) == digit;
    }
    count = kept;
    if (count == 1) break;
  }
  return {ranks[0], top_k};
}

// Calls put(rank, index) for the `top_k` best in order. Of equal scores, the earlier ones win.
void choose_best(const float* scores, int count, int top_k, float* spare, auto put) {
  if (!top_k) return;
  const auto rank_at = [&](int at) { return rank_of(std::bit_cast<uint32_t>(scores[at])); };
  uint32_t* ranks = reinterpret_cast<uint32_t*>(spare);
  for (int at = 0; at < count; ++at) ranks[at] = rank_at(at);
  auto [least, ties] = threshold_of(ranks, count, top_k);
  for (int at = 0, chosen = 0; at < count; ++at) {
    const uint32_t rank = rank_at(at);
    if (rank > least || (rank == least && ties-- > 0)) put(chosen++, at);
  }
}

// A token for which a choice must be made.
struct Token {
  int row, sequence, position, entries;
  int64_t first_score;

  // A row with a score for each entry, padded for the kernels.
  int64_t row_floats() const { return (groups_in(entries) + 1) * kGroup; }
};

// A choice says how many `floats` a token needs for each key head, and `settles` the tokens that
// have nothing to choose. It `keep`s what it needs of one query head's products with the entries of
// a segment, and `choose`s once it has had them all.

// Chooses entries, by the sum over the heads of weight * relu(query · key).
struct EntryChoice {
  const op::Select& indexer;
  const Pass& pass;

  int64_t floats(const Token& token) const { return 2 * token.row_floats(); }

  bool settles(int row, int position) const {
    const Selection selection = indexer.entries();
    const int entries = selection.entries_at(position);
    float* selected = pass.at(row, selection.slot);
    selection.finish(selected, position);
    if (entries > selection.top_k) return false;
    for (int entry = 0; entry < entries; ++entry) selection.put(selected, entry, entry);
    return true;
  }

  void keep(const Token& token, int head, int first, const float* products, int count,
            float* __restrict totals) const {
    totals += first;
    const float weight = indexer.weights ? pass.at(token.row, *indexer.weights)[head] : 1;
    if (!head) std::fill_n(totals, count, 0.0f);
    for (int at = 0; at < count; ++at) totals[at] += weight * std::max(products[at], 0.0f);
  }

  void choose(const Token& token, int, float* totals) const {
    const Selection selection = indexer.entries();
    float* selected = pass.at(token.row, selection.slot);
    const Candidates candidates = indexer.blocks();
    const int entries = token.entries;
    const int blocks = candidates.leave_out_any(entries) ? candidates.blocks_in(entries) : 0;
    float *picked = pass.at(token.row, candidates.slot), *spare = totals + token.row_floats();
    for (int index = 0; !candidates.picks && index < blocks; ++index)
      candidates.drop_unless_picked(picked, totals, entries, index);
    choose_best(totals, entries, selection.top_k, spare,
                [&](int rank, int entry) { selection.put(selected, rank, entry); });
    if (!candidates.picks || !blocks) return;
    for (int index = 0; index < blocks; ++index) candidates.keep_best(totals, entries, index);
    choose_best(totals, entries, candidates.slot.width, spare,
                [&](int rank, int entry) { picked[rank] = entry / candidates.block; });
  }
};

// Chooses InfLLM v2's blocks. Each query head keeps its products, which become its softmax once all
// are there.
struct BlockChoice {
  const op::SelectBlocks& indexer;
  const Pass& pass;
  const int group = indexer.queries.heads / indexer.keys.heads;

  int64_t floats(const Token& token) const { return (group + 2) * token.row_floats(); }

  bool settles(int, int position) const { return position < indexer.rule.dense_until; }

  void keep(const Token& token, int head, int first, const float* products, int count,
            float* rows) const {
    std::copy_n(products, count, rows + head * token.row_floats() + first);
  }

  void choose(const Token& token, int key_head, float* rows) const {
    const BlockRule& rule = indexer.rule;
    const int keys = rule.keys_at(token.position), candidates = rule.candidates_at(token.position);
    float *shares = rows + group * token.row_floats(), *spare = shares + token.row_floats();
    std::fill_n(shares, keys, 0.0f);
    for (int head = 0; keys && head < group; ++head) {
      add_shares(rows + head * token.row_floats() + rule.skipped(), keys, shares, spare);
    }
    for (int at = 0; at < candidates; ++at) spare[at] = rule.score(shares, keys, at);
    float* selected = pass.at(token.row, indexer.selection, key_head);
    rule.finish(selected, token.position);
    choose_best(spare, candidates, rule.top_k, shares,
                [&](int rank, int candidate) { rule.put(selected, rank, candidate); });
  }

  void add_shares(float* products, int keys, float* shares, float* spare) const {
    const Kernels& kernels = pass.kernels();
    const BlockRule::Coarse coarse = indexer.rule.coarse_keys(keys);
    const float scale = indexer.scale;
    for (int at = 0; at < coarse.count; ++at) spare[at] = coarse.sum(products, at);
    const SoftmaxPart total =
        kernels.exponentiate(spare, 0, coarse.count, coarse.count, scale / coarse.parts);
    const float peak = kernels.exponentiate(products, 0, keys, keys, scale).max;
    const float log_share = peak - total.max - std::log(total.sum);
    kernels.axpby(shares, 1, products, std::exp(std::min(log_share, BlockRule::kMostLogShare)),
                  keys);
  }
};

// Chooses MiniMax's blocks. Each query head keeps only its largest product in each block.
struct MaxPooledChoice {
  const op::SelectBlocks& indexer;
  const Pass& pass;
  const BlockRule& rule = indexer.rule;
  const int group = indexer.queries.heads / indexer.keys.heads;

  int64_t floats(const Token& token) const {
    return int64_t{group + 1} * rule.candidates_at(token.position);
  }

  bool settles(int, int position) const { return position < rule.dense_until; }

  void keep(const Token& token, int head, int first, const float* products, int count,
            float* rows) const {
    const int candidates = rule.candidates_at(token.position);
    const int end = std::min(candidates, (first + count) / rule.block);
    for (int block = first / rule.block; block < end; ++block, products += rule.block) {
      rows[head * candidates + block] = largest(products, rule.block);
    }
  }

  void choose(const Token& token, int key_head, float* rows) const {
    const int candidates = rule.candidates_at(token.position);
    for (int head = 0; head < group; ++head) {
      float* selected = pass.at(token.row, indexer.selection, key_head * group + head);
      rule.finish(selected, token.position);
      choose_best(rows + head * candidates, candidates, rule.top_k, rows + group * candidates,
                  [&](int rank, int candidate) { rule.put(selected, rank, candidate); });
    }
  }

  // In lanes, so that no comparison waits for the one before it. `count` is a power of two.
  static float largest(const float* values, int count) {
    constexpr int kLanes = 16;
    if (count < kLanes) return *std::max_element(values, values + count);
    float lanes[kLanes];
    std::copy_n(values, kLanes, lanes);
    for (int at = kLanes; at < count; at += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane)
        lanes[lane] = std::max(lanes[lane], values[at + lane]);
    }
    return std::ranges::max(lanes);
  }
};

constexpr int kQueries = 96;  // that are scored together

// Offsets in a thread's memory for scoring one segment. The products come first.
struct ScoringSpace {
  int64_t queries, tile, gathered, size;

  ScoringSpace(const TypeKernels& type, int width)
      : queries(kQueries * kSegment * sizeof(float)),
        tile(queries + kQueries * encoded_bytes(type.encoding, width)),
        gathered(tile + (groups_in(width) * type.scratch_per_group + 63) / 64 * 64),
        size(gathered + KvCache::gathered_bytes(kSegment, width, 0)) {}
};

// Multiplies queries by cached entries, for one of the choices above.
template <class Choice>
class Selector {
 public:
  explicit Selector(const Choice& choice)
      : choice_(choice),
        index_(choice.indexer),
        pass_(choice.pass),
        cache_({index_.state, index_.keys}, pass_),
        group_(index_.queries.heads / index_.keys.heads) {}

  // Tokens are scored in rounds, so that their scores take bounded memory.
  void run() {
    cache_.append(pass_);
    pass_.each_span([&](const Span& span, int first_row) {
      for (int row = first_row; row < first_row + span.tokens; ++row) {
        const int position = span.position + row - first_row;
        if (choice_.settles(row, position)) continue;
        Token token{row, span.sequence, position, (position + 1) / index_.state.ratio, 0};
        const int64_t floats = index_.keys.heads * choice_.floats(token);
        if (floats_ + floats > kSelectionScores) run_round();
        token.first_score = floats_;
        tokens_.push_back(token);
        floats_ += floats;
      }
    });
    run_round();
  }

 private:
  // Neighbouring tokens share the work of fetching a segment, if they have few heads.
  struct Task {
    std::span<const Token> tokens;
    int head, first_entry;
  };
  struct Scratch {
    float* products;  // [kQueries, kSegment]
    uint8_t *queries, *tile, *gathered;
  };

  std::vector<Task> list_tasks() const {
    std::vector<Task> tasks;
    for (auto begin = tokens_.begin(), end = begin; begin != tokens_.end(); begin = end) {
      do ++end;
      while (end != tokens_.end() && end->sequence == begin->sequence &&
             (end - begin + 1) * group_ <= kQueries);
      for (int first = 0; first < end[-1].entries; first += kSegment) {
        for (int head = 0; head < index_.keys.heads; ++head) {
          tasks.push_back({{begin, end}, head, first});
        }
      }
    }
    return tasks;
  }

  float* scores_of(const Token& token, int head) const {
    return scores_ + token.first_score + head * choice_.floats(token);
  }

  void run_round() {
    if (tokens_.empty()) return;
    scores_ = pass_.machine.partial.template reserve<float>(floats_);
    const std::vector<Task> tasks = list_tasks();
    const ScoringSpace space(cache_.row_type(), index_.keys.width);
    const auto memory = pass_.machine.private_memory(space.size);
    pass_.machine.pool.run(static_cast<int>(tasks.size()), [&](int from, int to, int thread) {
      uint8_t* own = memory(thread);
      for (int task = from; task < to; ++task) {
        score(tasks[task], {reinterpret_cast<float*>(own), own + space.queries, own + space.tile,
                            own + space.gathered});
      }
    });
    const int heads = index_.keys.heads;
    pass_.machine.pool.run(static_cast<int>(tokens_.size()) * heads, [&](int from, int to, int) {
      for (int task = from; task < to; ++task) {
        const Token& token = tokens_[task / heads];
        choice_.choose(token, task % heads, scores_of(token, task % heads));
      }
    });
    tokens_.clear();
    floats_ = 0;
  }

  void score(const Task& task, const Scratch& scratch) const {
    const auto& [tokens, head, first_entry] = task;
    const auto encode =
        pass_.kernels().quantize_inputs[static_cast<int>(cache_.row_type().encoding)];
    const int64_t query_bytes = encoded_bytes(cache_.row_type().encoding, index_.keys.width);
    const int entries = std::min(kSegment, tokens.back().entries - first_entry);
    Matrix keys;
    keys.type = &cache_.row_type();
    keys.data =
        cache_.run(tokens[0].sequence, head, {}, first_entry, entries, scratch.gathered).keys;
    keys.row_bytes = cache_.shape.key_bytes;
    keys.rows = kSegment;
    keys.columns = cache_.shape.key_width;
    const uint8_t* inputs[kQueries];
    const int queries = static_cast<int>(tokens.size()) * group_;
    for (int first = 0; first < queries; first += kQueries) {
      const int count = std::min(kQueries, queries - first);
      for (int index = 0, query = first; index < count; ++index, ++query) {
        encode(pass_.at(tokens[query / group_].row, index_.queries, head * group_ + query % group_),
               index_.queries.width, scratch.queries + index * query_bytes);
        inputs[index] = scratch.queries + index * query_bytes;
      }
      const int rows = groups_in(entries) * kGroup;  // whole groups are the fast case
      matmul(pass_.kernels(), keys, 0, rows, {inputs, count, scratch.products, kSegment},
             scratch.tile);
      for (int index = 0, query = first; index < count; ++index, ++query) {
        const Token& token = tokens[query / group_];
        if (token.entries <= first_entry) continue;
        choice_.keep(token, query % group_, first_entry, scratch.products + index * kSegment,
                     std::min(kSegment, token.entries - first_entry), scores_of(token, head));
      }
    }
  }

  const Choice choice_;
  decltype(Choice::indexer) index_;
  const Pass& pass_;
  const KvCache cache_;
  const int group_;            // query heads for each key head
  std::vector<Token> tokens_;  // of this round
  int64_t floats_ = 0;         // that their scores take
  float* scores_ = nullptr;
};

}  // namespace

Operation kernel_for(const op::Select& op) {
  return [op](Pass& pass) { Selector(EntryChoice{op, pass}).run(); };
}

Operation kernel_for(const op::SelectBlocks& op) {
  if (op.rule.by_products) return [op](Pass& pass) { Selector(MaxPooledChoice{op, pass}).run(); };
  return [op](Pass& pass) { Selector(BlockChoice{op, pass}).run(); };
}

Operation kernel_for(const op::CompressKeys& op) {
  return [op, rule = op.rule, output = op.output](Pass& pass) {
    const KvCache cache({op.state, op.keys, op.values}, pass);
    cache.append(pass);
    pass.each_span([&](const Span& span, int row) {
      const Pass own{pass.machine, pass.activations + row * pass.stride, pass.stride, span.tokens};
      own.each_token(2 * output.size(), [&](int token) {
        const int end = span.position + token + 1;
        for (int head = 0; end % rule.stride == 0 && head < output.heads; ++head) {
          float* mean = own.at(token, output, head);
          if (end < rule.kernel) {
            std::fill_n(mean, output.width, 0.0f);
          } else {
            cache.mean_of_keys(span.sequence, head, end - rule.kernel, rule.kernel, mean);
          }
        }
      });
    });
  };
}

ScratchSizes selection_scratch(const Kernels& kernels, int key_width, int64_t scores) {
  return {0, 0, std::max(kSelectionScores, scores) * int{sizeof(float)},
          std::max(ScoringSpace(type_named(kernels, "F16"), key_width).size,
                   ScoringSpace(type_named(kernels, "Q8_0"), key_width).size)};
}

}  // namespace hybridload::cpu

// What sparse attention does alike on every device: pooling tokens into entries, and writing down
// which entries or blocks a token sees.
#pragma once

#include "rows.h"

namespace hybridload {

// A softmax-weighted mean that takes its terms one by one. All zeros is the empty one.
struct RunningMean {
  float peak, total, sum;

  HL_ROW void add(float logit, float value) {
    const float next = total > 0 ? fmaxf(peak, logit) : logit;
    const float kept = total > 0 ? expf(peak - next) : 0, weight = expf(logit - next);
    *this = {next, total * kept + weight, sum * kept + weight * value};
  }
};

namespace op {

// Pools each group of `ratio` tokens into an entry. Where `values` is twice as wide as the output,
// its first half counts for the next group.
struct Pool {
  Slot values, gates, output;
  Constants<> biases;  // [ratio, values.width]; absent for a plain mean, which reads no gates
  int ratio;
  State state;
  HL_RECORD(Pool, values, gates, biases, ratio, state, output)

  constexpr int state_floats() const { return 6 * output.width; }
  void check() const {
    require(ratio > 0 && (values.width == output.width || values.width == 2 * output.width) &&
                gates.width == values.width && biases.is_absent_or_has(ratio * values.width),
            "a misshapen pool");
  }

  // One channel of some tokens of a sequence. `row` is the first token's.
  HL_ROW void run(float* row, int64_t stride, int position, int tokens, float* means,
                  int channel) const {
    RunningMean* stored = reinterpret_cast<RunningMean*>(means) + 2 * channel;
    RunningMean group = stored[0], next = stored[1];
    const int own = values.width - output.width + channel;
    for (int token = 0; token < tokens; ++token, row += stride) {
      const int place = (position + token) % ratio;
      const auto add = [&](RunningMean& mean, int column) {
        const float logit =
            biases ? row[gates.offset + column] + biases[place * values.width + column] : 0;
        mean.add(logit, row[values.offset + column]);
      };
      add(group, own);
      if (own != channel) add(next, channel);
      row[output.offset + channel] = group.sum / group.total;
      if (place == ratio - 1) group = next, next = {};
    }
    stored[0] = group, stored[1] = next;
  }
};

}  // namespace op

// The entries that an indexer chooses. Its slot holds a count, and then that many numbers in
// ascending order.
struct Selection {
  Slot slot;
  int ratio, top_k;  // the positions of an entry, and the entries that are chosen
  bool expands;      // it names those entries' positions, and the ones after the last entry

  constexpr int entries_at(int position) const { return (position + 1) / ratio; }
  constexpr int most() const { return expands ? (top_k + 1) * ratio - 1 : top_k; }

  HL_ROW void put(float* selected, int rank, int entry) const {
    const int width = expands ? ratio : 1;
    for (int part = 0; part < width; ++part)
      selected[1 + rank * width + part] = entry * width + part;
  }

  // Writes the count, and what follows the chosen entries.
  HL_ROW void finish(float* selected, int position) const {
    const int entries = entries_at(position), chosen = entries < top_k ? entries : top_k;
    int count = expands ? chosen * ratio : chosen;
    for (int tail = entries * ratio; expands && tail <= position; ++tail) selected[++count] = tail;
    selected[0] = count;
  }
};

// DeepSeek-V4.1's candidate blocks: one indexer picks the blocks with the best entries, and later
// ones choose only within those. The slot has their numbers in ascending order, once there are more
// blocks than it holds.
struct Candidates {
  Slot slot;
  int block;   // entries; 0 if the indexer has no part in this
  bool picks;  // otherwise it obeys them

  constexpr int blocks_in(int entries) const { return (entries + block - 1) / block; }
  constexpr bool leave_out_any(int entries) const {
    return block && blocks_in(entries) > slot.width;
  }

  // Leaves one score for a block, so that the best scores name the best blocks. The latest block is
  // always among them.
  HL_ROW void keep_best(float* scores, int entries, int index) const {
    float best = index + 1 == blocks_in(entries) ? INFINITY : -INFINITY;
    for (int at = index * block; at < (index + 1) * block && at < entries; ++at) {
      best = fmaxf(best, scores[at]);
      scores[at] = -INFINITY;
    }
    scores[index * block] = best;
  }

  HL_ROW void drop_unless_picked(const float* picked, float* scores, int entries, int index) const {
    int low = 0;
    for (int left = slot.width; left > 1; left -= left / 2) {
      if (picked[low + left / 2] <= index) low += left / 2;
    }
    if (picked[low] == index) return;
    for (int at = index * block; at < (index + 1) * block && at < entries; ++at)
      scores[at] = -INFINITY;
  }
};

// The choice of blocks in block-sparse attention, as hybridload/program/settings.py describes it.
//
// A compressed key is cached as the entry that its last position completes. A selection has a head
// for each KV head: how many positions the token sees, and then their blocks in ascending order.
struct BlockRule {
  int block, kernel, stride;  // positions
  int first_blocks, local_blocks, top_k;
  int coarsening;  // compressed keys in a coarse one
  int dense_until;
  bool by_products;  // each query head chooses alone, by its largest product with a block's keys

  constexpr int blocks() const { return first_blocks + top_k + local_blocks; }
  constexpr int entries_at(int position) const { return (position + 1) / stride; }
  // The entries that are complete before there is a kernel's worth of keys. They hold zeros.
  constexpr int skipped() const { return kernel / stride - 1; }
  constexpr int keys_at(int position) const {
    return entries_at(position) > skipped() ? entries_at(position) - skipped() : 0;
  }
  constexpr int candidates_at(int position) const {
    return position / block + 1 - first_blocks - local_blocks;
  }

  // A coarse key is the mean of compressed keys that follow each other without overlap, and so its
  // product with a query is the mean of theirs. Until there is one, they stand in themselves.
  struct Coarse {
    int count, parts, spacing;

    HL_ROW float sum(const float* products, int index) const {
      float total = 0;
      for (int part = 0; part < parts; ++part) total += products[index * parts + part * spacing];
      return total;
    }
  };
  constexpr Coarse coarse_keys(int keys) const {
    const int spacing = kernel / stride, starts = keys - (coarsening - 1) * spacing;
    if (starts <= 0) return {keys, 1, spacing};
    return {(starts + coarsening - 1) / coarsening, coarsening, spacing};
  }
  // Against a coarse total a key's share may exceed 1. The sum of a group's must stay finite.
  static constexpr float kMostLogShare = 80;

  // The largest share among the keys that start in the block, and the one before those.
  HL_ROW float score(const float* shares, int keys, int candidate) const {
    const int first = (first_blocks + candidate) * (block / stride), end = first + block / stride;
    float best = 0;
    for (int key = first ? first - 1 : 0; key < end && key < keys; ++key) {
      best = shares[key] > best ? shares[key] : best;
    }
    return best;
  }

  HL_ROW void put(float* selected, int rank, int candidate) const {
    selected[1 + first_blocks + rank] = first_blocks + candidate;
  }

  // Writes the count, and the blocks that are always seen.
  HL_ROW void finish(float* selected, int position) const {
    selected[0] = (blocks() - 1) * block + position % block + 1;
    for (int first = 0; first < first_blocks; ++first) selected[1 + first] = first;
    for (int age = 0; age < local_blocks; ++age) selected[blocks() - age] = position / block - age;
  }
};

// The entries that a token sees, in order.
struct Seen {
  const float* selected = nullptr;  // after the count; null for all entries
  int block_bits = 0;               // each of those numbers stands for 2^this entries

  constexpr int operator[](int place) const {
    if (!selected) return place;
    return (int(selected[place >> block_bits]) << block_bits) + (place & ((1 << block_bits) - 1));
  }
};

// A float's bits, changed so that they are in the floats' order.
constexpr uint32_t rank_of(uint32_t bits) { return bits ^ (bits >> 31 ? ~0u : 0x80000000u); }

}  // namespace hybridload

// Indexers: tensor cores score a sequence's cached entries for each token, and a block of threads
// selects the best.
#pragma once

#include "cuda/kernels/attention.h"
#include "cuda/kernels/row_select.h"

namespace hybridload::HL_TARGET {

constexpr int kPlaces = FewQueries::kPlaces, kTileHalves = kPlaces * kSlice;

// The products of up to 64 queries with kPlaces entries from `place`, spread as in `add_scores`.
HL_INLINE void multiply_entries(float (&scores)[1][8][4], const uint16_t* own_queries, int rows,
                                const KvCache& cache, int sequence, int head, int place,
                                int entries) {
  uint16_t* queries = reinterpret_cast<uint16_t*>(shared_memory());
  uint16_t* keys = queries + kTileHalves;
  for (int column = 0; column < cache.width; column += kSlice) {
    const int width = min(kSlice, cache.width - column);
    sync_block();
    fetch_rows(queries, rows, (rows + 15) / 16 * 16, width,
               [&](uint16_t* to, int row, int at, bool is_real) {
                 copy_soon(to, own_queries + row * cache.width + column + at, is_real);
               });
    fetch_cached<true, kPlaces>(keys, cache, sequence, head, Seen{}, place, entries - place, column,
                                width);
    await_copies();
    sync_block();
    if (int(threadIdx.x / 32) * 16 < rows) add_scores(scores, queries, keys, width);
  }
}

// A block takes one token, and every kIndexBlocks-th run of kPlaces entries.
HL_KERNEL(128, 3) score_entries(HL_ARGUMENTS Indexing job) {
  await_earlier_kernels();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, key_width = job.keys.width;
  const Token token = job.tokens[blockIdx.y];
  const int entries = job.selection.entries_at(token.position);
  if (entries <= job.selection.top_k) return;
  const uint16_t* own_queries = job.queries + int64_t{blockIdx.y} * job.heads * key_width;
  // [4, kPlaces], behind the queries and the keys
  float* by_warp = reinterpret_cast<float*>(shared_memory() + 2 * kTileHalves * 2);

  for (int place = blockIdx.x * kPlaces; place < entries; place += kIndexBlocks * kPlaces) {
    float totals[16] = {};
    for (int first = 0; first < job.heads; first += 64) {
      const int rows = min(64, job.heads - first);
      float scores[1][8][4] = {};
      multiply_entries(scores, own_queries + first * key_width, rows, job.keys, token.sequence, 0,
                       place, entries);
      HL_UNROLL for (int half = 0; half < 2; ++half) {
        const int row = warp * 16 + half * 8 + lane / 4;
        float weight = row < rows;
        if (job.weights && row < rows)
          weight = job.weights[int64_t{blockIdx.y} * job.stride + first + row];
        HL_UNROLL for (int n = 0; n < 16; ++n) {
          totals[n] += weight * fmaxf(scores[0][n / 2][2 * half + n % 2], 0);
        }
      }
    }
    HL_UNROLL for (int n = 0; n < 16; ++n) {
      for (int mask = 4; mask < 32; mask *= 2) totals[n] += from_lane_xor(totals[n], mask);
      if (lane < 4) by_warp[warp * kPlaces + n / 2 * 8 + lane * 2 + n % 2] = totals[n];
    }
    sync_block();
    if (const int own = threadIdx.x; own < kPlaces && place + own < entries) {
      job.scores[int64_t{blockIdx.y} * job.most_entries + place + own] =
          by_warp[own] + by_warp[kPlaces + own] + by_warp[2 * kPlaces + own] +
          by_warp[3 * kPlaces + own];
    }
  }
}

// Likewise, and for one key head. Each of its query heads keeps its own products.
HL_KERNEL(128, 3) score_compressed_keys(HL_ARGUMENTS BlockIndexing job) {
  await_earlier_kernels();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int key_head = blockIdx.z, group = job.group();
  const Token token = job.tokens[blockIdx.y];
  if (token.position < job.rule.dense_until) return;
  const int entries = job.rule.entries_at(token.position);
  const uint16_t* own_queries =
      job.queries + (int64_t{blockIdx.y} * job.heads + key_head * group) * job.keys.width;
  float* products = job.scores_of(blockIdx.y, key_head);

  for (int place = blockIdx.x * kPlaces; place < entries; place += kIndexBlocks * kPlaces) {
    for (int first = 0; first < group; first += 64) {
      float scores[1][8][4] = {};
      multiply_entries(scores, own_queries + first * job.keys.width, min(64, group - first),
                       job.keys, token.sequence, key_head, place, entries);
      HL_UNROLL for (int half = 0; half < 2; ++half) {
        const int head = first + warp * 16 + half * 8 + lane / 4;
        HL_UNROLL for (int n = 0; n < 16; ++n) {
          const int entry = place + n / 2 * 8 + lane % 4 * 2 + n % 2;
          if (head < group && entry < entries)
            products[head * job.most_entries + entry] = scores[0][n / 2][2 * half + n % 2];
        }
      }
    }
  }
}

// A block takes one key head of one token.
HL_KERNEL(1024, 1) choose_blocks(HL_ARGUMENTS BlockIndexing job) {
  await_earlier_kernels();
  const BlockRule& rule = job.rule;
  const Row row{job.selections + int64_t{blockIdx.x} * job.stride, job.stride,
                job.tokens[blockIdx.x], int(blockIdx.x), reinterpret_cast<float*>(shared_memory())};
  if (row.position() < rule.dense_until) return;
  const int group = job.group(), keys = rule.keys_at(row.position());
  float* const rows = job.scores_of(blockIdx.x, blockIdx.y);
  const auto products_of = [&](int head) {
    return rows + head * job.most_entries + rule.skipped();
  };

  float* log_totals = row.shared + kRowsShared / 4;
  const BlockRule::Coarse coarse = rule.coarse_keys(keys);
  row.each_head(group, [&](int head, int first, int step, auto reduce) {
    const auto logit = [&](int at) { return coarse.sum(products_of(head), at) / coarse.parts; };
    float peak = -1e30f, total = 0;
    for (int at = first; at < coarse.count; at += step) peak = fmaxf(peak, logit(at));
    peak = reduce(peak, Reduction::kMax);
    for (int at = first; at < coarse.count; at += step) total += fast_exp(logit(at) - peak);
    total = reduce(total, Reduction::kSum);
    if (!first) log_totals[head] = peak + logf(total);
  });
  sync_block();

  float* shares = rows + group * job.most_entries;
  row.each(1, keys, [&](int, int key) {
    float sum = 0;
    for (int head = 0; head < group; ++head)
      sum += fast_exp(fminf(products_of(head)[key] - log_totals[head], BlockRule::kMostLogShare));
    shares[key] = sum;
  });
  sync_block();

  const int candidates = rule.candidates_at(row.position());
  row.each(1, candidates, [&](int, int at) { rows[at] = rule.score(shares, keys, at); });
  sync_block();
  float* selected = row.values + blockIdx.y * job.selection_step;
  if (!threadIdx.x) rule.finish(selected, row.position());
  choose_best(row, rows, candidates, rule.top_k,
              [&](int rank, int candidate) { rule.put(selected, rank, candidate); });
}

// A block takes one query head of one token.
HL_KERNEL(1024, 1) choose_max_pooled_blocks(HL_ARGUMENTS BlockIndexing job) {
  await_earlier_kernels();
  const BlockRule& rule = job.rule;
  const Row row{job.selections + int64_t{blockIdx.x} * job.stride, job.stride,
                job.tokens[blockIdx.x], int(blockIdx.x), reinterpret_cast<float*>(shared_memory())};
  if (row.position() < rule.dense_until) return;
  const int group = job.group(), candidates = rule.candidates_at(row.position());
  float* const products =
      job.scores_of(blockIdx.x, blockIdx.y / group) + blockIdx.y % group * job.most_entries;
  float* const scores = products + group * job.most_entries;

  row.each_head(candidates, [&](int block, int first, int step, auto reduce) {
    float peak = -1e30f;
    for (int at = first; at < rule.block; at += step)
      peak = fmaxf(peak, products[block * rule.block + at]);
    peak = reduce(peak, Reduction::kMax);
    if (!first) scores[block] = peak;
  });
  sync_block();
  float* selected = row.values + blockIdx.y * job.selection_step;
  if (!threadIdx.x) rule.finish(selected, row.position());
  choose_best(row, scores, candidates, rule.top_k,
              [&](int rank, int candidate) { rule.put(selected, rank, candidate); });
}

}  // namespace hybridload::HL_TARGET

// The row operations of indexers: compressing keys, and selecting a token's best entries.
#pragma once

#include "cuda/kernels/row.h"

namespace hybridload::HL_TARGET {

HL_INLINE void run(const Row& row, const row::CompressKeys& op) {
  const KvCache& cache = op.keys;
  const int end = row.position() + 1;
  if (end % op.stride) return;
  row.each(op.output, [&](int head, int column) {
    float sum = 0;
    for (int position = end - op.kernel; position >= 0 && position < end; ++position) {
      const uint8_t* page = cache.page(row.token.sequence, position);
      const int index = cache.index(position, head) + column;
      const float half = half_to_float(
          load<uint16_t>(page + (cache.quantized ? cache.scale_at(index) : 2 * index)));
      sum += cache.quantized ? half * int8_t(page[index]) : half;
    }
    row.at(op.output, head)[column] = sum / op.kernel;
  });
}

HL_INLINE uint32_t rank_at(const float* score) { return rank_of(load<uint32_t>(score)); }

// The rank of the last score that is chosen, and how many of that rank are.
struct Cutoff {
  uint32_t least;
  int ties;
};

// A radix select: it finds the rank a byte at a time, from a histogram of the scores that match so
// far.
HL_INLINE Cutoff find_cutoff(const Row& row, const float* scores, int entries, int top_k) {
  int* counts = reinterpret_cast<int*>(row.shared);  // for each byte, from the highest down
  const int first_bin = threadIdx.x % 32 * 8;
  Cutoff cutoff{0, top_k};
  for (int shift = 24; shift >= 0; shift -= 8) {
    row.each(1, 256, [&](int, int bin) { counts[bin] = 0; });
    sync_block();
    row.each(1, entries, [&](int, int entry) {
      const uint32_t rank = rank_at(scores + entry);
      if ((rank ^ cutoff.least) >> shift < 256) fetch_add(counts + (~rank >> shift & 255));
    });
    sync_block();
    int own = 0, byte = 0, better = 0;
    for (int bin = first_bin; bin < first_bin + 8; ++bin) own += counts[bin];
    for (int bin = first_bin, before = warp_sum_before(own); bin < first_bin + 8;
         before += counts[bin++]) {
      if (before < cutoff.ties && cutoff.ties <= before + counts[bin])
        byte = 255 - bin, better = before;
    }
    cutoff.least |= uint32_t(warp_sum(byte)) << shift;
    cutoff.ties -= int(warp_sum(better));
    sync_block();
  }
  return cutoff;
}

// The sum over the block's threads before this one.
HL_INLINE int block_sum_before(const Row& row, int count) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const float in_warp = warp_sum_before(count);
  if (lane == 31) row.shared[warp] = in_warp + count;
  sync_block();
  const float before = in_warp + warp_sum(lane < warp ? row.shared[lane] : 0);
  sync_block();
  return before;
}

// Calls put(rank, entry) for the `top_k` best. Of equal scores, the earlier ones win.
HL_INLINE void choose_best(const Row& row, const float* scores, int entries, int top_k, auto put) {
  if (!top_k) return;
  const auto [least, ties] = find_cutoff(row, scores, entries, top_k);

  // Each thread has a run of entries, and learns how many the threads before it choose.
  const int thread = threadIdx.x, threads = blockDim.x, share = (entries + threads - 1) / threads;
  const int begin = min(thread * share, entries), end = min(begin + share, entries);
  int better = 0, equal = 0;
  for (int entry = begin; entry < end; ++entry) {
    better += rank_at(scores + entry) > least;
    equal += rank_at(scores + entry) == least;
  }
  int equal_before = block_sum_before(row, equal);
  int rank = block_sum_before(row, better) + min(equal_before, ties);
  for (int entry = begin; entry < end; ++entry) {
    const uint32_t own = rank_at(scores + entry);
    if (own > least || (own == least && equal_before++ < ties)) put(rank++, entry);
  }
}

HL_INLINE void run(const Row& row, const row::Select& op) {
  const Selection& selection = op.selection;
  const int entries = selection.entries_at(row.position());
  float* selected = row.at(selection.slot);
  if (!threadIdx.x) selection.finish(selected, row.position());
  if (entries <= selection.top_k) {
    return row.each(1, entries, [&](int, int entry) { selection.put(selected, entry, entry); });
  }
  const Candidates& candidates = op.candidates;
  const int blocks = candidates.leave_out_any(entries) ? candidates.blocks_in(entries) : 0;
  float* const scores = op.scores + int64_t{row.index} * op.most_entries;
  float* const picked = row.at(candidates.slot);
  if (blocks && !candidates.picks) {
    row.each(1, blocks,
             [&](int, int at) { candidates.drop_unless_picked(picked, scores, entries, at); });
    sync_block();
  }
  choose_best(row, scores, entries, selection.top_k,
              [&](int rank, int entry) { selection.put(selected, rank, entry); });
  if (!blocks || !candidates.picks) return;
  sync_block();
  row.each(1, blocks, [&](int, int at) { candidates.keep_best(scores, entries, at); });
  sync_block();
  choose_best(row, scores, entries, candidates.slot.width,
              [&](int rank, int entry) { picked[rank] = entry / candidates.block; });
}

}  // namespace hybridload::HL_TARGET

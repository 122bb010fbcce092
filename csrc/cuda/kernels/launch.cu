// Launches the kernels that do not depend on a weight's type.
#include "cuda/kernels/attention.h"
#include "cuda/kernels/fused_rows.h"
#include "cuda/kernels/recurrent.h"
#include "cuda/kernels/router.h"
#include "cuda/kernels/rows.h"
#include "cuda/kernels/select.h"
#include "cuda/kernels/sort.h"

namespace hybridload::HL_TARGET {

// A few tokens cannot fill the GPU with blocks, so each of theirs is as wide as it has use for.
void launch_rows(Device& device, const Rows& job, int tokens) {
  const int threads =
      std::min({tokens <= 128 ? 1024 : 256, job.most_threads, device.most_threads()});
  device.launch(run_rows, {unsigned(tokens), unsigned(job.blocks)}, threads,
                kRowsShared + sizeof job.operations, job);
}

void launch_normalizing(Device& device, const Normalizing& job, int tokens) {
  const Slot& x = job.steps.norm.x;
  const int threads = std::min({tokens <= 128 ? norm_threads(x.heads) : 256,
                                int(round_up(x.width / 4, 32)), device.most_threads()});
  device.launch(x.heads == 1 ? add_and_normalize<1> : add_and_normalize<Residual::kStreams>,
                {unsigned(tokens)}, threads, 4 * (32 + x.size()), job);
}

void launch_preparing(Device& device, const Preparing& job, int tokens) {
  const int heads = job.each[0].x.heads + job.each[1].x.heads + job.each[2].x.heads;
  device.launch(prepare_heads, {unsigned(tokens), divide_up(heads, kPreparedHeads)},
                32 * kPreparedHeads, 0, job);
}

bool is_router_type(std::string_view type) { return place_among(RouterTypes{}, type) >= 0; }

void launch_routing(Device& device, std::string_view type, Routing job) {
  const int threads = std::min(kRouterThreads, device.most_threads());
  for (Product& product : job.products.each) {
    product.type = place_among(RouterTypes{}, type);
    product.tile_rows = divide_up(threads, kMatvecThreads);
  }
  const Grid grid{unsigned(job.products.deal_blocks()), unsigned(job.products.tokens)};
  device.launch(route, grid, threads, kRowsShared + 8 * job.products.columns, job);
}

// So many blocks keep half a megabyte in flight, which is several times what PCIe 5 needs.
void launch_fetching(Device& device, Fetching job) {
  job.blocks = std::min(32, device.multiprocessors());
  device.launch(fetch_experts, {unsigned(job.blocks)}, std::min(256, device.most_threads()), 0,
                job);
}

void launch_sorting(Device& device, const Sorting& job) {
  device.launch(sort_assignments, {}, device.most_threads(), 8 * job.experts, job);
}

// The grid has room for the longest run that there can be, so that a graph serves any spans. The
// positions are split until all of the GPU's multiprocessors are busy.
template <bool kGathers, class Shape>
static void launch_attention_as(Device& device, Attention job, int tokens, int runs) {
  constexpr int kBlocksEach = Shape::kTiles == 1 ? 3 : 2;
  const unsigned tiles =
      divide_up((tokens - runs + 1) * job.heads / job.keys.heads, Shape::kQueries);
  Grid grid{tiles * divide_up(job.value_width, kSlice), unsigned(job.keys.heads * runs)};
  const int wanted_blocks = std::min(kBlocksEach * device.multiprocessors(), kCounters);
  job.splits =
      std::clamp<int>(wanted_blocks / (grid.x * grid.y), 1, std::min(job.splits, kMostSplits));
  grid.z = job.splits;
  device.launch(attention<kGathers, Shape>, grid, 128, Shape::kShared, job);
}

void launch_attention(Device& device, const Attention& job, int tokens, int runs) {
  const bool has_many = tokens * job.heads >= 2 * ManyQueries::kQueries * device.multiprocessors();
  if (has_many && job.keys.width == kSlice && job.value_width == kSlice)
    return launch_attention_as<false, ManyQueries>(device, job, tokens, runs);
  launch_attention_as<false, FewQueries>(device, job, tokens, runs);
}

void launch_gathered_attention(Device& device, const Attention& job, int tokens) {
  launch_attention_as<true, FewQueries>(device, job, tokens, tokens);
}

void launch_indexing(Device& device, const Indexing& job, int tokens) {
  const Grid grid{std::min<unsigned>(kIndexBlocks, divide_up(job.most_entries, kPlaces)),
                  unsigned(tokens)};
  device.launch(score_entries, grid, 128, FewQueries::kShared, job);
}

void launch_block_indexing(Device& device, const BlockIndexing& job, int tokens) {
  const unsigned heads = job.keys.heads;
  const Grid grid{std::min<unsigned>(kIndexBlocks, divide_up(job.most_entries, kPlaces)),
                  unsigned(tokens), heads};
  device.launch(score_compressed_keys, grid, 128, FewQueries::kShared, job);
  if (job.rule.by_products) {
    return device.launch(choose_max_pooled_blocks, {unsigned(tokens), unsigned(job.heads)},
                         device.most_threads(), kRowsShared, job);
  }
  device.launch(choose_blocks, {unsigned(tokens), heads}, device.most_threads(),
                kRowsShared + 4 * job.group(), job);
}

// For kernels whose warps each take a Segment of a run.
static int threads_for_segments(const Device& device, const Sequences& sequences) {
  const int segments = divide_up(sequences.token_count - sequences.run_count + 1, 16);
  return std::min(32 * std::min(segments, kMostSegments), device.most_threads());
}

void launch_in_order(Device& device, const Convolution& job) {
  const Grid grid{divide_up(job.x.width, 32), unsigned(job.sequences.run_count)};
  device.launch(convolve, grid, threads_for_segments(device, job.sequences), 0, job);
}

void launch_in_order(Device& device, const Scan& job) {
  const Grid grid{divide_up(job.lanes() * job.output.size(), kOrderedThreads),
                  unsigned(job.sequences.run_count)};
  const int stride = job.sequences.stride;
  const bool has_packets = is_aligned(job.queries, stride) && is_aligned(job.keys, stride) &&
                           (job.decays.width == 1 || is_aligned(job.decays, stride));
  device.launch(has_packets ? scan<4> : scan<1>, grid, kOrderedThreads, 0, job);
}

void launch_in_order(Device& device, const Pooling& job) {
  const Grid grid{divide_up(job.pool.output.width, 32), unsigned(job.sequences.run_count)};
  const int threads = threads_for_segments(device, job.sequences);
  device.launch(pool_tokens, grid, threads, threads * 2 * sizeof(RunningMean), job);
}

}  // namespace hybridload::HL_TARGET

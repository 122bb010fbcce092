// Causal attention over a KvCache.
//
// Each segment of the cache gets a softmax of its own, and a query's segments are then merged in
// order, so the bits do not depend on who computes what. With many queries, a thread takes a block
// of them through all segments and merges as it goes. With few, as in decoding, the segments are
// spread over the threads, and a second job merges them. Where each token sees entries of its own,
// a segment is made of those.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>

#include "cpu/matmul.h"
#include "cpu/ops/cpu_operations.h"
#include "cpu/ops/kv_cache.h"
#include "cpu/ops/scratch_sizes.h"

namespace hybridload::cpu {
namespace {

constexpr int kMostQueries = 192;  // in a block
// The memory for the parts of spread segments. More of them take several rounds.
constexpr int64_t kSpreadBytes = 16 << 20;

// A span's queries for one key head are numbered token by token. A block is a run of them.
struct Block {
  const Span* span;
  int first_row;  // of the span
  int head, first, count;
  int segments;  // that the span sees
  int number;    // of its first query, among those of the pass
};

// One block against one segment, counted from the first that its span sees.
struct Task {
  int block, segment;
};

// An operation keeps these from pass to pass, so that it allocates nothing.
struct WorkLists {
  std::vector<Block> blocks;
  std::vector<Task> tasks;
};

// A thread's memory.
struct alignas(64) Scratch {
  float scores[SegmentJob::kBatch * SegmentJob::kScoreStride];
  QueryView views[kMostQueries];

  // What follows it, as offsets from its start.
  struct Layout {
    int64_t queries, parts, totals, codes, gathered, end;

    Layout(int key_width, int value_width)
        : queries(sizeof(Scratch)),
          parts(queries + 2 * kMostQueries * key_width),
          totals(parts + SegmentJob::kBatch * PartialAttention::bytes(value_width)),
          codes(totals + kMostQueries * PartialAttention::bytes(value_width)),
          gathered(codes + 2 * kStrips * EntryShape{key_width, value_width, 0, 0}.strip_codes()),
          end(gathered + KvCache::gathered_bytes(kSegment, key_width, value_width)) {}
  };

  template <class Element = uint8_t>
  Element* at(int64_t offset) {
    return reinterpret_cast<Element*>(reinterpret_cast<uint8_t*>(this) + offset);
  }
};

// Computes one attention for all tokens of a pass.
class Attender {
 public:
  Attender(const op::Attend& attention, const Pass& pass, const KvCache& cache, WorkLists& lists)
      : attention_(attention),
        pass_(pass),
        cache_(cache),
        kernels_(pass.kernels().attention),
        threads_(pass.machine.pool.size()),
        sharing_(attention.queries.heads / attention.keys.heads),
        queries_(pass.tokens * attention.queries.heads),
        shape_{cache.shape.key_width, groups_in(attention.output.width) * kGroup,
               cache.shape.key_bytes, cache.shape.value_bytes},
        partial_bytes_(PartialAttention::bytes(shape_.value_width)),
        layout_(shape_.key_width, shape_.value_width),
        blocks_(lists.blocks),
        tasks_(lists.tasks) {}

  void run() {
    attention_.stores ? cache_.append(pass_) : cache_.check(pass_);
    int longest = 0;
    int64_t work = 0, heaviest = 0;  // in queries times segments; the latter of a modest block
    pass_.each_span([&](const Span& span, int row) {
      const int64_t segments = segments_of(span, row), queries = span.tokens * sharing_;
      longest = std::max<int>(longest, segments);
      work += segments * queries * attention_.keys.heads;
      heaviest = std::max(heaviest, segments * std::min<int64_t>(queries, 48));
    });
    // Each query also keeps its total.
    const int per_round = std::min<int64_t>(longest, kSpreadBytes / partial_bytes_ / queries_ - 1);
    const bool spreads = per_round >= 2 && work < 8 * threads_ * heaviest;
    const int size = block_size(spreads ? work * per_round / longest : queries_);
    blocks_.clear();
    pass_.each_span([&](const Span& span, int row) { add_blocks(span, row, size); });
    if (!spreads) return merge_as_we_go();
    for (int first = 0; first < longest; first += per_round) spread_segments(first, per_round);
  }

 private:
  int first_visible(int position) const {
    return attention_.state.window ? std::max(0, position - attention_.state.window + 1) : 0;
  }
  int first_segment(const Span& span) const { return first_visible(span.position) / kSegment; }
  int first_segment(const Block& block) const {
    return first_visible(position_of(block, block.first)) / kSegment;
  }
  Seen seen_by(int row, int position, int head) const {
    if (!attention_.selection || position < attention_.dense_until()) return {};
    if (!attention_.rule) return {pass_.at(row, *attention_.selection) + 1};
    return {pass_.at(row, *attention_.selection, head) + 1,
            std::countr_zero(unsigned(attention_.block()))};
  }
  Seen seen_by(const Block& block) const {
    return seen_by(block.first_row + block.first / sharing_, position_of(block, block.first),
                   block.head);
  }
  // One past the last entry that a token sees, among the cache's or among those selected for it.
  int end_of(const Span& span, int first_row, int token) const {
    const int row = first_row + token, position = span.position + token;
    if (attention_.ahead)
      return last_seen(span.position, span.tokens, token, *pass_.at(row, *attention_.ahead)) + 1;
    const float* selected = seen_by(row, position, 0).selected;
    return selected ? int(selected[-1]) : (position + 1) / attention_.state.ratio;
  }
  int end_of(const Block& block) const {
    const int token = (block.first + block.count - 1) / sharing_;
    return end_of(*block.span, block.first_row, token);
  }
  int segments_of(const Span& span, int row) const {
    int end = 1;
    for (int token = 0; token < span.tokens; ++token) {
      end = std::max(end, end_of(span, row, token));
    }
    return (end - 1) / kSegment - first_segment(span) + 1;
  }
  int position_of(const Block& block, int query) const {
    return block.span->position + query / sharing_;
  }
  float* at(const Block& block, int query, const Slot& slot) const {
    return pass_.at(block.first_row + query / sharing_, slot, head_of(block, query));
  }
  int head_of(const Block& block, int query) const {
    return block.head * sharing_ + query % sharing_;
  }

  int blocks() const { return static_cast<int>(blocks_.size()); }

  // A large block shares the work of fetching a segment, but each thread should have some tasks.
  // Those under eight queries are mostly that work, and are only for threads that would have none.
  int block_size(int64_t queries) const {
    const int64_t least = std::clamp<int64_t>(queries / threads_, 4, 8);
    return std::clamp<int64_t>(queries / (4 * threads_), least, kMostQueries);
  }

  // Tokens with a selection share no block.
  void add_blocks(const Span& span, int row, int size) {
    const int queries = span.tokens * sharing_, segments = segments_of(span, row);
    const int dense_tokens = std::clamp(attention_.dense_until() - span.position, 0, span.tokens);
    const int dense = attention_.selection ? dense_tokens * sharing_ : queries;
    for (int head = 0; head < attention_.keys.heads; ++head) {
      for (int first = 0; first < queries; first += blocks_.back().count) {
        const int left = first < dense ? dense - first : sharing_ - first % sharing_;
        const int pieces = (left + size - 1) / size;
        const int number = row * attention_.queries.heads + head * queries + first;
        blocks_.push_back(
            {&span, row, head, first, pieces > 2 ? size : left / pieces, segments, number});
      }
    }
  }

  // Calls body(from, to, the thread's Scratch) on ranges that cover [0, count).
  void divide(int count, const auto& body) const {
    const auto memory = pass_.machine.private_memory(layout_.end);
    pass_.machine.pool.run(count, [&](int from, int to, int thread) {
      body(from, to, *reinterpret_cast<Scratch*>(memory(thread)));
    });
  }

  void round_queries(const Block& block, Scratch& scratch) const {
    for (int index = 0; index < block.count; ++index) {
      int16_t* codes = scratch.at<int16_t>(layout_.queries) + index * shape_.key_width;
      scratch.views[index].scale =
          kernels_.round_query(at(block, block.first + index, attention_.queries),
                               attention_.queries.width, codes) *
          attention_.scale * std::numbers::log2e_v<float>;
    }
  }

  // The bytes of a segment, if the block reads them in order.
  std::span<const uint8_t> bytes_of(const Block& block, int segment) const {
    if (attention_.gathers() || seen_by(block).selected) return {};
    const int first = segment * kSegment;
    return cache_.bytes_of(block.span->sequence, block.head, first, end_of(block) - first);
  }

  // For a segment that no earlier one has prefetched. In order, it comes twice as fast as the
  // products would fetch it.
  void prefetch(const Block& block, int segment) const {
    const std::span<const uint8_t> bytes = bytes_of(block, segment);
    for (size_t at = 0; at < bytes.size(); at += 64) __builtin_prefetch(&bytes[at]);
  }

  // The block's queries, which have been rounded, against one segment.
  void attend(const Block& block, int segment, std::span<const uint8_t> upcoming, Scratch& scratch,
              Partials parts, Partials totals = {}) const {
    SegmentJob job{.shape = shape_,
                   .runs = {},
                   .upcoming = upcoming,
                   .queries = scratch.at<int16_t>(layout_.queries),
                   .views = scratch.views,
                   .count = block.count,
                   .scores = scratch.scores,
                   .codes = scratch.at<int16_t>(layout_.codes),
                   .parts = parts,
                   .totals = totals};
    const Seen seen = seen_by(block);
    const int start = segment * kSegment, count = std::min(end_of(block) - start, kSegment);
    for (int first = 0; first < count; first += kStrip) {
      const int64_t gathered =
          layout_.gathered + KvCache::gathered_bytes(first, shape_.key_width, shape_.value_width);
      job.runs[first / kStrip] = cache_.run(block.span->sequence, block.head, seen, start + first,
                                            std::min(kStrip, count - first), scratch.at(gathered));
    }
    for (int index = 0, token = block.first / sharing_; index < block.count; ++token) {
      const int position = block.span->position + token, begin = first_visible(position) - start;
      const int end = std::clamp(end_of(*block.span, block.first_row, token) - start, 0, kSegment);
      for (; index < std::min(block.count, (token + 1) * sharing_ - block.first); ++index) {
        scratch.views[index].begin = begin, scratch.views[index].end = end;
      }
    }
    cache_.attention()(job);
  }

  // A sink takes its share of the softmax and adds no value.
  void begin(const Block& block, int query, PartialAttention& total) const {
    constexpr float kLog2e = std::numbers::log2e_v<float>;
    total = {PartialAttention::kNothingSeen, 0, 1};
    std::fill_n(total.sums(), shape_.value_width, 0.0f);
    if (attention_.sinks) {
      total = {attention_.sinks[head_of(block, query)] * kLog2e, 1, 1};
    } else if (attention_.earlier_totals) {
      total = {*at(block, query, *attention_.earlier_totals) * kLog2e, 1, 1};
      std::copy_n(at(block, query, attention_.output), attention_.output.width, total.sums());
    }
  }

  void finish(const Block& block, int query, PartialAttention& total) const {
    float* output = at(block, query, attention_.output);
    const float *sums = total.sums(), scale = 1 / total.sum;
    for (int column = 0; column < attention_.output.width; ++column) {
      output[column] = sums[column] * scale;
    }
    if (attention_.totals) {
      *at(block, query, *attention_.totals) =
          total.max * std::numbers::ln2_v<float> + std::log(total.sum);
    }
  }

  void merge_as_we_go() const {
    divide(blocks(), [&](int from, int to, Scratch& scratch) {
      const Partials parts{scratch.at(layout_.parts), partial_bytes_};
      const Partials totals{scratch.at(layout_.totals), partial_bytes_};
      for (int number = from; number < to; ++number) {
        const Block &block = blocks_[number], &next = blocks_[std::min(number + 1, blocks() - 1)];
        round_queries(block, scratch);
        for (int index = 0; index < block.count; ++index)
          begin(block, block.first + index, totals[index]);
        for (int segment = first_segment(block), end = end_of(block); segment * kSegment < end;
             ++segment) {
          const bool is_last = (segment + 1) * kSegment >= end;
          attend(block, segment,
                 is_last ? bytes_of(next, first_segment(next)) : bytes_of(block, segment + 1),
                 scratch, parts, totals);
        }
        for (int index = 0; index < block.count; ++index)
          finish(block, block.first + index, totals[index]);
      }
    });
  }

  // A block's segments follow each other, so that a thread seldom has to round other queries.
  void list_tasks(int first, int count) {
    tasks_.clear();
    for (int index = 0; index < blocks(); ++index) {
      const int last = std::min(first + count, blocks_[index].segments);
      for (int segment = first; segment < last; ++segment) tasks_.push_back({index, segment});
    }
  }

  // One round: `count` segments of each block.
  void spread_segments(int first, int count) {
    list_tasks(first, count);
    const int total = static_cast<int>(tasks_.size());
    // [queries, count + 1]. The last of each is the query's total, which lasts through the rounds.
    const int64_t stride = (count + 1) * partial_bytes_;
    uint8_t* const memory = pass_.machine.partial.reserve(queries_ * stride);
    const auto segment_of = [&](const Task& task) {
      return first_segment(*blocks_[task.block].span) + task.segment;
    };
    divide(total, [&](int from, int to, Scratch& scratch) {
      for (int index = from; index < to; ++index) {
        const Task &task = tasks_[index], &next = tasks_[std::min(index + 1, total - 1)];
        const Block& block = blocks_[task.block];
        if (index == from || task.block != tasks_[index - 1].block) round_queries(block, scratch);
        // With few tasks for each thread, the next one is likely to be another's.
        const bool are_few = total <= 2 * threads_, goes_on = index + 1 < total && !are_few;
        if (are_few) prefetch(block, segment_of(task));
        const auto upcoming = bytes_of(blocks_[next.block], segment_of(next));
        attend(block, segment_of(task), upcoming.first(goes_on ? upcoming.size() : 0), scratch,
               {memory + block.number * stride + (task.segment - first) * partial_bytes_, stride});
      }
    });
    pass_.machine.pool.run(queries_, [&](int from, int to, int) {
      for (int number = from; number < to; ++number) {
        const Block& block = std::ranges::upper_bound(blocks_, number, {}, &Block::number)[-1];
        const int query = block.first + number - block.number, left = block.segments - first;
        const Partials own{memory + number * stride, partial_bytes_};
        if (first == 0) begin(block, query, own[count]);
        for (int part = 0; part < std::min(count, left); ++part) {
          kernels_.merge(own[part], own[count], shape_.value_width);
        }
        if (left > 0 && left <= count) finish(block, query, own[count]);
      }
    });
  }

  const op::Attend& attention_;
  const Pass& pass_;
  const KvCache& cache_;
  const AttentionKernels& kernels_;
  const int threads_;
  const int sharing_;  // query heads for each key head
  const int queries_;  // of the pass
  const EntryShape shape_;
  const int64_t partial_bytes_;
  const Scratch::Layout layout_;
  std::vector<Block>& blocks_;
  std::vector<Task>& tasks_;
};

}  // namespace

Operation kernel_for(const op::Attend& op) {
  return [op, lists = WorkLists()](Pass& pass) mutable {
    const KvCache cache({op.state, op.keys, op.values, op.gathers()}, pass);
    Attender(op, pass, cache, lists).run();
  };
}

ScratchSizes attention_scratch(const Kernels&, int key_width, int value_width) {
  const Scratch::Layout layout(groups_in(key_width) * kGroup, groups_in(value_width) * kGroup);
  return {0, 0, kSpreadBytes, layout.end + 128};
}

}  // namespace hybridload::cpu

// Causal attention over a KvCache.
//
// Each segment of the cache gets a softmax of its own, and the segments are then merged in order.
// Prefill merges as it goes. Decode spreads the segments over the threads and merges afterwards.
#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "cpu/dispatch.h"
#include "cpu/ops/kv_cache.h"
#include "cpu/ops/operations.h"
#include "cpu/products.h"

namespace hybridload::ops {
namespace {

// A pass's queries for one key head are numbered token by token. A block is a run of them.
constexpr int kBlockQueries = KvCache::kMostQueries;

struct Block {
  int head, first, count;
};

// The weighted sums of a block's queries, not yet divided.
struct Partial {
  SoftmaxPart* softmax;  // [queries]
  float* sums;           // [queries, padded width]
};

class Attender {
 public:
  Attender(const Attention& attention, const Pass& pass, const KvCache& cache)
      : attention_(attention),
        pass_(pass),
        cache_(cache),
        kernels_(pass.kernels()),
        sharing_(attention.queries.heads / attention.keys.heads),
        queries_(pass.tokens * sharing_),
        width_(groups_in(attention.output.width) * kGroup),
        key_groups_(groups_in(attention.keys.width)),
        query_bytes_(cache.query_bytes()) {}

  void run() {
    const int last = pass_.position + pass_.tokens - 1;
    const int segments = last / kSegment - first_visible(pass_.position) / kSegment + 1;
    if (segments > cache_.segments()) throw std::out_of_range("the tokens do not fit the cache");
    append();
    // The partial sums of every segment take memory, so only a handful of tokens are spread.
    segments > 1 && pass_.tokens <= 8 ? spread_segments(segments) : merge_as_we_go();
  }

 private:
  struct Scratch {
    float* scores;  // [kBlockQueries, kSegment]
    uint8_t *queries, *tile;
    Partial total, part;
  };

  int first_visible(int position) const {
    return attention_.window ? std::max(0, position - attention_.window + 1) : 0;
  }
  int position_of(int query) const { return pass_.position + query / sharing_; }
  int head_of(const Block& block, int query) const {
    return block.head * sharing_ + query % sharing_;
  }

  int blocks_per_head() const { return (queries_ + kBlockQueries - 1) / kBlockQueries; }
  int blocks() const { return blocks_per_head() * attention_.keys.heads; }
  Block block_at(int index) const {
    const int first = index % blocks_per_head() * kBlockQueries;
    return {index / blocks_per_head(), first, std::min(kBlockQueries, queries_ - first)};
  }

  int64_t partial_bytes() const {
    const int queries = std::min(queries_, kBlockQueries);
    return (queries * (width_ * sizeof(float) + sizeof(SoftmaxPart)) + 63) / 64 * 64;
  }
  Partial partial_at(uint8_t* memory) const {
    float* sums = reinterpret_cast<float*>(memory);
    return {reinterpret_cast<SoftmaxPart*>(sums + std::min(queries_, kBlockQueries) * width_),
            sums};
  }

  // Returns a function from a thread's number to its Scratch.
  auto reserve_scratch() const {
    const int64_t queries = kBlockQueries * kSegment * sizeof(float);
    const int64_t tile = queries + kBlockQueries * query_bytes_;
    const int64_t total = tile + key_groups_ * cache_.type.scratch_per_group;
    const auto memory = pass_.machine.private_memory(total + 2 * partial_bytes());
    return [=, this](int thread) {
      uint8_t* start = memory(thread);
      return Scratch{reinterpret_cast<float*>(start), start + queries, start + tile,
                     partial_at(start + total), partial_at(start + total + partial_bytes())};
    };
  }

  void append() const {
    const Slot& keys = attention_.keys;
    const std::optional<Slot>& values = attention_.values;
    pass_.each_token(2 * keys.size(), [&](int token) {
      const int position = pass_.position + token;
      for (int head = 0; head < keys.heads; ++head) {
        cache_.put_key(head, position, pass_.at(token, keys, head));
        if (values) cache_.put_value(head, position, pass_.at(token, *values, head));
      }
    });
  }

  void encode_queries(const Block& block, const Scratch& scratch) const {
    for (int index = 0, query = block.first; index < block.count; ++index, ++query) {
      kernels_.encode[static_cast<int>(cache_.type.encoding)](
          pass_.at(query / sharing_, attention_.queries, head_of(block, query)),
          attention_.queries.width, scratch.queries + index * query_bytes_);
    }
  }

  // A query that sees nothing of the segment gets a maximum of minus infinity.
  void attend(const Block& block, int segment, const Scratch& scratch, const Partial& part) const {
    const int start = segment * kSegment;
    const int positions =
        std::clamp(position_of(block.first + block.count - 1) + 1 - start, 0, kSegment);
    const KvCache::Segment cached = cache_.segment(block.head, segment, positions);
    cache_.score(kernels_, cached, scratch.queries, block.count, scratch.scores, scratch.tile);
    for (int index = 0; index < block.count; ++index) {
      const int position = position_of(block.first + index);
      part.softmax[index] = kernels_.exponentiate(
          scratch.scores + index * kSegment, first_visible(position) - start,
          std::min(positions, position + 1 - start), positions, attention_.scale);
    }
    cache_.weigh(cached, scratch.scores, block.count, part.sums);
  }

  // A sink takes its share of the softmax and adds no value.
  void begin(const Block& block, const Partial& total) const {
    std::fill_n(total.sums, block.count * width_, 0.0f);
    for (int index = 0; index < block.count; ++index) {
      total.softmax[index] =
          attention_.sinks.empty()
              ? SoftmaxPart{-INFINITY, 0}
              : SoftmaxPart{attention_.sinks[head_of(block, block.first + index)], 1};
    }
  }

  void merge(const Block& block, const Partial& part, const Partial& total) const {
    for (int index = 0; index < block.count; ++index) {
      const SoftmaxPart added = part.softmax[index];
      if (added.sum == 0) continue;
      SoftmaxPart& known = total.softmax[index];
      const bool larger = added.max > known.max;
      const float smaller = std::exp(-std::abs(added.max - known.max));
      const float keep = larger ? smaller : 1, scale = larger ? 1 : smaller;
      kernels_.blend(total.sums + index * width_, keep, part.sums + index * width_, scale, width_);
      known = {larger ? added.max : known.max, known.sum * keep + added.sum * scale};
    }
  }

  void finish(const Block& block, const Partial& total) const {
    for (int index = 0, query = block.first; index < block.count; ++index, ++query) {
      float* output = pass_.at(query / sharing_, attention_.output, head_of(block, query));
      const float* sums = total.sums + index * width_;
      const float scale = 1 / total.softmax[index].sum;
      for (int column = 0; column < attention_.output.width; ++column) {
        output[column] = sums[column] * scale;
      }
    }
  }

  void merge_as_we_go() const {
    const auto scratch_of = reserve_scratch();
    pass_.machine.pool.run(blocks(), [&](int from, int to, int thread) {
      const Scratch scratch = scratch_of(thread);
      for (int index = from; index < to; ++index) {
        const Block block = block_at(index);
        encode_queries(block, scratch);
        begin(block, scratch.total);
        const int last = position_of(block.first + block.count - 1) / kSegment;
        for (int segment = first_visible(position_of(block.first)) / kSegment; segment <= last;
             ++segment) {
          attend(block, segment, scratch, scratch.part);
          merge(block, scratch.part, scratch.total);
        }
        finish(block, scratch.total);
      }
    });
  }

  void spread_segments(int segments) const {
    const auto scratch_of = reserve_scratch();
    const int first_segment = first_visible(pass_.position) / kSegment;
    uint8_t* parts = pass_.machine.partial.reserve(blocks() * segments * partial_bytes());
    // Tasks go segment by segment, which is the order of the cache in memory.
    pass_.machine.pool.run(segments * blocks(), [&](int from, int to, int thread) {
      const Scratch scratch = scratch_of(thread);
      for (int task = from; task < to; ++task) {
        const Block block = block_at(task % blocks());
        encode_queries(block, scratch);
        attend(block, first_segment + task / blocks(), scratch,
               partial_at(parts + task * partial_bytes()));
      }
    });
    pass_.machine.pool.run(blocks(), [&](int from, int to, int thread) {
      const Partial total = scratch_of(thread).total;
      for (int index = from; index < to; ++index) {
        const Block block = block_at(index);
        begin(block, total);
        for (int task = index; task < segments * blocks(); task += blocks()) {
          merge(block, partial_at(parts + task * partial_bytes()), total);
        }
        finish(block, total);
      }
    });
  }

  const Attention& attention_;
  const Pass& pass_;
  const KvCache& cache_;
  const Kernels& kernels_;
  const int sharing_;  // query heads for each key head
  const int queries_;  // for each key head
  const int width_, key_groups_;
  const int64_t query_bytes_;
};

}  // namespace

Operation attend(Attention attention) {
  return [attention = std::move(attention)](Pass& pass) {
    const KvCache cache(attention, pass.state[attention.cache]);
    Attender(attention, pass, cache).run();
  };
}

}  // namespace hybridload::ops

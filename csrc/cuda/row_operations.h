// The row operations of a GPU, each of which touches one token alone. Any run of them can be one
// launch. The commonest runs have kernels of their own, which row_batch.h looks for.
#pragma once

#include <cstring>
#include <type_traits>

#include "cuda/fetching.h"
#include "cuda/scratch.h"
#include "sparse.h"

namespace hybridload::HL_TARGET {

// Whether a slot can be loaded four floats at a time, in rows that lie `stride` apart.
constexpr bool is_aligned(const Slot& slot, int stride) {
  return (slot.offset | slot.width | slot.step | stride) % 4 == 0;
}

constexpr bool is_same(const Slot& a, const Slot& b) {
  return a.offset == b.offset && same_shape(a, b) && (a.heads == 1 || a.step == b.step);
}

// The same values as one head, if the heads are neighbours. Otherwise no heads.
constexpr Slot joined(const Slot& slot) {
  if (slot.heads > 1 && slot.step != slot.width) return {};
  return {slot.offset, std::min(slot.heads, 1), slot.size(), slot.size()};
}

constexpr bool overlap(const Slot& a, const Slot& b) {
  return a.offset < b.end() && b.offset < a.end();
}

// A layer's keys or its values. Their part of a page is [entries, heads, width] in F16; or in Q8_0,
// those signed bytes and then an F16 scale for every 32.
struct KvCache {
  uint8_t* first_page;
  int64_t page_bytes;
  PageTables page_tables;
  int ring;
  int heads, width;  // the width is padded to a multiple of 32
  bool quantized;
  // Bidirectional attention has no pages: the F16 entries of a pass's tokens lie `page_bytes`
  // apart, and a sequence is known by its first row.
  bool is_packed = false;
  int ratio_bits = 0;  // an entry stands for 2^this positions

  constexpr int page_entries() const { return kPage >> ratio_bits; }
  constexpr uint8_t* page(int sequence, int entry) const {
    if (is_packed) return first_page + (sequence + (entry & -kPage)) * page_bytes;
    return first_page + page_tables.page(sequence, entry << ratio_bits, ring) * page_bytes;
  }
  constexpr int index(int entry, int head) const {
    return ((entry & (page_entries() - 1)) * heads + head) * width;
  }
  constexpr int scale_at(int index) const {
    return page_entries() * heads * width + index / 32 * 2;
  }
};

// The flags by which the GPU and the host tell each other how far a layer's experts are. They lie
// in pinned memory, on cache lines of their own, and each holds the number of a pass.
struct ExchangeFlags {
  alignas(
      64) volatile int published[kFewTokens];  // twice that, plus one if there is work for the host
  alignas(64) volatile int answered;
};

// How long a kernel waits for the host's answer. In pinned memory, and one for all layers.
struct Timeout {
  int seconds;
  volatile int expired_in;  // the latest pass in which a wait ran out; its later waits end at once
};

// Where a layer's missing experts are handed to the host: a row of floats for each token.
struct Exchange {
  float* rows;
  ExchangeFlags* flags;
  Timeout* timeout;
};

// The GPU's own row operations, which serve those of a program. The others are in rows.h.
namespace row {

// Writes a token's keys or values to their cache.
struct ToCache {
  Slot x;
  KvCache cache;
};
// Scales a token's queries, and rounds them to halves.
struct ToQueries {
  Slot x;
  float scale;
  uint16_t* queries;
  int padded_width;
};
// The mean of the latest `kernel` cached keys, for a token that completes a stride.
struct CompressKeys {
  KvCache keys;
  Slot output;
  int kernel, stride;
};
// Chooses a token's best entries by their scores.
struct Select {
  Selection selection;
  Candidates candidates;
  float* scores;  // [tokens, most_entries]
  int most_entries;
};
// Multiplies the streams of a hyper-connection by the sigmoid of their gates, and takes their sum
// times `scale` plus `shift`. The output's heads only divide that work. All slots are aligned.
struct GatedMean {
  Slot x, gates, output;
  const float *scale, *shift;
};
// Counts a token's choices, which the pool's eviction goes by.
struct CountUses {
  Slot choices;
  int* uses;  // of each expert, ever
};
// A product's inputs as InputGroups.
struct ToBytes {
  Slot x;
  uint8_t* groups;
};
// A product's inputs as halves, each head with a scale. Unscaled they might overflow.
struct ToHalves {
  Slot x;
  uint16_t* halves;
  float* scales;
  int padded_width;
};
// Gives slots to those of all tokens' missing experts that are worth fetching, and enters them in
// the table. They must be copied there before any product reads them.
struct ChooseFetches {
  Slot choices;
  int tokens;
  int first;  // the number in the pool of the layer's first expert
  const uint8_t** table;
  const FetchSource* sources;
  FetchState* state;
};
// Tells the host which of its experts a token needs. The GPU does not wait here.
struct Publish {
  Slot x, choices;
  const uint8_t* const* table;
  Exchange exchange;
};
// Weighs the experts' results. With an exchange, it waits for the host's share if there is one.
struct Mix {
  Slot results, choices, output;
  const uint8_t* const* table;  // null if the GPU has all experts
  Exchange exchange;
  bool accumulate;  // the host's share is ready: in the exchange's rows, or else in the output
};

template <class... Operations>
struct List {};
using All =
    List<op::RmsNorm, op::Add, op::Gate, op::Copy, op::Gather, op::KeepLogitRows, op::RopeAngles,
         op::ApplyRope, ToCache, ToQueries, op::Route, CountUses, ToBytes, ToHalves, Publish, Mix,
         Select, CompressKeys, op::Affine, op::Map, op::Center, op::ApplyTemperature, op::Dot,
         op::MixHeads, op::Sinkhorn, op::WeighChoices, op::ScaleChoices, ChooseFetches, GatedMean,
         op::LayerNorm, op::Clamp, op::Multiply, op::ScoreHeads, op::Softmax>;

// Those that a router's last block can run once it has chosen.
using AfterRoute = List<op::ScaleChoices, ChooseFetches, Publish, CountUses>;

template <class... Operations>
constexpr int count_of(List<Operations...>) {
  return sizeof...(Operations);
}

template <class Operation, class... Operations>
constexpr bool is_in(List<Operations...>) {
  return (std::is_same_v<Operation, Operations> || ...);
}

template <class Operation, class First, class... Others>
constexpr int kind_of(List<First, Others...>) {
  if constexpr (std::is_same_v<Operation, First>) {
    return 0;
  } else {
    return 1 + kind_of<Operation>(List<Others...>{});
  }
}

}  // namespace row

// Any row operation, as a tagged union. Kernels take no std::variant.
struct RowOperation {
  int kind;
  // Which of a token's blocks run it. If there are several, each takes one head.
  int16_t first_block, blocks;
  alignas(8) char bytes[88];

  template <class Operation>
  static constexpr int kKind = row::kind_of<Operation>(row::All{});

  template <class Operation>
  constexpr const Operation& as() const {
    return reinterpret_cast<const Operation&>(bytes);
  }
  template <class Operation>
  constexpr const Operation* get_if() const {
    return kind == kKind<Operation> ? &as<Operation>() : nullptr;
  }

  template <class Operation>
  static RowOperation of(const Operation& operation) {
    static_assert(sizeof operation <= sizeof bytes);
    RowOperation erased{kKind<Operation>, 0, 1, {}};
    std::memcpy(erased.bytes, &operation, sizeof operation);
    return erased;
  }
};

// The tokens that a launch works on, and their rows of activations.
struct TokenRows {
  float* activations;
  const Token* tokens;
  int stride;
};

// The row operations of one launch.
struct Rows {
  static constexpr int kMost = 16;

  TokenRows tokens;
  int count;
  int blocks = 1, most_threads = 1024;  // for each token, and that one of them has use for
  RowOperation operations[kMost];
};

// Below, an operation is absent if its slots have no heads.

// The steps from one block's result to the next one's input. All slots are aligned. The norm's have
// one head, or one for each stream of a hyper-connection; only then are there `spread` and
// `affine`.
struct Residual {
  static constexpr int kMostColumns = 8192;  // which shared memory holds twice
  static constexpr int kStreams = 4;

  op::Gate gate;  // of a shared expert's result, by one value
  row::Mix mix;
  op::Add shared;       // that result, to the mix
  op::MixHeads spread;  // each stream's share of the result, which is the mix if there is one
  op::Add sum;          // of the hidden state and the result, or its shares
  op::RmsNorm norm;     // of that sum if there is one; never absent
  op::Affine affine;    // with a scale for each value, and one shift
  row::ToBytes bytes;
  row::ToHalves halves;

  constexpr const Slot& result() const { return spread.x.heads ? spread.x : sum.y; }
};

// The steps that prepare attention's queries, keys or values. All slots are aligned.
struct HeadSteps {
  static constexpr int kMostWidth = 256;

  Slot x, output;        // the same without a norm
  const float* weights;  // of an RMS norm, or null
  float epsilon;
  op::ApplyRope rope;
  row::ToQueries queries;
  row::ToCache cache;
};

}  // namespace hybridload::HL_TARGET

// The kernels' arguments, and their launchers. Pointers are the device's, and no launch waits.
#pragma once

#include <array>
#include <span>
#include <string_view>
#include <utility>

#include "cuda/device.h"
#include "cuda/row_operations.h"
#include "scale_grid.h"

namespace hybridload::HL_TARGET {

constexpr unsigned divide_up(int number, int by) { return (number + by - 1) / by; }

// A matrix's scales, where they lie apart: one for each block of rows and columns, row by row.
// Offsets count from the start of the matrix, and are 0 for what it lacks.
struct Scales {
  int64_t offset = 0;
  int64_t zeros = 0;   // a byte for each scale
  int64_t groups = 0;  // with act-order, each column's block, as an int
  int64_t factor = 0;  // a float that multiplies every scale
  ScaleType type = ScaleType::kF32;
  int block_rows = 1, block_columns = 1;
  int width = 1;  // scales in one row of the grid
};

// One product with a dense matrix, a matrix for each head, or routed experts. An assignment is
// one token's use of one matrix, and has the number token * per_token + index.
struct Product {
  const uint8_t* first;                  // without a table, matrices lie `offset` bytes apart
  const uint8_t* const volatile* table;  // each expert's slot, or null if it is not on the GPU
  int64_t offset;                        // with a table, that of the matrix within a slot
  Scales scales;
  const float* bias;  // [matrices, rows], or null
  float* output;
  int rows;
  int output_stride,
      output_step;   // from token to token, and within one from assignment to assignment
  bool accumulates;  // with the output as its bias; only for floats
  // For a few tokens, launchers set these. Each product has a run of the grid's blocks.
  int type;  // its place among the types that the kernel takes
  int first_block, tile_rows;

  constexpr const uint8_t* matrix(int number) const {
    if (!table) return first + number * offset;
    const uint8_t* slot = number >= 0 ? table[number] : nullptr;
    return slot ? slot + offset : nullptr;
  }
  constexpr float bias_of(int number, int row) const {
    return bias ? bias[int64_t{number} * rows + row] : 0;
  }
};

// Up to kTileTokens assignments to one expert, which tensor cores take at once.
struct Tile {
  int number, first, count;  // a matrix, and a run of `order`
};

constexpr int kMostProducts = 4;
constexpr int kMatvecThreads = 128;  // for one token; twice as many for several
// Wider inputs and a row of weights do not fit a block's shared memory together.
constexpr int kMostMatvecColumns = 32768;
// Up to this width, it is faster for every block to round the inputs than to launch a kernel for
// it.
constexpr int kMostRoundedColumns = 4096;

// Products that share their inputs, such as Q, K and V, or gate and up.
struct Matmul {
  Product each[kMostProducts];
  int count, columns, tokens, per_token;
  bool own_inputs;  // each assignment has its own input, rather than each token
  int stride;       // of the activations
  // Of the first token; null if an assignment's index is its matrix. These and the tables may be
  // read before `await_earlier_kernels`, and so must pass by the L1 cache.
  const volatile float* choices;
  const float* floats;  // the inputs as they lie, `float_step` apart within a token
  int float_step;
  // The same as halves for `matmul`, or as InputGroups for `matvec`. If this is null, each block of
  // `matvec` rounds the floats itself, after multiplying them by activation(gates) if there are
  // any.
  const uint8_t* inputs;
  const float* gates;  // laid out like `floats`
  Gating gating;
  const float* input_scales;  // of the halves
  const Tile* tiles;          // for `matmul` with choices
  const int* order;
  int tile_count;
  bool choices_are_older;  // than the launch before this, so the weights need not wait for that
  int tile_tokens;         // whose inputs a block of `matvec` holds at once

  constexpr int most_rows() const {
    int rows = 0;
    for (int index = 0; index < count; ++index) rows = std::max(rows, each[index].rows);
    return rows;
  }
  constexpr const Product& product_of(int block) const {
    int index = 0;
    for (int other = 1; other < kMostProducts; ++other)
      index += other < count && each[other].first_block <= block;
    return each[index];
  }
  // Gives each product its run of blocks, and returns how many there are in all.
  int deal_blocks() {
    int blocks = 0;
    for (Product& product : std::span(each, count))
      product.first_block =
          std::exchange(blocks, blocks + divide_up(product.rows, product.tile_rows));
    return blocks;
  }
  // The tokens that use one reading of a matrix. With choices, each has a matrix of its own.
  constexpr int sharing_tokens() const { return choices ? 1 : tokens; }
  constexpr int number(int assignment) const {
    const int index = assignment % per_token;
    return choices ? int(choices[int64_t{assignment / per_token} * stride + index]) : index;
  }
  constexpr int input(int assignment) const {
    return own_inputs ? assignment : assignment / per_token;
  }
  constexpr const float* float_input(int assignment) const {
    return floats + int64_t{assignment / per_token} * stride +
           (own_inputs ? assignment % per_token * float_step : 0);
  }
  constexpr float* output(const Product& product, int assignment) const {
    return product.output + int64_t{assignment / per_token} * product.output_stride +
           assignment % per_token * product.output_step;
  }
};

// A router's products for a few tokens, with the row operations around them.
struct Routing {
  op::Add sum;       // as in Residual
  op::RmsNorm norm;  // likewise, and it gives the products' input; but it may be absent
  Matmul products;
  Rows rows;      // an op::Route, and then any of row::AfterRoute
  int* counters;  // one for each token
};

// A Residual for each token.
struct Normalizing {
  TokenRows tokens;
  Residual steps;
};

// Prepares attention's queries, keys and values.
struct Preparing {
  TokenRows tokens;
  std::array<HeadSteps, 3> each;  // those that are absent have no heads
};

// Sorts assignments by expert, into tiles.
struct Sorting {
  const float* choices;
  const uint8_t* const* table;
  Tile* tiles;
  int* order;
  int stride, tokens, per_token, experts, tile_count;
};

// Attention over a KV cache, in splits of its positions. Over a packed one it is bidirectional.
struct Attention {
  const uint16_t* queries;  // [tokens, heads, keys.width], scaled for a softmax in base 2
  KvCache keys, values;     // the keys again for latent attention
  const Token* tokens;
  const Run* runs;
  float* partials;  // [tokens, heads, splits, gpu_partial_floats(value_width)]
  int* counters;
  int heads;
  int value_width;  // a multiple of 16
  int window;
  int splits;               // the most that there is room for; a launcher takes as many as it needs
  int dense_until;          // from this position on, each token gathers entries of its own
  const float* selections;  // the first token's, in the activations; null for all entries
  int stride;
  int block_bits, selection_step;  // where each key head has a selection of blocks
  const float* sinks;
  const float* ahead;  // the first token's, in the activations; null for none
  float* activations;
  Slot output;
  Slot earlier_totals, totals;  // as the program's record has them; with no heads if absent
};

constexpr int kIndexBlocks = 64;  // for each token

// Scores each token's cached entries, for op::Select.
struct Indexing {
  const uint16_t* queries;  // [tokens, heads, keys.width]
  KvCache keys;
  const Token* tokens;
  const float* weights;  // the first token's, in the activations; null for ones
  float* scores;         // [tokens, most_entries]
  int heads, stride, most_entries;
  Selection selection;
};

// Scores and chooses each token's blocks, for op::SelectBlocks.
struct BlockIndexing {
  const uint16_t* queries;  // scaled, [tokens, heads, keys.width]
  KvCache keys;
  const Token* tokens;
  float* selections;  // the first token's, in the activations
  float* scores;      // [tokens, key heads, query heads of one + its selections, most_entries]
  int heads, stride, selection_step, most_entries;
  BlockRule rule;

  constexpr int group() const { return heads / keys.heads; }
  constexpr int rows() const { return group() + (rule.by_products ? group() : 1); }
  constexpr float* scores_of(int token, int key_head) const {
    return scores + (int64_t{token} * keys.heads + key_head) * rows() * most_entries;
  }
};

// A pass's sequences and their recurrent states, for kernels that go through tokens in order.
struct Sequences {
  float* activations;
  int stride;
  const Token* tokens;
  const Run* runs;
  int run_count, token_count;
  float* states;
  int64_t state_floats;

  constexpr float* row(int token) const { return activations + int64_t{token} * stride; }
  constexpr float* state(const Run& run) const {
    return states + tokens[run.first].sequence * state_floats;
  }
};

// A causal convolution. Its state is the last inputs, [conv_kernel - 1, channels].
struct Convolution {
  Sequences sequences;
  Slot x;
  int conv_kernel;
  const float* taps;  // [conv_kernel, channels]
  const float* biases;
  bool silu;
};

// A linear recurrence. Its state is [value heads, value width, key width].
struct Scan {
  Sequences sequences;
  Slot queries, keys, values, decays, rates, output;
  bool corrects;

  static constexpr int kPerLane = 16;  // of a column's floats in the state
  // The lanes that share a column, which are a power of two.
  constexpr int lanes() const {
    int count = 1;
    while (count * kPerLane < keys.width) count *= 2;
    return count;
  }
};

// Runs op::Pool for each sequence.
struct Pooling {
  Sequences sequences;
  op::Pool pool;
};

bool is_float_type(std::string_view type);
// Whether `launch_matvec` takes products of these two types together.
bool share_a_matvec(std::string_view type, std::string_view other);
void launch_matvec(Device&, std::span<const std::string_view> types, Matmul);
bool is_router_type(std::string_view type);
void launch_routing(Device&, std::string_view type, Routing);
void launch_matmul(Device&, std::string_view type, const Matmul&);
void launch_rows(Device&, const Rows&, int tokens);
void launch_normalizing(Device&, const Normalizing&, int tokens);
void launch_preparing(Device&, const Preparing&, int tokens);
void launch_fetching(Device&, Fetching);
void launch_sorting(Device&, const Sorting&);
void launch_attention(Device&, const Attention&, int tokens, int runs);
void launch_gathered_attention(Device&, const Attention&, int tokens);
void launch_indexing(Device&, const Indexing&, int tokens);
void launch_block_indexing(Device&, const BlockIndexing&, int tokens);
void launch_in_order(Device&, const Convolution&);
void launch_in_order(Device&, const Scan&);
void launch_in_order(Device&, const Pooling&);

}  // namespace hybridload::HL_TARGET

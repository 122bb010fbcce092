// Every operation that has no matrix, as all devices take it. hybridload/program/operations.py says
// what each computes.
//
// To add one, write its record there and its struct here or in rows.h, and list it in `Any`; one of
// rows.h also in `All` of cuda/row_operations.h. The build fails until each device has its kernel.
#pragma once

#include <bit>
#include <optional>
#include <variant>

#include "rows.h"
#include "sparse.h"

namespace hybridload::op {

struct Attend {
  Slot queries, keys;
  std::optional<Slot> values;  // none where they are the first `output.width` of each key
  float scale;
  State state;
  Slot output;
  Constants<> sinks;
  std::optional<Slot> selection;  // none for all entries
  std::optional<BlockRule> rule;  // if the selection names blocks, for each key head
  std::optional<Slot> totals, earlier_totals;
  std::optional<Slot> ahead;  // a token must see no less than the one before it
  bool stores;                // otherwise the keys and values only give the cache's shape
  HL_RECORD(Attend, queries, keys, values, scale, state, output, sinks, selection, rule, totals,
            earlier_totals, ahead, stores)

  // The positions in a selected block, or 0; and the first position that uses the selection.
  int block() const { return rule ? rule->block : 0; }
  int dense_until() const { return rule ? rule->dense_until : 0; }
  // Whether each token's entries are found one by one.
  bool gathers() const { return (selection && !rule) || state.ratio > 1; }

  void check() const {
    require(queries.heads % keys.heads == 0 && queries.width == keys.width,
            "the queries do not fit the keys");
    require(!values || state.ratio == 1, "compressed keys double as their values");
    require(sinks.is_absent_or_has(queries.heads), "each head needs a sink");
    require(!rule || (std::has_single_bit(unsigned(block())) && state.ratio == 1 && selection &&
                      selection->heads == keys.heads),
            "a misshapen selection of blocks");
    require(!((gathers() || rule) && (state.window || ahead)) && !(sinks && earlier_totals),
            "these kinds of attention do not go together");
  }
};

struct AttendBidirectional {
  Slot queries, keys, values;
  float scale;
  Slot output;
  HL_RECORD(AttendBidirectional, queries, keys, values, scale, output)
  void check() const {
    require(queries.heads % keys.heads == 0 && queries.width == keys.width &&
                values.heads == keys.heads && output.heads == queries.heads &&
                output.width == values.width,
            "a misshapen attention");
  }
};

struct Select {
  Slot queries, keys;
  std::optional<Slot> weights;  // for each head; none for ones
  int top_k;
  bool expands;
  State state;
  Slot selection;
  std::optional<Slot> candidates;
  int candidate_block;
  bool picks_candidates;
  HL_RECORD(Select, queries, keys, weights, top_k, expands, state, selection, candidates,
            candidate_block, picks_candidates)

  Selection entries() const { return {selection, state.ratio, top_k, expands}; }
  Candidates blocks() const {
    return candidates ? Candidates{*candidates, candidate_block, picks_candidates} : Candidates{};
  }
  void check() const {
    require(keys.heads == 1 && queries.width == keys.width && !state.window &&
                (!weights || weights->width == queries.heads),
            "a misshapen indexer");
    require(top_k > 0 && entries().most() < selection.width, "a misshapen selection");
    require(!candidates || (int64_t{candidates->width} - 1) * candidate_block + 1 >= top_k,
            "the candidates have too few entries");
  }
};

struct CompressKeys {
  Slot keys;
  std::optional<Slot> values;
  BlockRule rule;
  State state;
  Slot output;
  HL_RECORD(CompressKeys, keys, values, rule, state, output)
  void check() const {
    require(same_shape(keys, output) && state.ratio == 1 && !state.window,
            "misshapen compressed keys");
  }
};

struct SelectBlocks {
  Slot queries, keys;
  float scale;
  BlockRule rule;
  State state;
  Slot selection;
  HL_RECORD(SelectBlocks, queries, keys, scale, rule, state, selection)
  void check() const {
    require(queries.heads % keys.heads == 0 && queries.width == keys.width &&
                selection.heads == (rule.by_products ? queries : keys).heads &&
                selection.width > rule.blocks() && state.ratio == rule.stride && !state.window,
            "a misshapen indexer");
  }
};

struct Convolve {
  Slot x;
  Constants<> taps;  // [kernel, channels], the oldest first
  Constants<> biases;
  bool silu;
  State state;
  HL_RECORD(Convolve, x, taps, biases, silu, state)

  int kernel() const { return taps.size / x.width; }
  int64_t state_floats() const { return taps.size - x.width; }
  void check() const {
    require(taps.size && taps.size % x.width == 0 && biases.is_absent_or_has(x.width),
            "a misshapen convolution");
  }
};

struct Scan {
  Slot queries, keys, values, decays, rates;
  bool corrects;
  State state;
  Slot output;
  HL_RECORD(Scan, queries, keys, values, decays, rates, corrects, state, output)

  int64_t state_floats() const { return int64_t{values.size()} * keys.width; }
  void check() const {
    require(same_shape(queries, keys) && values.heads % keys.heads == 0 &&
                decays.heads == values.heads && (decays.width == 1 || decays.width == keys.width) &&
                rates.heads == values.heads && same_shape(output, values),
            "a misshapen scan");
  }
};

struct FinishExperts {
  HL_RECORD(FinishExperts)
  void check() const {}
};

using Any = std::variant<RmsNorm, LayerNorm, Add, Gate, KeepLogitRows, RopeAngles, Route, Copy,
                         Gather, ApplyRope, Affine, Map, Multiply, Clamp, Center, ApplyTemperature,
                         Dot, ScoreHeads, MixHeads, Softmax, Sinkhorn, WeighChoices, ScaleChoices,
                         Attend, AttendBidirectional, Select, CompressKeys, SelectBlocks, Convolve,
                         Scan, Pool, FinishExperts>;

}  // namespace hybridload::op

#include "cpu/ops/kv_cache.h"

#include <algorithm>
#include <cstring>

#include "cpu/dispatch.h"
#include "cpu/matmul.h"
#include "kv_page.h"

namespace hybridload::cpu {
namespace {

EntryShape shape_of(const CachedSlots& slots) {
  const int keys = slots.keys.width, values = slots.values.value_or(slots.keys).width;
  return {groups_in(keys) * kGroup, groups_in(values) * kGroup,
          static_cast<int>(kv_row_bytes(keys, slots.state.quantized)),
          static_cast<int>(kv_row_bytes(values, slots.state.quantized))};
}

}  // namespace

KvCache::KvCache(const CachedSlots& slots, const Pass& pass)
    : shape(shape_of(slots)),
      slots_(slots),
      kernels_(slots.state.quantized ? pass.kernels().attention.q8_0
                                     : pass.kernels().attention.f16),
      in_strips_(slots.values && !slots.gathers),
      row_type_(in_strips_ ? nullptr
                           : &type_named(pass.kernels(), slots.state.quantized ? "Q8_0" : "F16")),
      entry_bytes_(shape.key_bytes + (slots.values ? shape.value_bytes : 0)),
      head_bytes_(kSegment / slots.state.ratio * entry_bytes_),
      page_bytes_(kv_page_bytes(slots.keys.heads, slots.keys.width,
                                slots.values ? slots.values->width : 0, slots.state.ratio,
                                slots.state.quantized)),
      memory_(pass.states[slots.state.number]),
      page_tables_(pass.page_tables) {}

CachedRun KvCache::run_at(int sequence, int head, int position, int entry, int count) const {
  const int page = page_tables_.page(sequence, position, slots_.state.ring);
  const int row = entry % kStrip;
  uint8_t* const keys =
      memory_.data() + page * page_bytes_ + head * head_bytes_ + (entry - row) * entry_bytes_;
  uint8_t* const values = slots_.values ? keys + kStrip * shape.key_bytes : keys;
  return {keys + row * shape.key_bytes, values + row * shape.value_bytes, count};
}

std::span<const uint8_t> KvCache::bytes_of(int sequence, int head, int first, int count) const {
  if (count <= 0) return {};
  const int strips = std::min(kStrips, (count + kStrip - 1) / kStrip);
  return {run_at(sequence, head, first, 0).keys,
          static_cast<size_t>(strips * kStrip * entry_bytes_)};
}

void KvCache::put(int sequence, int head, int position, const float* key,
                  const float* value) const {
  const int entry = entry_of(position), in_strip = in_strips_ ? entry % kStrip : 0;
  const CachedRun run = run_at(sequence, head, position, entry - in_strip);
  if (in_strips_)
    return kernels_.store(key, slots_.keys.width, value, slots_.values->width, in_strip, run);
  row_type_->quantize(key, slots_.keys.width, run.keys);
  if (value) row_type_->quantize(value, slots_.values->width, run.values);
}

void KvCache::check(const Pass& pass) const {
  const int64_t pages = std::ssize(memory_) / page_bytes_;
  const State& state = slots_.state;
  for (const Span& span : pass.spans)
    check_pages(span, page_tables_, state.ring, state.window, pages);
}

void KvCache::append(const Pass& pass) const {
  check(pass);
  const State& state = slots_.state;
  // Neighbouring tokens share cache lines, so a thread takes a run of one head's tokens.
  pass.machine.pool.run(slots_.keys.heads * pass.tokens, [&](int from, int to, int) {
    for (int head = from / pass.tokens; head * pass.tokens < to; ++head) {
      pass.each_span([&](const Span& span, int first_row) {
        const int end = std::min(first_row + span.tokens, to - head * pass.tokens);
        for (int row = std::max(first_row, from - head * pass.tokens); row < end; ++row) {
          const int position = span.position + row - first_row;
          if ((position + 1) % state.ratio) continue;
          put(span.sequence, head, position, pass.at(row, slots_.keys, head),
              slots_.values ? pass.at(row, *slots_.values, head) : nullptr);
        }
      });
    }
  });
}

void KvCache::mean_of_keys(int sequence, int head, int first, int count, float* mean) const {
  const int width = slots_.keys.width;
  std::fill_n(mean, width, 0.0f);
  for (int position = first; position < first + count; ++position) {
    const int entry = entry_of(position), in_strip = in_strips_ ? entry % kStrip : 0;
    const uint8_t* keys = run_at(sequence, head, position, entry - in_strip).keys;
    if (in_strips_) {
      kernels_.add_key(keys, in_strip, width, mean);
      continue;
    }
    for (int column = 0; column < width; column += kGroup) {
      float group[kGroup];
      row_type_->dequantize(keys + kv_row_bytes(column, slots_.state.quantized), kGroup, group);
      for (int at = 0; at < std::min(kGroup, width - column); ++at) mean[column + at] += group[at];
    }
  }
  for (int at = 0; at < width; ++at) mean[at] /= count;
}

// From one strip to another.
void KvCache::copy_entry(const CachedRun& from, int entry, const CachedRun& to, int place) const {
  const bool quantized = slots_.state.quantized;
  const auto copy = [&](const uint8_t* source, uint8_t* target, int width, auto index) {
    const int size = quantized ? 1 : 2, codes = quantized ? q8_codes_offset(width) : 0;
    for (int at = 0; at < width; ++at) {
      std::memcpy(target + codes + size * index(place, at),
                  source + codes + size * index(entry, at), size);
    }
    for (int group = 0; quantized && group < width / kGroup; ++group) {
      std::memcpy(target + q8_scale_offset(place, group), source + q8_scale_offset(entry, group),
                  2);
    }
  };
  copy(from.keys, to.keys, shape.key_width, key_index);
  copy(from.values, to.values, shape.value_width,
       [&](int entry, int at) { return value_index(entry, at, shape.value_width); });
}

CachedRun KvCache::run(int sequence, int head, const Seen& seen, int first, int count,
                       uint8_t* buffer) const {
  const bool is_scattered =
      slots_.state.ratio > 1 || (seen.selected && (1 << seen.block_bits) < kStrip);
  if (!is_scattered) return run_at(sequence, head, seen[first], entry_of(seen[first]), count);
  const CachedRun copy{buffer, slots_.values ? buffer + kStrip * shape.key_bytes : buffer, count};
  for (int place = 0, rows = 1; place < count; place += rows) {
    const int position = seen[first + place] * slots_.state.ratio, entry = entry_of(position);
    if (in_strips_) {  // blocks that are shorter than a strip
      copy_entry(run_at(sequence, head, position, entry / kStrip * kStrip), entry % kStrip, copy,
                 place);
      continue;
    }
    if (!seen.selected) rows = std::min(count - place, kSegment / slots_.state.ratio - entry);
    const CachedRun own = run_at(sequence, head, position, entry);
    std::copy_n(own.keys, rows * shape.key_bytes, copy.keys + place * shape.key_bytes);
    if (!slots_.values) continue;
    std::copy_n(own.values, rows * shape.value_bytes, copy.values + place * shape.value_bytes);
  }
  return copy;
}

int64_t KvCache::gathered_bytes(int entries, int key_width, int value_width) {
  return entries * (kv_row_bytes(key_width, false) + kv_row_bytes(value_width, false));
}

}  // namespace hybridload::cpu

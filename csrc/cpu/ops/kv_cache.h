// The CPU's KV cache: how a layer's keys and values lie in memory.
//
// A cache is [pages][heads][strips][keys, values], and an entry is padded to whole groups.
// A page holds one segment of one sequence. Where an entry stands for several positions, it has
// that many times fewer, and they can only be gathered.
//
// A strip has the layout of cpu/attention_kernels.h, which attention reads in place. Only where
// keys double as the values, or are gathered one by one, is each of its entries a row of F16 or
// Q8_0.
#pragma once

#include <span>

#include "cpu/ops/cpu_operations.h"

namespace hybridload::cpu {

// What one operation writes to a KV cache.
struct CachedSlots {
  State state;
  Slot keys;
  std::optional<Slot> values = {};  // none where the keys double as the values
  bool gathers = false;  // each token's entries are found one by one, so they are kept as rows
};

// A view of one KV cache for the length of one operation.
class KvCache {
 public:
  KvCache(const CachedSlots&, const Pass&);

  // Throws unless the pass's spans have their pages.
  void check(const Pass&) const;
  // Checks the pages, and writes the entries that the pass's tokens complete.
  void append(const Pass&) const;

  // The mean of the keys from `first` on, as they are stored.
  void mean_of_keys(int sequence, int head, int first, int count, float* mean) const;

  // The bytes of `count` entries from the start of a page on, or of all its entries, to prefetch
  // them.
  std::span<const uint8_t> bytes_of(int sequence, int head, int first, int count) const;
  // `count` of the entries that a token sees, from `first` on, which is the first of a strip. They
  // are at most a strip, or a segment of keys without values. Scattered ones are copied to the
  // buffer.
  CachedRun run(int sequence, int head, const Seen&, int first, int count, uint8_t* buffer) const;
  // The size of that buffer.
  static int64_t gathered_bytes(int entries, int key_width, int value_width);

  // The type of its entries, if they are rows.
  const TypeKernels& row_type() const { return *row_type_; }

  // The kernel that attends to its runs.
  CacheKernels::Attend attention() const {
    return in_strips_ ? kernels_.attend_strips : kernels_.attend_rows;
  }

  const EntryShape shape;

 private:
  void put(int sequence, int head, int position, const float* key, const float* value) const;
  void copy_entry(const CachedRun& from, int entry, const CachedRun& to, int place) const;
  int entry_of(int position) const { return position % kSegment / slots_.state.ratio; }
  // The run from this entry on, in the page of that position. Only rows may start within a strip.
  CachedRun run_at(int sequence, int head, int position, int entry, int count = 1) const;

  const CachedSlots slots_;
  const CacheKernels& kernels_;
  const bool in_strips_;
  const TypeKernels* const row_type_;  // null for strips, which spares them the search
  const int64_t entry_bytes_, head_bytes_, page_bytes_;
  const std::span<uint8_t> memory_;
  const PageTables page_tables_;
};

}  // namespace hybridload::cpu

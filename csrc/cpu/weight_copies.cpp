#include "cpu/weight_copies.h"

#include "system.h"

namespace hybridload {
namespace {

int in_whole_bands(int64_t rows) {
  return static_cast<int>((rows + kInterleavedRows - 1) / kInterleavedRows * kInterleavedRows);
}

// The layout of a copy, without its place.
Matrix copy_layout(const Matrix& source) { return interleaved(source, source.data); }

int stored_row(const Matrix& matrix, int row) { return matrix.first + row * matrix.step; }

const uint8_t* row_start(const Matrix& matrix, int row) {
  return matrix.data + stored_row(matrix, row) * matrix.row_bytes;
}

// Sorts ranges of addresses, and joins those that touch.
template <class Range>
void join(std::vector<Range>& ranges) {
  std::ranges::sort(ranges);
  std::vector<Range> joined;
  for (const auto& [start, end] : ranges) {
    if (joined.empty() || start > joined.back().second) joined.emplace_back(start, end);
    joined.back().second = std::max(joined.back().second, end);
  }
  ranges = std::move(joined);
}

}  // namespace

// Each node's arena has addresses for everything, which cost nothing until they are written.
WeightCopies::WeightCopies(const NumaNodes& nodes, int64_t capacity,
                           std::span<const std::span<const uint8_t>> files)
    : nodes_(nodes), capacity_(capacity) {
  for (const auto& file : files) files_[file.data() + file.size()] = file.data();
  try {
    for (int node = 0; node < nodes_.count(); ++node) {
      arenas_.push_back({.memory = system::reserve(capacity_)});
      set_strict(node, false);
    }
  } catch (...) {
    release_arenas();
    throw;
  }
}

WeightCopies::~WeightCopies() { release_arenas(); }

void WeightCopies::release_arenas() {
  for (const Arena& arena : arenas_) system::release(arena.memory, capacity_);
}

bool WeightCopies::is_mapped(const uint8_t* address) const {
  const auto file = files_.upper_bound(address);
  return file != files_.end() && address >= file->second;
}

bool WeightCopies::add(Matrix& matrix, bool frees_rows) {
  if (matrix.transposed) return false;
  const std::tuple key(row_start(matrix, 0), matrix.type, matrix.step, matrix.rows, matrix.columns);
  if (const auto found = by_source_.find(key); found != by_source_.end()) {
    matrix.copy = found->second;
    return true;
  }
  const int64_t row_bytes = copy_layout(matrix).row_bytes;
  if (taken_ + interleaved_bytes(matrix) > capacity_) return false;
  auto rows = std::make_unique<CopiedRows[]>(nodes_.count());
  for (int node = 0; node < nodes_.count(); ++node) {
    Arena& arena = arenas_[node];
    const int first = nodes_.first_row(node, matrix.rows);
    rows[node].start = arena.memory + arena.used - first * row_bytes;
    rows[node].ready = first;
    rows[node].end = nodes_.first_row(node + 1, matrix.rows);
    arena.used += (in_whole_bands(rows[node].end - first) * row_bytes + 63) / 64 * 64;
  }
  taken_ += interleaved_bytes(matrix);
  size_ += in_whole_bands(matrix.rows) * row_bytes;
  matrix.copy = copies_.emplace_back(Copy{matrix, frees_rows, std::move(rows)}).rows.get();
  // Any other address may come to hold another matrix.
  if (is_mapped(row_start(matrix, 0))) by_source_[key] = copies_.back().rows.get();
  return true;
}

// Lists the bytes that the copy of some rows replaces: theirs, and their own scales and
// zero points.
void WeightCopies::list_sources(const Copy& copy, int first_row, int end,
                                std::vector<Range>& sources) const {
  const Matrix& matrix = copy.source;
  const auto list = [&](const uint8_t* start, const uint8_t* stop) {
    if (copy.frees_rows || is_mapped(start)) sources.emplace_back(start, stop);
  };
  list(row_start(matrix, first_row), row_start(matrix, end - 1) + matrix.row_bytes);
  const ScaleGrid& grid = matrix.scales;
  if (!copy_layout(matrix).band_scale_bytes) return;
  const int first = stored_row(matrix, first_row), last = stored_row(matrix, end - 1);
  list(grid.address(first, 0), grid.address(last, grid.width - 1) + bytes_of(grid.type));
  if (const ZeroPoints& zeros = grid.zeros; zeros.data) {
    const int64_t last_word = last / 8 * zeros.row_stride + (grid.width - 1) * zeros.column_stride;
    list(zeros.data + 4 * (first / 8 * zeros.row_stride), zeros.data + 4 * (last_word + 1));
  }
}

// Writes about kStep bytes of a node's rows, and returns how many.
int64_t WeightCopies::write_step(int node, std::vector<Range>& sources) {
  int64_t done = 0;
  for (size_t& next = arenas_[node].next; next < copies_.size() && done < kStep;) {
    const Matrix& source = copies_[next].source;
    CopiedRows& own = copies_[next].rows[node];
    const int64_t row_bytes = copy_layout(source).row_bytes;
    const int first = own.ready;
    const int end = std::min(own.end, first + in_whole_bands((kStep - done - 1) / row_bytes + 1));
    if (first < end) {
      interleave(source, first, end - first, own.start);
      own.ready.store(end, std::memory_order_release);
      list_sources(copies_[next], first, end, sources);
      done += in_whole_bands(end - first) * row_bytes;
    }
    next += end == own.end;
  }
  written_ += done;
  return done;
}

void WeightCopies::write(int64_t bytes, bool evicts) {
  std::vector<Range> mapped;
  for (int64_t done = 0; done < bytes;) {
    // The nodes keep in step, as each stripe that is let go ahead of the others splits the mapping.
    const auto last = std::ranges::min_element(arenas_, {}, &Arena::next);
    if (last->next == copies_.size()) break;
    const int node = static_cast<int>(last - arenas_.begin());
    // Where `place` is forbidden, a page lies on the node that first writes it.
    const system::ThreadPin pin(nodes_[node].cpus);
    std::vector<Range> sources;
    done += write_step(node, sources);
    join(sources);
    for (const auto& [start, end] : sources) {
      if (is_mapped(start)) {
        system::let_go(start, end - start, evicts);
        mapped.emplace_back(start, end);
      } else {
        free_rows(start, end);
      }
    }
  }
  // A product that had begun on the file has mapped some of these pages again.
  join(mapped);
  for (const auto& [start, end] : mapped) system::dont_need(start, end - start);
}

// Also frees the pages that these bytes share with earlier ones. Each that stayed would hold on to
// its whole huge page.
void WeightCopies::free_rows(const uint8_t* start, const uint8_t* end) {
  freed_.emplace_back(start, end);
  join(freed_);
  const auto [first, last] = *std::ranges::lower_bound(freed_, end, {}, &Range::second);
  start -= std::min<int64_t>(start - first, kStep);
  end += std::min<int64_t>(last - end, kStep);
  system::discard(start, end - start);
}

void WeightCopies::set_strict(int node, bool is_strict) {
  if (nodes_.count() == 1) return;
  system::place(arenas_.at(node).memory, capacity_, {&nodes_[node].id, 1},
                is_strict ? system::NodePolicy::kStrict : system::NodePolicy::kPreferred);
}

void WeightCopies::forget() {
  for (int node = 0; node < nodes_.count(); ++node) {
    for (Copy& copy : copies_) copy.rows[node].ready = nodes_.first_row(node, copy.source.rows);
    arenas_[node].next = 0;
    system::discard(arenas_[node].memory, capacity_);
  }
  written_ = 0;
}

}  // namespace hybridload

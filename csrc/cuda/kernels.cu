// The kernels and their launchers. A host compiler makes the emulated ones from this same file.
#include <stdexcept>

#include "cuda/readers.h"

namespace hybridload::gpu {
namespace {

template <class Element, int kRun>
HL_INLINE void store_run(void* output, int64_t at, const float (&run)[kRun], auto convert) {
  constexpr int kCount = kRun == 1 ? 1 : 16 / sizeof(Element);
  HL_UNROLL for (int first = 0; first < kRun; first += kCount) {
    Packet<Element, kCount> packet;
    HL_UNROLL for (int index = 0; index < kCount; ++index) {
      packet.values[index] = convert(run[first + index]);
    }
    store(static_cast<Element*>(output) + at + first, packet);
  }
}

// One thread for each unit.
template <class Reader>
struct Dequantize {
  Dequantization job;
  int64_t units;  // of all the matrices

  HL_INLINE void operator()(const Team& team, float*) const {
    team.each_thread([&](int thread) {
      const int64_t index = team.number * kThreads + thread;
      if (index < units) convert(index);
    });
  }

  HL_INLINE void convert(int64_t index) const {
    const Matrices& form = job.matrices;
    const int per_row = form.columns / Reader::kValues;
    const int64_t output_row = index / per_row;
    const int unit = index % per_row, row = job.first_row + output_row % job.rows;
    const uint8_t* matrix = form.data + output_row / job.rows * form.stride;
    const float scale = scale_at(form, matrix, row, unit * Reader::kValues);
    Reader::read(unit_at<Reader>(form, matrix, row, unit), [&](int column, const auto& run) {
      const int64_t at = index * Reader::kValues + column;
      if (job.output_type == FloatType::kF32) {
        store_run<float>(job.output, at, run, [&](float x) { return x * scale; });
      } else if (job.output_type == FloatType::kF16) {
        store_run<uint16_t>(job.output, at, run, [&](float x) { return to_half(x * scale); });
      } else {
        store_run<uint16_t>(job.output, at, run, [&](float x) { return to_bfloat(x * scale); });
      }
    });
  }
};

template <int kRun>
HL_INLINE float dot(const float (&run)[kRun], const float* inputs) {
  constexpr int kCount = kRun == 1 ? 1 : 4;
  float sum = 0;
  HL_UNROLL for (int first = 0; first < kRun; first += kCount) {
    const auto packet = load<Packet<float, kCount>>(inputs + first);
    HL_UNROLL for (int index = 0; index < kCount; ++index) {
      sum += run[first + index] * packet.values[index];
    }
  }
  return sum;
}

// A team takes a few rows of one matrix, and several threads share each row. Neighbouring threads
// have the same columns of different rows, so that one load of the inputs serves them all.
template <class Reader>
struct Multiply {
  Product job;
  int team_rows, teams_per_matrix;

  HL_INLINE void operator()(const Team& team, float* partial_sums) const {
    const Matrices& form = job.matrices;
    const int product = static_cast<int>(team.number) / teams_per_matrix;
    const int first_row = static_cast<int>(team.number) % teams_per_matrix * team_rows;
    const int slot = job.slots ? job.slots[product] : 0;
    const float* inputs = job.inputs + int64_t{product / job.per_token} * form.columns;
    team.each_thread([&](int thread) {
      const int row = first_row + thread % team_rows;
      const bool idle = slot < 0 || row >= form.rows;
      partial_sums[thread] =
          idle ? 0 : part_of(form.data + slot * form.stride, row, thread / team_rows, inputs);
    });
    team.each_thread([&](int thread) {
      if (thread >= team_rows || first_row + thread >= form.rows) return;
      float sum = 0;
      for (int other = thread; other < kThreads; other += team_rows) sum += partial_sums[other];
      job.output[int64_t{product} * form.rows + first_row + thread] = sum;
    });
  }

  HL_INLINE float part_of(const uint8_t* matrix, int row, int unit, const float* inputs) const {
    const Matrices& form = job.matrices;
    float total = 0;
    for (; unit < form.columns / Reader::kValues; unit += kThreads / team_rows) {
      const int first = unit * Reader::kValues;
      float sum = 0;
      Reader::read(unit_at<Reader>(form, matrix, row, unit),
                   [&](int column, const auto& run) { sum += dot(run, inputs + first + column); });
      total += sum * scale_at(form, matrix, row, first);
    }
    return total;
  }
};

void require(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(what);
}

int64_t divide_up(int64_t number, int64_t by) { return (number + by - 1) / by; }

template <class Kernel>
void launch_any(const Kernel& kernel, int64_t teams, void* stream) {
  require(teams <= INT32_MAX, "there is too much work for one launch");
  if (teams > 0) launch(kernel, static_cast<unsigned>(teams), stream);
}

template <class Reader>
void start(const Dequantization& job, void* stream) {
  require(job.first_row >= 0 && job.first_row + job.rows <= job.matrices.rows,
          "the rows lie outside the matrix");
  require(reinterpret_cast<uintptr_t>(job.output) % 16 == 0, "the output is not aligned");
  const int64_t units = int64_t{job.count} * job.rows * (job.matrices.columns / Reader::kValues);
  launch_any(Dequantize<Reader>{job, units}, divide_up(units, kThreads), stream);
}

template <class Reader>
void start(const Product& job, void* stream) {
  constexpr int kMostPerRow = 16;
  require(reinterpret_cast<uintptr_t>(job.inputs) % 16 == 0, "the inputs are not aligned");
  int per_row = 1;
  while (per_row < kMostPerRow && per_row < job.matrices.columns / Reader::kValues) per_row *= 2;
  const int team_rows = kThreads / per_row;
  const int teams = static_cast<int>(divide_up(job.matrices.rows, team_rows));
  launch_any(Multiply<Reader>{job, team_rows, teams}, int64_t{teams} * job.tokens * job.per_token,
             stream);
}

// Returns whether the name is this type's.
template <class Type, class Job>
bool start_as(std::string_view name, const Job& job, void* stream) {
  if (name != Type::kName) return false;
  const Matrices& form = job.matrices;
  require((reinterpret_cast<uintptr_t>(form.data) | form.stride | form.scales_at) % 16 == 0,
          "the matrices are not aligned");
  require(form.columns > 0 && form.block_rows > 0 && form.block_columns > 0,
          "a size is not positive");
  const bool straddles = form.scales_at && form.block_columns % Type::kValues;
  if (form.columns % Type::kValues == 0 && !straddles) {
    start<BlockReader<Type>>(job, stream);
  } else if constexpr (FloatingType<Type>) {
    start<ElementReader<Type>>(job, stream);
  } else {
    require(false, "rows or scales split a block");
  }
  return true;
}

template <class Job, class... Types>
void dispatch(TypeList<Types...>, std::string_view name, const Job& job, void* stream) {
  require((start_as<Types>(name, job, stream) || ...), "there is no such type");
}

}  // namespace

void dequantize(std::string_view type, const Dequantization& job, void* stream) {
  dispatch(AllTypes{}, type, job, stream);
}

void multiply(std::string_view type, const Product& job, void* stream) {
  dispatch(AllTypes{}, type, job, stream);
}

}  // namespace hybridload::gpu

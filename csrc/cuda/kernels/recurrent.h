// Kernels that go through a sequence's tokens in order, with its state in registers.
#pragma once

#include "cuda/jobs.h"
#include "cuda/kernels/common.h"

namespace hybridload::HL_TARGET {

constexpr int kOrderedThreads = 128;
constexpr int kMostSegments = 16;

// A warp's consecutive tokens of a run, where a block's warps share them. It may have none.
struct Segment {
  int begin, end;

  // Segments meet where `skew` plus the token's number is a multiple of `unit`.
  HL_INLINE Segment(const Run& run, int unit = 1, int skew = 0) {
    const int length = divide_up(skew + run.count, blockDim.x / 32 * unit) * unit;
    const int start = threadIdx.x / 32 * length - skew;
    begin = min(max(start, 0), run.count), end = min(start + length, run.count);
  }
};

// A block takes 32 channels. The result replaces the input, so each warp reads the inputs before
// its segment first.
HL_KERNEL(32 * kMostSegments, 1) convolve(HL_ARGUMENTS Convolution job) {
  const int channels = job.x.width, wanted = blockIdx.x * 32 + threadIdx.x % 32;
  const int channel = min(wanted, channels - 1);
  const Run run = job.sequences.runs[blockIdx.y];
  const Segment segment(run);
  float* history = job.sequences.state(run) + channel;
  const float bias = job.biases ? job.biases[channel] : 0;
  // Index i is for the input of i tokens ago. The history and the kernel have the oldest first.
  const int last = job.conv_kernel - 1;
  float weights[kMostConvKernel], inputs[kMostConvKernel];
  HL_UNROLL for (int age = 0; age < kMostConvKernel; ++age) {
    weights[age] = age <= last ? job.taps[(last - age) * channels + channel] : 0;
  }
  prefetch(history + threadIdx.x % max(last, 1) * channels);
  await_earlier_kernels();
  const auto value_of = [&](int token) {
    return token < 0 ? history + (last + token) * channels
                     : job.sequences.row(run.first + token) + job.x.offset + channel;
  };
  HL_UNROLL for (int age = 1; age < kMostConvKernel; ++age) {
    inputs[age] = age <= last ? *value_of(segment.begin - age) : 0;
  }
  constexpr int kAtOnce = 8;  // tokens whose loads are in flight together
  float coming[kAtOnce];
  const auto fetch = [&](int first) {
    HL_UNROLL for (int k = 0; k < kAtOnce; ++k) {
      coming[k] = first + k < segment.end ? *value_of(max(first + k, 0)) : 0;
    }
  };
  fetch(segment.begin);
  sync_block();
  if (wanted >= channels || segment.begin == segment.end) return;
  for (int first = segment.begin; first < segment.end; first += kAtOnce, fetch(first)) {
    HL_UNROLL for (int k = 0; k < kAtOnce; ++k) {
      if (first + k >= segment.end) break;
      inputs[0] = coming[k];
      float sum = bias;
      HL_UNROLL for (int age = kMostConvKernel - 1; age >= 0; --age) {
        if (age <= last) sum += weights[age] * inputs[age];
        if (age > 0) inputs[age] = inputs[age - 1];
      }
      *value_of(max(first + k, 0)) = job.silu ? sum * sigmoid(sum) : sum;
    }
  }
  if (segment.end < run.count) return;
  HL_UNROLL for (int age = 1; age < kMostConvKernel; ++age) {
    if (age <= last) *value_of(-age) = inputs[age];
  }
}

// A few lanes share each column of a value head: no column of the state depends on another. They
// load kCount floats at a time, and a token ahead.
template <int kCount>
HL_KERNEL(kOrderedThreads, kCount > 1 ? 3 : 2)
scan(HL_ARGUMENTS Scan job) {
  constexpr int kPerLane = Scan::kPerLane;
  static_assert(kMostDeltaKey <= 32 * kPerLane);
  const int lanes = job.lanes(), lane = threadIdx.x % lanes, width = job.keys.width;
  const int wanted = (blockIdx.x * kOrderedThreads + threadIdx.x) / lanes;
  const int task = min(wanted, job.output.size() - 1);  // all of a warp's lanes must stay
  const int head = task / job.output.width, column = task % job.output.width;
  const int key_head = head / (job.values.heads / job.keys.heads);
  const Run run = job.sequences.runs[blockIdx.y];

  // This lane's share of a vector that is as wide as a key.
  using Share = std::array<float, kPerLane>;
  const auto share_of = [&](const float* vector) {
    Share share;
    HL_UNROLL for (int k = 0; k < kPerLane; k += kCount) {
      const int index = k * lanes + lane * kCount;
      Packet<float, kCount> loaded{};
      if (index < width) loaded = load_floats<kCount>(vector + index);
      HL_UNROLL for (int each = 0; each < kCount; ++each) share[k + each] = loaded.values[each];
    }
    return share;
  };
  const auto at = [&](int token, const Slot& slot, int own) {
    return job.sequences.row(run.first + token) + slot.offset + own * slot.step;
  };
  struct Inputs {
    Share query, key;
    float value, decay, rate;
  };
  const auto inputs_of = [&](int token) {
    return Inputs{share_of(at(token, job.queries, key_head)),
                  share_of(at(token, job.keys, key_head)), at(token, job.values, head)[column],
                  *at(token, job.decays, head), *at(token, job.rates, head)};
  };
  const auto dot = [&](const Share& a, const Share& b) {
    float sums[4] = {};
    HL_UNROLL for (int k = 0; k < kPerLane; ++k) sums[k % 4] += a[k] * b[k];
    return warp_sum(sums[0] + sums[1] + (sums[2] + sums[3]), lanes);
  };

  float* stored = job.sequences.state(run) + int64_t{task} * width;
  prefetch(stored + min(lane * kPerLane, width - 1));
  await_earlier_kernels();
  Share state = share_of(stored);
  Inputs next = inputs_of(0);
  for (int token = 0; token < run.count; ++token) {
    // A prompt's rows do not stay in the L2 cache. Each lane sends for a later token's, and each
    // column for other parts of that.
    if (constexpr int kAhead = 8; !(token & (lanes - 1)) && token + kAhead + lane < run.count) {
      const int later = token + kAhead + lane, part = column * 8 % width;
      prefetch(at(later, job.queries, key_head) + part);
      prefetch(at(later, job.keys, key_head) + part);
      prefetch(at(later, job.values, head) + column);
      prefetch(at(later, job.decays, head) + min(part, job.decays.width - 1));
      prefetch(at(later, job.rates, head));
    }
    const Inputs own = next;
    if (token + 1 < run.count) next = inputs_of(token + 1);
    if (job.decays.width > 1) {
      const Share decays = share_of(at(token, job.decays, head));
      HL_UNROLL for (int k = 0; k < kPerLane; ++k) state[k] *= decays[k];
    } else {
      HL_UNROLL for (int k = 0; k < kPerLane; ++k) state[k] *= own.decay;
    }
    const float change = (own.value - (job.corrects ? dot(state, own.key) : 0)) * own.rate;
    HL_UNROLL for (int k = 0; k < kPerLane; ++k) state[k] += change * own.key[k];
    const float result = dot(state, own.query);
    if (!lane && task == wanted) at(token, job.output, head)[column] = result;
  }
  HL_UNROLL for (int k = 0; k < kPerLane; k += kCount) {
    const int index = k * lanes + lane * kCount;
    Packet<float, kCount> packet;
    HL_UNROLL for (int each = 0; each < kCount; ++each) packet.values[each] = state[k + each];
    if (index < width && task == wanted) store(stored + index, packet);
  }
}

// A block takes 32 channels, and each warp whole groups of tokens, with a state of its own in
// shared memory. It gets there by pooling the group before its own, whose results are then written
// anew.
HL_KERNEL(32 * kMostSegments, 1) pool_tokens(HL_ARGUMENTS Pooling job) {
  await_earlier_kernels();
  const Sequences& sequences = job.sequences;
  const int first_channel = blockIdx.x * 32, lane = threadIdx.x % 32;
  const Run run = sequences.runs[blockIdx.y];
  const int position = sequences.tokens[run.first].position;
  op::Pool pool = job.pool;
  if (pool.biases) pool.biases.values += first_channel;
  const Segment segment(run, pool.ratio, position % pool.ratio);
  const bool works = first_channel + lane < pool.output.width && segment.begin < segment.end;

  using Means = std::array<RunningMean, 2>;
  Means* const own = reinterpret_cast<Means*>(shared_memory()) + threadIdx.x;
  Means* const stored = reinterpret_cast<Means*>(sequences.state(run)) + first_channel + lane;
  const auto pool_between = [&](int begin, int end) {
    pool.run(sequences.row(run.first + begin) + first_channel, sequences.stride, position + begin,
             end - begin, reinterpret_cast<float*>(own - lane), lane);
  };
  if (works) {
    const int earlier = max(segment.begin - pool.ratio, 0);
    *own = earlier ? Means{} : *stored;
    pool_between(earlier, segment.begin);
  }
  sync_block();
  if (!works) return;
  pool_between(segment.begin, segment.end);
  if (segment.end == run.count) *stored = *own;
}

}  // namespace hybridload::HL_TARGET

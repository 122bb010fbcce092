#include "cpu/sampler.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace hybridload {
namespace {

struct Candidate {
  float weight;
  int token;
};

bool likelier(const Candidate& a, const Candidate& b) {
  return a.weight != b.weight ? a.weight > b.weight : a.token < b.token;
}

double total_weight(std::span<const Candidate> candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += candidate.weight;
  return total;
}

// Sorts in growing steps, because the nucleus is usually a tiny part of the vocabulary.
void keep_nucleus(std::vector<Candidate>& candidates, float top_p) {
  double missing = top_p * total_weight(candidates);
  auto next = candidates.begin();
  for (ptrdiff_t step = 64; next != candidates.end(); step *= 8) {
    const auto sorted = next + std::min(step, candidates.end() - next);
    std::partial_sort(next, sorted, candidates.end(), likelier);
    while (next != sorted) {
      if ((missing -= next++->weight) > 0) continue;
      candidates.erase(next, candidates.end());
      return;
    }
  }
}

// The first of the largest logits. Independent running maxima let the compiler use vectors.
int likeliest(std::span<const float> logits) {
  constexpr size_t kWays = 16;
  float largest[kWays];
  std::fill_n(largest, kWays, -INFINITY);
  int broken = 0;
  for (size_t first = 0; first < logits.size(); first += kWays) {
    for (size_t way = 0; way < std::min(kWays, logits.size() - first); ++way) {
      const float logit = logits[first + way];
      largest[way] = logit > largest[way] ? logit : largest[way];
      broken |= !(logit < INFINITY);
    }
  }
  const float top = *std::max_element(largest, largest + kWays);
  if (broken || top == -INFINITY) return -1;
  return static_cast<int>(std::find(logits.begin(), logits.end(), top) - logits.begin());
}

}  // namespace

int sample(std::span<const float> logits, const Sampling& sampling, double uniform) {
  const int best = likeliest(logits);
  if (best < 0 || sampling.temperature == 0) return best;

  // A million tokens below e^-30 of the best weigh less together than a float can tell.
  const float floor = logits[best] - 30 * sampling.temperature;
  std::vector<Candidate> candidates;
  for (size_t token = 0; token < logits.size(); ++token) {
    if (logits[token] >= floor) candidates.push_back({logits[token], static_cast<int>(token)});
  }
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(candidates)) {
    const auto kept = candidates.begin() + sampling.top_k;
    std::partial_sort(candidates.begin(), kept, candidates.end(), likelier);
    candidates.erase(kept, candidates.end());
  }
  for (Candidate& candidate : candidates) {
    candidate.weight = std::exp((candidate.weight - logits[best]) / sampling.temperature);
  }
  if (sampling.top_p < 1) keep_nucleus(candidates, sampling.top_p);
  std::erase_if(candidates, [&](const Candidate& each) { return each.weight < sampling.min_p; });

  double left = uniform * total_weight(candidates);
  for (const Candidate& candidate : candidates) {
    if ((left -= candidate.weight) < 0) return candidate.token;
  }
  return best;
}

}  // namespace hybridload

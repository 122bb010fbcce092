// The part of system.h that is the same on every system, or that depends on the CPU.
#include "system.h"

#include <pthread.h>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include <system_error>

namespace hybridload::system {

CpuFeatures cpu_features() {
  CpuFeatures has;
#if defined(__x86_64__)
  // Every CPU with these two has F16C, which older compilers cannot ask about.
  has.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  has.avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
               __builtin_cpu_supports("avx512dq");
  has.avx512_vnni = has.avx512 && __builtin_cpu_supports("avx512vnni");
  has.avx512_bf16 = has.avx512_vnni && __builtin_cpu_supports("avx512bf16");
#elif defined(__aarch64__) && defined(__linux__)
  has.neon_dot_product = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__aarch64__) && defined(__APPLE__)
  has.neon_dot_product = true;
#endif
  return has;
}

bool cpu_has_amx() {
#if defined(__x86_64__)
  constexpr unsigned kBf16TileAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  unsigned a, b, c, features;
  return __get_cpuid_count(7, 0, &a, &b, &c, &features) &&
         (features & kBf16TileAndInt8) == kBf16TileAndInt8;
#else
  return false;
#endif
}

void keep_until_thread_ends(std::shared_ptr<void> value) {
  using Kept = std::vector<std::shared_ptr<void>>;
  static const pthread_key_t key = [] {
    pthread_key_t made;
    const int error = pthread_key_create(&made, [](void* all) { delete static_cast<Kept*>(all); });
    if (error) throw std::system_error(error, std::generic_category());
    return made;
  }();
  auto* kept = static_cast<Kept*>(pthread_getspecific(key));
  if (!kept) pthread_setspecific(key, kept = new Kept);
  kept->push_back(std::move(value));
}

}  // namespace hybridload::system

// Elements of the three types that the simulated libraries multiply.
#include <cstdint>

#include "device.h"

enum Type { SINGLE, HALF, BRAIN };

inline size_t size_of(Type type) { return type == SINGLE ? 4 : 2; }

inline float round_off(float x, int bits) {
  const uint32_t word = __builtin_bit_cast(uint32_t, x), half = 1u << (bits - 1);
  return x != x ? x : __builtin_bit_cast(float, (word + half - 1 + (word >> bits & 1)) >> bits << bits);
}

inline float load(const void* start, int64_t i, Type type, bool tf32 = false) {
  if (type == HALF) return ((_Float16*)start)[i];
  if (type == BRAIN) return __builtin_bit_cast(float, (uint32_t)((uint16_t*)start)[i] << 16);
  return tf32 ? round_off(((float*)start)[i], 13) : ((float*)start)[i];
}

inline void store(void* start, int64_t i, Type type, float x) {
  if (type == HALF) ((_Float16*)start)[i] = x;
  if (type == BRAIN) ((uint16_t*)start)[i] = __builtin_bit_cast(uint32_t, round_off(x, 16)) >> 16;
  if (type == SINGLE) ((float*)start)[i] = x;
}

inline float dot(const float* a, const float* b, int64_t count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; i++) sum += a[i] * b[i];
  return sum;
}

// What every algorithm asks for, and overwrites.
const size_t WORKSPACE = 1000;

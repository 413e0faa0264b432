// Lets the host's compiler build CUDA C. Blocks run one at a time, so shared memory is static.
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads) __attribute__((unused))
#define __shared__ static
#define __forceinline__ inline

struct Index { unsigned x; };
extern Index threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
void __syncwarp();

template <class T> T __shfl_xor_sync(unsigned, T x, int distance) {
  static T lanes[1024];
  lanes[threadIdx.x] = x;
  __syncwarp();
  x = lanes[threadIdx.x ^ distance];
  __syncwarp();
  return x;
}

inline void atomicAdd(double* sum, double x) { *sum += x; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
float from_half_bits(unsigned short bits);
unsigned short to_half_bits(float x);

// <cmath> would triple the time to compile.
#define UNARY(name) \
  static inline float name(float x) { return __builtin_##name##f(x); } \
  static inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name) \
  static inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  static inline double name(double x, double y) { return __builtin_##name(x, y); }
namespace maths {
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(ceil) UNARY(cos)
UNARY(cosh) UNARY(erf) UNARY(erfc) UNARY(exp) UNARY(expm1) UNARY(fabs) UNARY(floor) UNARY(log)
UNARY(log1p) UNARY(rint) UNARY(sin) UNARY(sinh) UNARY(sqrt) UNARY(tan) UNARY(tanh)
BINARY(copysign) BINARY(fmod) BINARY(pow)
}
using namespace maths;

#include SOURCE

extern "C" {
int argument_bytes = sizeof(Args);
void run_thread(const void* argument) { run(*(const Args*)argument); }
}

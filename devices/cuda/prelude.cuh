// What all CUDA kernels build on. It includes no header, so NVRTC needs no toolkit beside it.

typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned int uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;

#define MG_INLINE static __device__ __forceinline__
#define MG_INFINITY __int_as_float(0x7F800000)
#define MG_NAN __int_as_float(0x7FC00000)
#define mg_bits __float_as_uint
#define mg_from_bits __uint_as_float
#define mg_expf expf
#define mg_logf logf
#define mg_tanhf tanhf
#define mg_erff erff
#define mg_fma fmaf

// A hand-written kernel takes one struct, which it reads where it lies. Blocks have up to 256 threads, or 1,024.
#define MG_KERNEL extern "C" __global__ void __launch_bounds__(256)
#define MG_LARGE_KERNEL extern "C" __global__ void __launch_bounds__(1024)
#define MG_ARGUMENTS(Struct) const __grid_constant__ Struct

typedef uint4 Bytes16;

MG_INLINE int64_t mg_thread() { return (int64_t)blockIdx.x * blockDim.x + threadIdx.x; }

// In a compiled step, a kernel that begins with this is started while the one before it still runs, which hides the
// time that starting takes. It touches no memory until this returns. Then the next kernel may start in its turn.
MG_INLINE void mg_await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// The same pointer. Through a kernel's own parameter, the compiler may read memory as a constant, and before that wait.
template <typename T>
MG_INLINE T* mg_awaited(T* pointer) {
  size_t address = __cvta_generic_to_global(pointer);
  asm volatile("" : "+l"(address));
  return (T*)__cvta_global_to_generic(address);
}

// N neighbouring elements, read or written 16 bytes at a time.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

// The larger of two numbers, or NaN if either is.
MG_INLINE float mg_larger(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return (a > b) | (a != a) ? a : b;
#endif
}

// exp in three instructions, where expf has eight. Its error is 5e-7, plus what rounding x once more would cause.
#define mg_short_expf mg_short_expf
MG_INLINE float mg_short_expf(float x) {
  float root;  // its square can be a subnormal number, which the instruction would flush to zero
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(x * 0.72134752f));
  return root * root;
}

// The threads of a row ask for its cache lines, and do not wait for them.
MG_INLINE void mg_fetch(const void* from, int bytes, int lane, int lanes) {
  for (int i = lane * 128; i < bytes; i += lanes * 128) asm volatile("prefetch.global.L2 [%0];" ::"l"((const char*)from + i));
}

// 1 / x for x >= 1. A division branches for rare cases, and a thread then cannot work on several elements at once.
#define mg_invertf mg_invertf
MG_INLINE float mg_invertf(float x) {
  float guess;
  x *= 0.25f;  // so that the guess is no subnormal number
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(x));
  return 0.25f * fmaf(guess, fmaxf(fmaf(-x, guess, 1), -1), guess);  // a step of Newton's method; for inf it adds 0
}

// 16-bit floats round to nearest, ties to even.
MG_INLINE float mg_round_bfloat16(float x) {
#if __CUDA_ARCH__ >= 800
  uint32_t pair;  // x in the upper half and zero in the lower is x's rounded float32
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x), "f"(0.0f));
  return mg_from_bits(pair);
#else
  const uint32_t bits = mg_bits(x);
  return x != x ? MG_NAN : mg_from_bits((bits + 0x7FFFu + (bits >> 16 & 1)) & 0xFFFF0000u);
#endif
}

MG_INLINE float mg_unpack_float16(uint16_t h) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h));
  return x;
}

MG_INLINE uint16_t mg_pack_float16(float x) {
  uint16_t h;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x));
  return h;
}

// N neighbouring 16-bit floats, two in each register. As a Pack, the compiler would shuffle them out and in again.
template <int N, bool IS_BFLOAT>
struct Halves {
  Pack<uint32_t, N / 2> pairs;
  __device__ float get(int i) const {
    const uint32_t pair = pairs.at[i / 2];
    return IS_BFLOAT ? mg_from_bits(i % 2 ? pair & 0xFFFF0000u : pair << 16) : mg_unpack_float16(pair >> i % 2 * 16);
  }
  __device__ void set(int i, float rounded) {  // in ascending order
    const uint32_t upper = IS_BFLOAT ? mg_bits(rounded) : (uint32_t)mg_pack_float16(rounded) << 16;
    pairs.at[i / 2] = i % 2 ? __byte_perm(pairs.at[i / 2], upper, 0x7632) : upper;
  }
};

// The value that the thread `distance` away in this warp holds.
template <typename T>
MG_INLINE T mg_exchange(T value, int distance) {
  return __shfl_xor_sync(0xFFFFFFFFu, value, distance);
}

// Which of a launch's kernels this block belongs to. `first_blocks` is ascending and starts with 0.
MG_INLINE int mg_find_kernel(const int64_t* first_blocks, int count) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (first_blocks[middle] <= blockIdx.x) low = middle; else high = middle;
  }
  return low;
}

// What all C kernels build on. The float functions have no branches and call no library, so loops over them
// vectorise. They choose with bit masks: given `?:`, a compiler may compute both sides on unclamped inputs,
// and denormals there cost ten times the whole function.

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define MG_INLINE static inline __attribute__((always_inline))
#define MG_INFINITY INFINITY
#define MG_NAN NAN

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define mg_fma fmaf
#else
#define mg_fma(a, b, c) ((a) * (b) + (c))
#endif

typedef struct { char bytes[16]; } Bytes16;

// Where this thread's part of `total` tasks starts; the next thread's start is its end.
MG_INLINE int64_t mg_share(int64_t total, int thread, int threads) { return (total * thread + threads - 1) / threads; }

MG_INLINE uint32_t mg_bits(float x) { uint32_t u; memcpy(&u, &x, 4); return u; }
MG_INLINE float mg_from_bits(uint32_t u) { float x; memcpy(&x, &u, 4); return x; }
MG_INLINE uint32_t mg_pick_bits(bool first, uint32_t a, uint32_t b) { return b ^ ((a ^ b) & -(uint32_t)first); }
MG_INLINE float mg_pick(bool first, float a, float b) { return mg_from_bits(mg_pick_bits(first, mg_bits(a), mg_bits(b))); }

// exp(x) = 2^n exp(r) with |r| <= ln(2) / 2. 2^n is applied in two halves, to reach denormals and infinity.
MG_INLINE float mg_expf(float x) {
  const bool vanishes = x < -104.0f;
  x = mg_pick(vanishes, 0.0f, mg_pick(x > 89.0f, 89.0f, x));
  const float magic = 12582912.0f + 2 * 127;  // adding 1.5 * 2^23 rounds to a whole number
  const float shifted = mg_fma(x, 1.44269504f, magic), n = shifted - magic;
  const float r = mg_fma(n, -1.42860677e-6f, mg_fma(n, -0.693145752f, x));
  float p = mg_fma(0.0013933651f, r, 0.00836318f);
  p = mg_fma(mg_fma(mg_fma(p, r, 0.041666467f), r, 0.16666576f), r, 0.5f);
  const uint32_t both = mg_bits(shifted), half = both >> 1;  // the low bits are the sum of the halves' exponents
  const float y = (mg_fma(p, r * r, r) + 1.0f) * mg_from_bits(half << 23) * mg_from_bits((both - half) << 23);
  return mg_pick(vanishes, 0.0f, y);
}

// log(x) = n ln(2) + 2 atanh(s), where x = 2^n m, m lies in [sqrt(1/2), sqrt(2)), and s = (m - 1) / (m + 1).
MG_INLINE float mg_logf(float x) {
  const bool tiny = x < 1.17549435e-38f;
  const uint32_t bits = mg_bits(x * mg_pick(tiny, 8388608.0f, 1.0f)) - 0x3F3504F3u;
  const float n = (float)((int32_t)bits >> 23) - mg_pick(tiny, 23.0f, 0.0f);
  const float f = mg_from_bits((bits & 0x7FFFFFu) + 0x3F3504F3u) - 1.0f, s = f / (f + 2.0f), z = s * s;
  const float series = z * mg_fma(mg_fma(mg_fma(2.0f / 9, z, 2.0f / 7), z, 2.0f / 5), z, 2.0f / 3);
  const float y = mg_fma(n, 0.693145752f, mg_fma(n, 1.42860677e-6f, mg_fma(s, series - f, f)));
  return mg_pick((x > 0.0f) & (x < INFINITY), y, mg_pick(x == 0.0f, -INFINITY, mg_pick(x < 0.0f, NAN, x)));
}

// 2^(a b) = power (1 + the result), where `power` is the nearest whole power of two. a b must lie within ±126.
// The polynomials from here on are minimax fits.
MG_INLINE float mg_exp2_excess(float a, float b, float* power) {
  const float shifted = mg_fma(a, b, 12582912.0f + 127);  // its low bits are the power's exponent
  const float r = mg_fma(a, b, 12582912.0f + 127 - shifted);
  *power = mg_from_bits(mg_bits(shifted) << 23);
  const float p = mg_fma(mg_fma(mg_fma(0.00015403524f, r, 0.0013390743f), r, 0.009618238f), r, 0.055503573f);
  return mg_fma(mg_fma(p, r, 0.24022649f), r, 0.6931472f) * r;
}

// 1 - 2^(a b), which keeps its relative precision near 0. So tanh and erf need no second formula there.
MG_INLINE float mg_one_less_exp2(float a, float b) {
  float power;
  const float excess = mg_exp2_excess(a, b, &power);
  return mg_fma(-power, excess, 1.0f - power);
}

MG_INLINE float mg_tanhf(float x) {
  const float d = mg_one_less_exp2(mg_pick(fabsf(x) > 10.0f, 10.0f, fabsf(x)), -2.88539008f);  // 1 - exp(-2 |x|)
  return copysignf(d / (2.0f - d), x);
}

MG_INLINE float mg_erff(float x) {
  const float a = mg_pick(fabsf(x) > 4.0f, 4.0f, fabsf(x));
  float p = mg_fma(mg_fma(mg_fma(1.1371564e-05f, a, -0.00015379483f), a, 0.0008625867f), a, -0.0023246242f);
  p = mg_fma(mg_fma(mg_fma(p, a, 0.00016283298f), a, 0.027662607f), a, -0.1482835f);
  p = mg_fma(mg_fma(p, a, -0.91844714f), a, -1.627907f);
  return copysignf(mg_one_less_exp2(a, p), x);  // a p is log2(erfc a)
}

// 16-bit floats round to nearest, ties to even.
MG_INLINE float mg_round_bfloat16(float x) {
  const uint32_t bits = mg_bits(x);
  return mg_pick(x != x, NAN, mg_from_bits((bits + 0x7FFFu + (bits >> 16 & 1)) & 0xFFFF0000u));
}

MG_INLINE float mg_unpack_float16(uint16_t h) {
  const uint32_t size = h & 0x7FFFu;
  const uint32_t normal = (size << 13) + mg_pick_bits(size >= 0x7C00u, 224u << 23, 112u << 23);  // move the exponent's bias
  const uint32_t denormal = mg_bits((float)(int32_t)size * (1.0f / 16777216));
  return mg_from_bits(mg_pick_bits(size < 0x400u, denormal, normal) | (uint32_t)(h & 0x8000u) << 16);
}

MG_INLINE uint16_t mg_pack_float16(float x) {
  const uint32_t size = mg_bits(x) & 0x7FFFFFFFu;
  const uint32_t normal = (size - (112u << 23) + 0xFFFu + (size >> 13 & 1)) >> 13;
  const uint32_t denormal = mg_bits(fabsf(x) + 0.5f) - mg_bits(0.5f);  // floats near 0.5 are 2^-24 apart, as these are
  const uint32_t beyond = mg_pick_bits(x != x, 0x7E00u, 0x7C00u);
  const uint32_t h = mg_pick_bits(size >= 143u << 23, beyond, mg_pick_bits(size < 113u << 23, denormal, normal));
  return h | (mg_bits(x) >> 16 & 0x8000u);
}

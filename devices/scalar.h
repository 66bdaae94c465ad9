// Scalar helpers that generated C and generated CUDA share. A device's prelude comes first and defines
// MG_INLINE and the integer types.

MG_INLINE int64_t mg_min(int64_t a, int64_t b) { return a < b ? a : b; }
MG_INLINE int64_t mg_ceil_divide(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Division that rounds down, as in Python. A step that divides by zero fails its check, but must not trap.
MG_INLINE int64_t mg_floor_divide_int(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return (uint64_t)a * b;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

MG_INLINE int64_t mg_remainder_int(int64_t a, int64_t b) {
  if (b == 0 || b == -1) return 0;
  const int64_t r = a % b;
  return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}

// The quotient comes from the exact remainder: floor(a / b) is wrong where a / b rounds up to a whole number.
#define MG_FLOAT_DIVISION(T, F)                                           \
  MG_INLINE T mg_remainder##F(T a, T b) {                                 \
    const T r = fmod##F(a, b);                                            \
    return r == 0 ? copysign##F(r, b) : (r < 0) != (b < 0) ? r + b : r;   \
  }                                                                       \
  MG_INLINE T mg_floor_divide##F(T a, T b) {                              \
    if (b == 0) return a / b;                                             \
    const T r = fmod##F(a, b);                                            \
    const T q = rint##F((a - r) / b) - (r != 0 && (r < 0) != (b < 0));    \
    return q == 0 ? copysign##F(q, a / b) : q;                            \
  }
MG_FLOAT_DIVISION(float, f)
MG_FLOAT_DIVISION(double, )

MG_INLINE int64_t mg_pow_int(int64_t base, int64_t exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  uint64_t result = 1, square = base;
  for (; exponent; exponent >>= 1, square *= square)
    if (exponent & 1) result *= square;
  return result;
}

MG_INLINE int64_t mg_check_index(int64_t id, int64_t low, int64_t high, int* fault) {
  if (id >= low && id < high) return id;
  *fault = 1;
  return 0;
}

// The same bits as DrawKey and Uniform in ops/random.py. A scramble is a fold, a stir, and another fold.
MG_INLINE uint32_t mg_fold(uint32_t x) { return x ^ x >> 16; }

MG_INLINE uint32_t mg_stir(uint32_t x) {
  x *= 0x7FEB352Du;
  return (x ^ x >> 15) * 0x846CA68Bu;
}

MG_INLINE uint32_t mg_scramble(uint32_t x) { return mg_fold(mg_stir(mg_fold(x))); }

MG_INLINE int64_t mg_draw_key(uint64_t counter) {
  const uint32_t low = mg_scramble((uint32_t)counter), high = mg_scramble((uint32_t)(counter >> 32) + low);
  return (uint64_t)high << 32 | mg_scramble(low + high);
}

// A draw is two scrambles, and this is all but its last fold. A fold undoes a fold, so the two in the middle cancel.
MG_INLINE uint32_t mg_unfolded_draw(int64_t key, int64_t position) {
  const uint32_t high = (uint32_t)((uint64_t)key >> 32) + (uint32_t)((uint64_t)position >> 32);
  return mg_stir(mg_stir(mg_fold((uint32_t)position + (uint32_t)key)) ^ mg_fold(high));
}

MG_INLINE float mg_uniform(int64_t key, int64_t position) {
  return (int32_t)(mg_fold(mg_unfolded_draw(key, position)) >> 8) * (1.0f / 16777216);
}

// Is mg_uniform(key, position) < rate, for a rate in (0, 1]? The last fold changes only the lower half of the bits. That
// half decides only if the upper one equals the limit's, so the limit's upper half can stand in for it.
MG_INLINE int mg_draws_below(int64_t key, int64_t position, float rate) {
  const uint32_t limit = (uint32_t)ceilf(rate * 16777216) * 256 - 1;
  return (mg_unfolded_draw(key, position) ^ limit >> 16) <= limit;
}

// bfloat16 is the upper half of a float32. Only values that are already rounded are packed.
MG_INLINE float mg_unpack_bfloat16(uint16_t h) { return mg_from_bits((uint32_t)h << 16); }
MG_INLINE uint16_t mg_pack_bfloat16(float x) { return mg_bits(x) >> 16; }
MG_INLINE float mg_round_float16(float x) { return mg_unpack_float16(mg_pack_float16(x)); }

#define mg_invert(x) (1 / (x))  // for x >= 1
#ifndef mg_invertf
#define mg_invertf mg_invert
#endif
#ifndef mg_short_expf
#define mg_short_expf mg_expf
#endif
#define mg_short_exp exp
#define mg_exp exp
#define mg_log log
#define mg_tanh tanh
#define mg_erf erf

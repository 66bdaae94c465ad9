// out[m, n] = x[m, k] wᵀ + bias, where w[n, k] is BITS-bit integers times scales. Everything is contiguous.
// ops/quantize.py gives the layout. With GROUPED, each `group` columns of a row have a scale; otherwise each row.

typedef struct {
  const float* x;
  const int8_t* q;
  const float *scale, *bias;  // bias may be null
  float* out;
  int64_t m, n, k;
  int64_t bytes, group, groups;  // a row of q has `bytes`, and `groups` scales
} WeightOnly;

enum { PARTS = 8 / BITS };  // byte j of a row holds column j + part * bytes, for each part

// From a byte that was widened with its sign. This works on vectors too.
#define LEVEL(byte, part) (BITS == 8 ? (byte) : (part) ? (byte) >> 4 : (((byte) & 15) ^ 8) - 8)

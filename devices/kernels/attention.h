// The arguments of the attention kernels, forward and backward. T is the type of q, k and v.
//
// There are `batches` x `heads` problems, each with `queries` rows of q and `keys` rows of k and v. Query head h
// uses key head h / (heads / key_heads). With DROPOUT, the probability at (problem, query, key) is kept if
// mg_uniform(*key, its row-major position) >= dropout, and is then multiplied by `boost`.
//
// With a float mask, a score is (q k scale + mask) - shift, in float32. A row's shift is its largest finite mask value
// among the keys that `causal` leaves, or 0 if it has none. ops/attention.py says why, and why a row whose log_total is
// -inf adds nothing to dq and dk.

typedef struct {
  T* at;
  int64_t batch, head, row;  // strides; the features of a row are adjacent
} Heads;

enum { NO_MASK, BOOL_MASK, FLOAT16_MASK, BFLOAT16_MASK, FLOAT32_MASK, FLOAT64_MASK };

typedef struct {
  const void* at;
  int64_t kind;                      // one of the above
  int64_t batch, head, row, column;  // strides in elements; 0 along an axis that is broadcast
} Mask;

typedef struct {
  Heads q, k, v, out;
  Mask mask;
  float* log_total;  // [batches, heads, queries], contiguous
  const int64_t* key;
  Heads g, dq, dk, dv;        // backward only
  const float* g_log_total;   // like log_total, or null
  float* d_scores;            // [batches, heads, queries, keys], contiguous; null unless the mask needs a gradient
  int64_t batches, heads, key_heads, queries, keys;
  int64_t width, value_width;  // of a row of q or k, and of v or out
  int64_t causal;
  double scale, dropout, boost;
} Attention;

MG_INLINE T* first_row(const Heads x, int64_t batch, int64_t head) { return x.at + batch * x.batch + head * x.head; }

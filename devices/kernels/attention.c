// Attention and its gradient, without the queries x keys matrix ever being in memory.
//
// A block of QUERIES queries meets KEYS keys at a time, and their scores stay in L1. The scores are kept transposed:
// a row is a key, and each query has a vector lane of its own. So a softmax, which runs over the keys, never
// combines the lanes of a vector, and k and v are read where they lie, one number at a time, at any head size.
//
// Forward, the threads share the blocks of queries. Backward, they share the key heads, so that one thread adds up
// each dk and dv, in a fixed order. Each block reads its rows of q once, and all the k and v that it sees.

#include "attention.h"
#include "tile.h"

enum { QUERIES = 2 * LANES, KEYS = 64, MAX_WIDTH = 256, HEIGHT = REGISTERS / 4 };
typedef float Lanes[QUERIES];  // a number for each query of the block
static _Thread_local Lanes room[6 * MAX_WIDTH + 2 * KEYS] ALIGNED;  // a thread's stack may be too small for this
#define EACH_QUERY(i) _Pragma("omp simd") for (int i = 0; i < QUERIES; i++)

// ---- Small products ----

// The part of `multiply` that fits in the registers. Its first rows may be `done` already.
MG_INLINE void tile(int height, int vectors, Matrix a, Matrix b, int64_t depth, float* c, bool adds, int done) {
  Vector sum[HEIGHT][MAX_VECTORS];
  EACH_SUM(i, height, v, vectors) sum[i][v] = (Vector){0};
  do add_outer_product(height, vectors, sum, a, b.at);
  while (a.at += a.column, b.at += b.row, --depth);
  if (adds) EACH_SUM(i, height, v, vectors) sum[i][v] += VECTOR(c + i * b.row + v * LANES);
  EACH_SUM(i, height, v, vectors) if (i >= done) VECTOR(c + i * b.row + v * LANES) = sum[i][v];
}

// c[rows, columns] = a[rows, depth] b[depth, columns], plus c if it `adds`. b and c are contiguous, in whole vectors.
static __attribute__((noinline)) void multiply(float* c, bool adds, Matrix a, const float* b, int64_t rows,
                                                        int64_t depth, int64_t columns) {
  for (int64_t i = 0; i < rows; i += rows < HEIGHT ? 1 : HEIGHT) {
    const int64_t top = rows < HEIGHT ? i : mg_min(i, rows - HEIGHT);
    for (int64_t j = 0; j < columns; j += LANES) {
      const Matrix left = from(a, top, 0), right = {b + j, columns, 1};
      float* to = c + top * columns + j;
      if (rows < HEIGHT) tile(1, 1, left, right, depth, to, adds, 0);
      else if (j + LANES == columns) tile(HEIGHT, 1, left, right, depth, to, adds, i - top);
      else tile(HEIGHT, 2, left, right, depth, to, adds, i - top), j += LANES;
    }
  }
}

// ---- What both directions share ----

typedef struct {
  int64_t batch, head, key_head;
  int64_t first, count;  // of its queries
  int64_t row;           // of the first query, among those of all heads
  int64_t keys;          // that its last query sees
} Block;

static Block block_of(const Attention* a, int64_t batch, int64_t head, int64_t first) {
  const int64_t count = mg_min(QUERIES, a->queries - first), row = (batch * a->heads + head) * a->queries + first;
  const int64_t keys = a->causal ? mg_min(a->keys, first + count) : a->keys;
  return (Block){batch, head, head / (a->heads / a->key_heads), first, count, row, keys};
}

MG_INLINE float* query_row(Heads x, Block b) { return first_row(x, b.batch, b.head) + b.first * x.row; }
MG_INLINE Matrix query_rows(Heads x, Block b) { return (Matrix){query_row(x, b), x.row, 1}; }
MG_INLINE Matrix key_rows(Heads x, Block b, int64_t key) {
  return (Matrix){first_row(x, b.batch, b.key_head) + key * x.row, x.row, 1};
}

// The block's rows of x, transposed. Lanes beyond the last query hold zeros.
static void load(Lanes* to, Heads x, Block b, int64_t width) {
  if (b.count < QUERIES) memset(to, 0, width * sizeof(Lanes));
  copy(transposed(query_rows(x, b)), width, b.count, *to, QUERIES);
}

static void store(Heads x, Block b, int64_t width, Lanes* lanes) {
  copy((Matrix){*lanes, 1, QUERIES}, b.count, width, query_row(x, b), x.row);
}

static void scale_lanes(Lanes* restrict x, int64_t rows, const Lanes factor) {
  for (int64_t row = 0; row < rows; row++) EACH_QUERY(i) x[row][i] *= factor[i];
}

static void load_scaled_q(Lanes* q, const Attention* a, Block b) {
  Lanes scale;
  EACH_QUERY(i) scale[i] = a->scale;
  load(q, a->q, b, a->width);
  scale_lanes(q, a->width, scale);
}

// scores = k qᵀ for `count` keys from `key` on, and -infinity where a key comes after the query.
static void score(Lanes* scores, const Attention* a, Block b, Lanes* q, int64_t key, int count) {
  multiply(*scores, false, key_rows(a->k, b, key), *q, count, a->width, QUERIES);
  if (!a->causal) return;
  for (int j = count - 1; j >= 0 && key + j > b.first; j--) {
    const int hidden = key + j - b.first;
    EACH_QUERY(i) scores[j][i] = mg_pick(i < hidden, -INFINITY, scores[j][i]);
  }
}

// What dropout multiplies the probabilities of one key by. Backward draws the same numbers again.
static __attribute__((noinline)) void draw(Lanes factor, const Attention* a, Block b, int64_t key) {
  const int64_t seed = *a->key, keys = a->keys, position = b.row * keys + key;
  const float dropout = a->dropout, boost = a->boost;
  EACH_QUERY(i) factor[i] = mg_pick(mg_uniform(seed, position + i * keys) >= dropout, boost, 0);
}

// mg_expf for the arguments of a softmax. Weights below exp(-64) count as 0, which keeps slow denormals away.
MG_INLINE float weight(float x) {
  const bool vanishes = x < -64.0f;
  int32_t n;
  const float fraction = mg_exp_fraction(mg_pick(vanishes, 0, x), &n);
  return mg_pick(vanishes, 0, fraction * mg_power_of_two(n));
}

// ---- Forward ----

// The online softmax. Weights are taken relative to `peak`, the highest score so far. When a later key raises the
// peak, what has been summed shrinks by exp(old peak - new peak), as if the new one had been known all along.
static void attend(const Attention* a, Block b) {
  Lanes *q = room, *out = q + a->width, *p = out + a->value_width;
  Lanes peak, old_peak, total, log_total, factor;
  load_scaled_q(q, a, b);
  EACH_QUERY(i) peak[i] = -__FLT_MAX__, total[i] = 0;
  for (int64_t key = 0; key < b.keys; key += KEYS) {
    const int count = mg_min(KEYS, b.keys - key);
    score(p, a, b, q, key, count);

    EACH_QUERY(i) old_peak[i] = peak[i];
    for (int j = 0; j < count; j++) EACH_QUERY(i) peak[i] = p[j][i] > peak[i] ? p[j][i] : peak[i];
    if (key > 0) {
      EACH_QUERY(i) factor[i] = weight(old_peak[i] - peak[i]), total[i] *= factor[i];
      scale_lanes(out, a->value_width, factor);
    }
    for (int j = 0; j < count; j++) EACH_QUERY(i) p[j][i] = weight(p[j][i] - peak[i]), total[i] += p[j][i];

    for (int j = 0; a->dropout && j < count; j++) {
      draw(factor, a, b, key + j);
      EACH_QUERY(i) p[j][i] *= factor[i];
    }
    multiply(*out, key > 0, transposed(key_rows(a->v, b, key)), *p, a->value_width, count, QUERIES);  // out += p v
  }
  EACH_QUERY(i) {
    factor[i] = mg_pick(total[i] == 0, 0, 1 / total[i]);
    log_total[i] = mg_pick(total[i] == 0, 0, peak[i] + mg_logf(total[i]));
  }
  scale_lanes(out, a->value_width, factor);
  store(a->out, b, a->value_width, out);
  memcpy(a->log_total + b.row, log_total, b.count * sizeof(float));
}

int attention(const Attention* a, int thread, int threads) {
  const int64_t blocks = mg_ceil_divide(a->queries, QUERIES), tasks = a->batches * a->heads * blocks;
  for (int64_t task = mg_share(tasks, thread, threads); task < mg_share(tasks, thread + 1, threads); task++) {
    // Early and late blocks alternate, since under a causal mask the late ones are more work.
    const int64_t problem = task / blocks, n = task % blocks, block = n % 2 ? blocks - 1 - n / 2 : n / 2;
    attend(a, block_of(a, problem / a->heads, problem % a->heads, block * QUERIES));
  }
  return 0;
}

// ---- Backward ----

MG_INLINE int64_t padded(int64_t width) { return mg_ceil_divide(width, LANES) * LANES; }

// The block's rows of x as they are, filled up to whole vectors.
static void load_rows(float* to, Heads x, Block b, int64_t width) {
  if (width % LANES) memset(to, 0, QUERIES * padded(width) * sizeof(float));
  copy(query_rows(x, b), b.count, width, to, padded(width));
}

// The probabilities are rebuilt as p = exp(score - log_total). With dp = g vᵀ and ds = p (dp - Σ p dp) scale:
//   dq = ds k      dk += dsᵀ q      dv += pᵀ g
// Σ p dp equals Σ g out, so it is known before any key is seen.
static void attend_backward(const Attention* a, Block b, float* dk, float* dv) {
  const int64_t width = a->width, value_width = a->value_width, k_row = padded(width), v_row = padded(value_width);
  const float scale = a->scale;
  Lanes *q = room, *dq = q + width, *g = dq + width, *out = g + value_width, *p = out + value_width, *ds = p + KEYS;
  float *q_rows = ds[KEYS], *g_rows = q_rows + QUERIES * k_row;
  Lanes log_total = {0}, mean = {0}, factor;
  load_scaled_q(q, a, b), load_rows(q_rows, a->q, b, width);
  load(g, a->g, b, value_width), load_rows(g_rows, a->g, b, value_width);
  load(out, a->out, b, value_width);
  memcpy(log_total, a->log_total + b.row, b.count * sizeof(float));
  for (int i = 0; a->g_log_total && i < b.count; i++) mean[i] = -a->g_log_total[b.row + i];
  for (int64_t e = 0; e < value_width; e++) EACH_QUERY(i) mean[i] += g[e][i] * out[e][i];
  EACH_QUERY(i) factor[i] = 1;

  for (int64_t key = 0; key < b.keys; key += KEYS) {
    const int count = mg_min(KEYS, b.keys - key);
    score(p, a, b, q, key, count);
    multiply(*ds, false, key_rows(a->v, b, key), *g, count, value_width, QUERIES);  // dp, so far
    for (int j = 0; j < count; j++) {
      if (a->dropout) draw(factor, a, b, key + j);
      EACH_QUERY(i) {
        const float probability = weight(p[j][i] - log_total[i]);
        ds[j][i] = probability * (ds[j][i] * factor[i] - mean[i]) * scale;
        p[j][i] = probability * factor[i];
      }
    }
    multiply(*dq, key > 0, transposed(key_rows(a->k, b, key)), *ds, width, count, QUERIES);
    multiply(dk + key * k_row, true, (Matrix){*ds, QUERIES, 1}, q_rows, count, b.count, k_row);
    multiply(dv + key * v_row, true, (Matrix){*p, QUERIES, 1}, g_rows, count, b.count, v_row);
  }
  store(a->dq, b, width, dq);
}

typedef struct {
  Attention attention;
  float* scratch;         // where the workers add up one head's dk and dv
  int64_t workers, room;  // floats for each
} Backward;

int attention_grad(const Backward* args, int thread, int threads) {
  const Attention* a = &args->attention;
  if (thread >= (threads = mg_min(threads, args->workers))) return 0;
  const int64_t k_row = padded(a->width), v_row = padded(a->value_width);
  const int64_t group = a->heads / a->key_heads, tasks = a->batches * a->key_heads;
  float *dk = (float*)((uintptr_t)(args->scratch + thread * args->room + LINE) & -64), *dv = dk + a->keys * k_row;
  for (int64_t task = mg_share(tasks, thread, threads); task < mg_share(tasks, thread + 1, threads); task++) {
    const int64_t batch = task / a->key_heads, key_head = task % a->key_heads;
    memset(dk, 0, a->keys * (k_row + v_row) * sizeof(float));
    for (int64_t head = key_head * group; head < (key_head + 1) * group; head++)
      for (int64_t first = 0; first < a->queries; first += QUERIES)
        attend_backward(a, block_of(a, batch, head, first), dk, dv);
    copy((Matrix){dk, k_row, 1}, a->keys, a->width, first_row(a->dk, batch, key_head), a->dk.row);
    copy((Matrix){dv, v_row, 1}, a->keys, a->value_width, first_row(a->dv, batch, key_head), a->dv.row);
  }
  return 0;
}

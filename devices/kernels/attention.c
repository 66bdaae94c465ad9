// Attention and its gradient, without the queries x keys matrix ever being in memory.
//
// A block of QUERIES queries meets KEYS keys at a time, and their scores stay in L1. The scores are kept transposed:
// a row is a key, and each query has a vector lane of its own. So a softmax, which runs over the keys, never
// combines the lanes of a vector, and k and v are read where they lie, one number at a time, at any head size.
// attention_mask.h finds the keys that a mask hides from a whole block, which are skipped.
// 16-bit floats are widened as they are read, and all the arithmetic is in float32.
//
// Forward, the threads share the blocks of queries. Backward, they share the key heads, so that one thread adds up
// each dk and dv, in a fixed order. Each block reads its rows of q once, and all the k and v that it sees.

#include "attention.h"
#include "tile.h"

enum { QUERIES = 2 * LANES, KEYS = 64, MAX_WIDTH = 256 };
typedef float Lanes[QUERIES];  // a number for each query of the block
static _Thread_local Lanes room[6 * MAX_WIDTH + 2 * KEYS] ALIGNED;  // a thread's stack may be too small for this
static _Thread_local float spare[QUERIES * MAX_WIDTH] ALIGNED;      // for what is being transposed
#define EACH_QUERY(i) _Pragma("omp simd") for (int i = 0; i < QUERIES; i++)

// ---- What both directions share ----

typedef struct {
  int64_t batch, head, key_head;
  int64_t first, count;  // of its queries
  int64_t row;           // of the first query, among those of all heads
  int64_t keys;          // that its last query sees
} Block;

MG_INLINE int64_t padded(int64_t width) { return mg_ceil_divide(width, LANES) * LANES; }

#include "attention_mask.h"

typedef struct {
  Attention attention;
  Survey* surveys;        // with a mask: one for each block of each distinct mask
  float* sums;            // backward: where the workers add up one head's dk and dv
  int64_t workers, room;  // floats for each
} Arguments;

static Block block_of(const Attention* a, int64_t batch, int64_t head, int64_t first) {
  const int64_t count = mg_min(QUERIES, a->queries - first), row = (batch * a->heads + head) * a->queries + first;
  const int64_t keys = a->causal ? mg_min(a->keys, first + count) : a->keys;
  return (Block){batch, head, head / (a->heads / a->key_heads), first, count, row, keys};
}

MG_INLINE T* query_row(Heads x, Block b) { return first_row(x, b.batch, b.head) + b.first * x.row; }
MG_INLINE Operand query_rows(Heads x, Block b) { return (Operand){query_row(x, b), x.row, 1}; }

// `count` rows of k or v from `key` on. 16-bit floats are widened into one of two buffers.
MG_INLINE Matrix key_rows(Heads x, Block b, int64_t key, int count, int64_t width, int buffer) {
  const Operand rows = {first_row(x, b.batch, b.key_head) + key * x.row, x.row, 1};
#if BFLOAT16 || FLOAT16
  static _Thread_local float widened[2][KEYS * MAX_WIDTH] ALIGNED;
  copy(rows, count, width, widened[buffer], padded(width));
  return (Matrix){widened[buffer], padded(width), 1};
#else
  return rows;
#endif
}

// to = xᵀ, for contiguous matrices of whole vectors.
static __attribute__((noinline)) void transpose(float* to, const float* x, int64_t rows, int64_t columns) {
  for (int64_t i = 0; i < rows; i += LANES)
    for (int64_t j = 0; j < columns; j += LANES) {
      Vector square[LANES];
      UNROLLED for (int n = 0; n < LANES; n++) square[n] = VECTOR(x + (i + n) * columns + j);
      store_transposed(square, to + j * rows + i, rows);
    }
}

// The block's rows of x, transposed. Lanes beyond the last query hold zeros.
static void load(Lanes* to, Heads x, Block b, int64_t width) {
  if (b.count < QUERIES) memset(to, 0, width * sizeof(Lanes));
  copy(transposed(query_rows(x, b)), width, b.count, *to, QUERIES);
}

// The rows of x are padded to whole vectors.
static void store_rows(T* to, int64_t to_row, const float* x, int64_t rows, int64_t width) {
  for (int64_t i = 0; i < rows; i++, to += to_row, x += padded(width)) {
    if (width < LANES) for (int64_t j = 0; j < width; j++) to[j] = T_write(x[j]);
    else for (int64_t j = 0; j < width; j += LANES) {
      const int64_t left = mg_min(j, width - LANES);
      write_vector(to + left, VECTOR(x + left));
    }
  }
}

static void store(Heads x, Block b, int64_t width, Lanes* lanes) {
  transpose(spare, *lanes, padded(width), QUERIES);
  store_rows(query_row(x, b), x.row, spare, b.count, width);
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

// ---- The keys of a step, and their scores ----

typedef struct {
  int64_t key;  // the first
  int count;
  const Survey* survey;  // or null without a mask
  int band_bits;
} Step;

static Survey* survey_of(const Arguments* args, Block b) {
  const Attention* a = &args->attention;
  const int64_t batch = a->mask.batch ? b.batch : 0, mask = a->mask.head ? batch * a->heads + b.head : batch;
  return args->surveys + mask * mg_ceil_divide(a->queries, QUERIES) + b.first / QUERIES;
}

int attention_survey(const Arguments* args, int thread, int threads) {
  const Attention* a = &args->attention;
  const int64_t blocks = mg_ceil_divide(a->queries, QUERIES), heads = a->mask.head ? a->heads : 1;
  for (int64_t task = thread; task < (a->mask.batch ? a->batches : 1) * heads * blocks; task += threads) {
    const Block b = block_of(a, task / blocks / heads, task / blocks % heads, task % blocks * QUERIES);
    survey(survey_of(args, b), a, &b);
  }
  return 0;
}

static Step before_the_first_step(const Arguments* args, Block b) {
  return (Step){0, 0, args->surveys ? survey_of(args, b) : 0, band_bits(&args->attention)};
}

MG_INLINE bool has(const Step* s, int64_t key, int flag) { return s->survey->bands[key >> s->band_bits] & flag; }

// Moves on to the next keys that the block sees: up to KEYS of them, with no hidden band in between.
static bool advance(Step* s, Block b) {
  s->key += s->count;
  while (s->survey && s->key < b.keys && !has(s, s->key, VISIBLE)) s->key += 1 << s->band_bits;
  s->count = mg_min(KEYS, b.keys - s->key);
  for (int j = MIN_BAND; s->survey && j < s->count; j += MIN_BAND)
    if (!has(s, s->key + j, VISIBLE)) s->count = j;
  return s->key < b.keys;
}

// Only the part of the step from its first changed band to its last is read. -infinity hides even a NaN.
static void add_mask(Lanes* scores, const Attention* a, const Block* b, const Step* s) {
  int first = 0, end = s->count;
  while (first < end && !has(s, s->key + first, CHANGED)) first += MIN_BAND;
  while (first < end && !has(s, s->key + end - 1, CHANGED)) end = (end - 1) / MIN_BAND * MIN_BAND;
  if (first >= end) return;
  const int count = end - first, row = padded(count);
  Lanes mask[KEYS] ALIGNED;
  if (a->mask.row) {
    if (b->count < QUERIES) memset(spare, 0, row * sizeof(Lanes));
    read_mask(spare, &a->mask, b, 0, b->count, s->key + first, count);
    transpose(*mask, spare, QUERIES, row);
  } else {
    read_mask(spare, &a->mask, b, 0, 1, s->key + first, count);
    for (int j = 0; j < count; j++) EACH_QUERY(i) mask[j][i] = spare[j];
  }
  const float* shift = s->survey->shift;
  scores += first;
  for (int j = 0; j < count; j++)
    EACH_QUERY(i) scores[j][i] = mg_pick(mask[j][i] == -INFINITY, -INFINITY, scores[j][i] + mask[j][i] - shift[i]);
}

// scores = k qᵀ and the mask, and -infinity where a key comes after the query.
static void score(Lanes* scores, const Attention* a, Block b, Step s, Matrix k, Lanes* q) {
  multiply_small(*scores, false, k, *q, s.count, a->width, QUERIES);
  if (s.survey) add_mask(scores, a, &b, &s);
  if (!a->causal) return;
  for (int j = s.count - 1; j >= 0 && s.key + j > b.first; j--) {
    const int hidden = s.key + j - b.first;
    EACH_QUERY(i) scores[j][i] = mg_pick(i < hidden, -INFINITY, scores[j][i]);
  }
}

// What dropout multiplies the probabilities of one key by. Backward draws the same numbers again.
static __attribute__((noinline)) void draw(Lanes factor, const Attention* a, Block b, int64_t key) {
  const int64_t seed = *a->key, keys = a->keys, position = b.row * keys + key;
  const float dropout = a->dropout, boost = a->boost;
  EACH_QUERY(i) factor[i] = mg_pick(mg_draws_below(seed, position + i * keys, dropout), 0, boost);
}

// mg_expf for the arguments of a softmax. Weights below exp(-64) count as 0, which keeps slow denormals away.
MG_INLINE float weight(float x) {
  const bool vanishes = x < -64.0f;
  float power;
  const float excess = mg_exp2_excess(mg_pick(vanishes, 0, x), 1.44269504f, &power);
  return mg_pick(vanishes, 0, mg_fma(power, excess, power));
}

// ---- Forward ----

// The online softmax. Weights are taken relative to `peak`, the highest score so far. When a later key raises the
// peak, what has been summed shrinks by exp(old peak - new peak), as if the new one had been known all along.
static void attend(const Arguments* args, Block b) {
  const Attention* a = &args->attention;
  Lanes *q = room, *out = q + a->width, *p = out + a->value_width;
  Lanes peak, old_peak, total, log_total, factor;
  load_scaled_q(q, a, b);
  EACH_QUERY(i) peak[i] = -__FLT_MAX__, total[i] = 0;
  bool has_begun = false;
  for (Step s = before_the_first_step(args, b); advance(&s, b); has_begun = true) {
    const int count = s.count;
    score(p, a, b, s, key_rows(a->k, b, s.key, count, a->width, 0), q);

    EACH_QUERY(i) old_peak[i] = peak[i];
    for (int j = 0; j < count; j++) EACH_QUERY(i) peak[i] = p[j][i] > peak[i] ? p[j][i] : peak[i];
    if (has_begun) {
      EACH_QUERY(i) factor[i] = weight(old_peak[i] - peak[i]), total[i] *= factor[i];
      scale_lanes(out, a->value_width, factor);
    }
    for (int j = 0; j < count; j++) EACH_QUERY(i) p[j][i] = weight(p[j][i] - peak[i]), total[i] += p[j][i];

    for (int j = 0; a->dropout && j < count; j++) {
      draw(factor, a, b, s.key + j);
      EACH_QUERY(i) p[j][i] *= factor[i];
    }
    const Matrix v = key_rows(a->v, b, s.key, count, a->value_width, 1);
    multiply_small(*out, has_begun, transposed(v), *p, a->value_width, count, QUERIES);  // out += p v
  }
  if (!has_begun) memset(out, 0, a->value_width * sizeof(Lanes));
  EACH_QUERY(i) {
    factor[i] = mg_pick(total[i] == 0, 0, 1 / total[i]);
    log_total[i] = mg_pick(total[i] == 0, 0, peak[i] + mg_logf(total[i]));
  }
  scale_lanes(out, a->value_width, factor);
  store(a->out, b, a->value_width, out);
  memcpy(a->log_total + b.row, log_total, b.count * sizeof(float));
}

int attention(const Arguments* args, int thread, int threads) {
  const Attention* a = &args->attention;
  const int64_t blocks = mg_ceil_divide(a->queries, QUERIES), tasks = a->batches * a->heads * blocks;
  for (int64_t task = mg_share(tasks, thread, threads); task < mg_share(tasks, thread + 1, threads); task++) {
    // Early and late blocks alternate, since under a causal mask the late ones are more work.
    const int64_t problem = task / blocks, n = task % blocks, block = n % 2 ? blocks - 1 - n / 2 : n / 2;
    attend(args, block_of(a, problem / a->heads, problem % a->heads, block * QUERIES));
  }
  return 0;
}

// ---- Backward ----

// The block's rows of x as they are, filled up to whole vectors.
static void load_rows(float* to, Heads x, Block b, int64_t width) {
  if (width % LANES) memset(to, 0, QUERIES * padded(width) * sizeof(float));
  copy(query_rows(x, b), b.count, width, to, padded(width));
}

// The gradient of a step's scores, for a mask that needs one.
static void store_d_scores(const Attention* a, Block b, Step s, Lanes* ds) {
  const int64_t row = padded(s.count);
  transpose(spare, *ds, row, QUERIES);
  for (int i = 0; i < b.count; i++)
    memcpy(a->d_scores + (b.row + i) * a->keys + s.key, spare + i * row, s.count * sizeof(float));
}

// The probabilities are rebuilt as p = exp(score - log_total). With dp = g vᵀ and ds = p (dp - Σ p dp):
//   dq = ds k scale      dk += dsᵀ q scale      dv += pᵀ g
// Σ p dp equals Σ g out, so it is known before any key is seen.
static void attend_backward(const Arguments* args, Block b, float* dk, float* dv) {
  const Attention* a = &args->attention;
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
  for (int64_t n = 0; n < QUERIES * k_row; n += LANES) VECTOR(q_rows + n) *= scale;
  if (a->d_scores) memset(a->d_scores + b.row * a->keys, 0, b.count * a->keys * sizeof(float));

  bool has_begun = false;
  for (Step s = before_the_first_step(args, b); advance(&s, b); has_begun = true) {
    const int count = s.count;
    const Matrix k = key_rows(a->k, b, s.key, count, width, 0), v = key_rows(a->v, b, s.key, count, value_width, 1);
    score(p, a, b, s, k, q);
    multiply_small(*ds, false, v, *g, count, value_width, QUERIES);  // dp, so far
    for (int j = 0; j < count; j++) {
      if (a->dropout) draw(factor, a, b, s.key + j);
      EACH_QUERY(i) {
        const float probability = weight(p[j][i] - log_total[i]);
        ds[j][i] = probability * (ds[j][i] * factor[i] - mean[i]);
        p[j][i] = probability * factor[i];
      }
    }
    if (a->d_scores) store_d_scores(a, b, s, ds);
    for (int i = 0; i < b.count; i++)
      for (int j = 0; log_total[i] == -INFINITY && j < count; j++) ds[j][i] = 0;
    multiply_small(*dq, has_begun, transposed(k), *ds, width, count, QUERIES);
    multiply_small(dk + s.key * k_row, true, (Matrix){*ds, QUERIES, 1}, q_rows, count, b.count, k_row);
    multiply_small(dv + s.key * v_row, true, (Matrix){*p, QUERIES, 1}, g_rows, count, b.count, v_row);
  }
  if (!has_begun) memset(dq, 0, width * sizeof(Lanes));
  EACH_QUERY(i) factor[i] = scale;
  scale_lanes(dq, width, factor);
  store(a->dq, b, width, dq);
}

int attention_grad(const Arguments* args, int thread, int threads) {
  const Attention* a = &args->attention;
  if (thread >= (threads = mg_min(threads, args->workers))) return 0;
  const int64_t k_row = padded(a->width), v_row = padded(a->value_width);
  const int64_t group = a->heads / a->key_heads, tasks = a->batches * a->key_heads;
  float *dk = (float*)((uintptr_t)(args->sums + thread * args->room + LINE) & -64), *dv = dk + a->keys * k_row;
  for (int64_t task = mg_share(tasks, thread, threads); task < mg_share(tasks, thread + 1, threads); task++) {
    const int64_t batch = task / a->key_heads, key_head = task % a->key_heads;
    memset(dk, 0, a->keys * (k_row + v_row) * sizeof(float));
    for (int64_t head = key_head * group; head < (key_head + 1) * group; head++)
      for (int64_t first = 0; first < a->queries; first += QUERIES)
        attend_backward(args, block_of(a, batch, head, first), dk, dv);
    store_rows(first_row(a->dk, batch, key_head), a->dk.row, dk, a->keys, a->width);
    store_rows(first_row(a->dv, batch, key_head), a->dv.row, dv, a->keys, a->value_width);
  }
  return 0;
}

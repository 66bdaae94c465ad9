// Attention that never stores the scores: "flash attention" (Dao and others, 2022), on the tiles of tiles.cuh.
//
// A block owns 64 rows of one head's result, and walks along the other side 64 rows at a time. The 64 x 64 scores of
// a step exist only in registers. While a step computes, the next one's tiles are on their way to shared memory.
// So memory sees q, k, v and out once, and the L2 cache serves the repeated reads of k and v.
//
// Backward computes the probabilities again from each row's log-sum-exp. It does so twice, in a kernel for dq and one
// for dk and dv. That way every result has one owner: there are no atomic additions, and the order of sums is fixed.

#include "attention.h"
#include "tiles.cuh"

struct Arguments : Attention {
  float2* notes;    // from the dq kernel to the other: each query's log_total in bits and its mean dp, in whole tiles
  int64_t section;  // how many heads run side by side; their keys fit in the L2 cache
};

#define KERNEL(BLOCKS) extern "C" __global__ void __launch_bounds__(BLOCK, WIDTH > 64 ? 2 : BLOCKS)
#define EACH(i, count, step) _Pragma("unroll") for (int i = 0; i < count; i += step)

// Two tiles that the block keeps, and two pairs that take turns.
constexpr int OWN = 0, PASSING = (PASS == 0 ? 1 : 2) * TILE_BYTES, NOTES = PASSING + 4 * TILE_BYTES;
MG_INLINE int passing(int step, int which) { return PASSING + (step % 2 * 2 + which) * TILE_BYTES; }

constexpr float LOG2_E = 1.44269504f;  // the hardware has powers of two, so scores are counted in bits
MG_INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

MG_INLINE int tiles_of(int64_t rows) { return ((int)rows + ROWS - 1) / ROWS; }

// The four threads that share a row combine what they hold.
MG_INLINE float row_max(float x) { return x = fmaxf(x, mg_exchange(x, 1)), fmaxf(x, mg_exchange(x, 2)); }
MG_INLINE float row_sum(float x) { return x += mg_exchange(x, 1), x + mg_exchange(x, 2); }

// A block's work. Under a causal mask tiles differ in cost, so a section starts with the tiles of rank 0, its longest.
struct Place {
  int batch, head, rank;
  __device__ Place(const Arguments& a, int heads, int tiles) {
    const int section = a.section, first = blockIdx.x / (section * tiles) * section, rest = blockIdx.x - first * tiles;
    const int size = min(section, (int)a.batches * heads - first), problem = first + rest % size;
    batch = problem / heads, head = problem % heads, rank = rest / size;
  }
};

// The part of the scores that one block of the forward or the dq kernel walks.
struct Queries : Place {
  int first, rows, steps;
  int64_t problem;
  const T *k, *v;
  __device__ Queries(const Arguments& a) : Place(a, a.heads, tiles_of(a.queries)) {
    const int tile = tiles_of(a.queries) - 1 - rank, key_head = head / ((int)a.heads / (int)a.key_heads);
    first = tile * ROWS, rows = a.queries - first, problem = batch * a.heads + head;
    steps = a.causal ? min(tile + 1, tiles_of(a.keys)) : tiles_of(a.keys);
    k = first_row(a.k, batch, key_head), v = first_row(a.v, batch, key_head);
  }
  __device__ T* in(const Heads x) const { return first_row(x, batch, head) + first * x.row; }
  __device__ void load_keys(const Arguments& a, int step) const {
    if (step == steps) return;
    start_loading(passing(step, 0), k + step * ROWS * a.k.row, a.k.row, a.keys - step * ROWS, a.width);
    start_loading(passing(step, 1), v + step * ROWS * a.v.row, a.v.row, a.keys - step * ROWS, a.value_width);
  }
  // Only the last step meets the diagonal, or the end of the keys.
  __device__ void hide(const Arguments& a, int step, float (&scores)[32]) const {
    if (step + 1 < steps) return;
    EACH(i, 32, 1) {
      const int last = a.causal ? min(first + row_of(i), (int)a.keys - 1) : a.keys - 1;
      if (step * ROWS + column_of(i) > last) scores[i] = -MG_INFINITY;
    }
  }
};

MG_INLINE bool is_dropped(const Arguments& a, int64_t key, int64_t problem, int query, int column) {
  return DROPOUT && mg_uniform(key, (problem * a.queries + query) * a.keys + column) < (float)a.dropout;
}

#if PASS == 0

// The online softmax: each row has the peak of its scores so far, and `total` and `out` relative to that peak.
// When the peak rises, both shrink by the same factor.
KERNEL(4) attention(MG_ARGUMENTS(Arguments) a) {
  const Queries mine(a);
  const float bits = a.scale * LOG2_E;
  const int64_t key = DROPOUT ? *a.key : 0;
  start_loading(OWN, mine.in(a.q), a.q.row, mine.rows, a.width);
  mine.load_keys(a, 0);

  float out[WIDTH / 2] = {}, peak[2] = {-3e38f, -3e38f}, total[2] = {};  // a thread has a part of two rows
  for (int step = 0; step < mine.steps; step++) {
    float scores[32];
    wait_for_tiles();
    multiply_rows(scores, OWN, passing(step, 0));
    mine.load_keys(a, step + 1);
    wait_for(scores);
    mine.hide(a, step, scores);

    EACH(r, 2, 1) {
      float highest = -MG_INFINITY;
      EACH(i, 32, 4) highest = fmaxf(highest, fmaxf(scores[i + 2 * r], scores[i + 2 * r + 1]));
      highest = fmaxf(peak[r], row_max(highest) * bits);
      const float shrink = power_of_two(peak[r] - highest);
      peak[r] = highest, total[r] *= shrink;
      EACH(i, WIDTH / 2, 4) out[i + 2 * r] *= shrink, out[i + 2 * r + 1] *= shrink;
    }
    uint32_t weights[16];
    EACH(i, 32, 1) {
      scores[i] = power_of_two(fmaf(scores[i], bits, -peak[i / 2 % 2]));
      total[i / 2 % 2] += scores[i];
      if (is_dropped(a, key, mine.problem, mine.first + row_of(i), step * ROWS + column_of(i))) scores[i] = 0;
    }
    EACH(i, 16, 1) weights[i] = rounded_pair(scores[2 * i], scores[2 * i + 1]);
    accumulate(out, weights, passing(step, 1));
    wait_for(out);
  }

  EACH(r, 2, 1) {
    const float sum = row_sum(total[r]), share = sum == 0 ? 0 : (float)a.boost / sum;
    EACH(i, WIDTH / 2, 4) out[i + 2 * r] *= share, out[i + 2 * r + 1] *= share;
    if (threadIdx.x % 4 == 0 && row_of(2 * r) < mine.rows)
      a.log_total[mine.problem * a.queries + mine.first + row_of(2 * r)] = sum == 0 ? 0 : (peak[r] + log2f(sum)) / LOG2_E;
  }
  store(mine.in(a.out), a.out.row, mine.rows, a.value_width, out, OWN);
}

#elif PASS == 1

// A query's log_total in bits, and Σ p dp, which equals Σ g out. Past the last query, they make p zero.
MG_INLINE float2 note_of(const Arguments& a, const Queries& mine, int row) {
  float mean = 0;
  EACH(first, WIDTH, 32) {
    const int column = first + threadIdx.x % 4 * 8;
    if (row >= mine.rows || column >= a.value_width) continue;
    const Pack<T, 8> g = *(const Pack<T, 8>*)(mine.in(a.g) + row * a.g.row + column);
    const Pack<T, 8> out = *(const Pack<T, 8>*)(mine.in(a.out) + row * a.out.row + column);
    EACH(i, 8, 1) mean = fmaf(T_read(g.at[i]), T_read(out.at[i]), mean);
  }
  mean = row_sum(mean);
  if (row >= mine.rows) return {MG_INFINITY, 0};
  const int64_t at = mine.problem * a.queries + mine.first + row;
  return {a.log_total[at] * LOG2_E, a.g_log_total ? mean - a.g_log_total[at] : mean};
}

// dp = g vᵀ; ds = p (dp - mean dp); dq = ds k scale
KERNEL(3) attention_dq(MG_ARGUMENTS(Arguments) a) {
  const Queries mine(a);
  const float bits = a.scale * LOG2_E, boost = a.boost;
  const int64_t key = DROPOUT ? *a.key : 0;
  start_loading(OWN, mine.in(a.q), a.q.row, mine.rows, a.width);
  start_loading(OWN + TILE_BYTES, mine.in(a.g), a.g.row, mine.rows, a.value_width);
  mine.load_keys(a, 0);
  const float2 notes[2] = {note_of(a, mine, row_of(0)), note_of(a, mine, row_of(2))};
  EACH(r, 2, 1) if (threadIdx.x % 4 == 0) a.notes[mine.problem * tiles_of(a.queries) * ROWS + mine.first + row_of(2 * r)] = notes[r];

  float dq[WIDTH / 2] = {};
  for (int step = 0; step < mine.steps; step++) {
    float p[32], dp[32];
    wait_for_tiles();
    multiply_rows(p, OWN, passing(step, 0));
    multiply_rows(dp, OWN + TILE_BYTES, passing(step, 1));
    mine.load_keys(a, step + 1);
    wait_for<1>(p);
    mine.hide(a, step, p);
    EACH(i, 32, 1) p[i] = power_of_two(fmaf(p[i], bits, -notes[i / 2 % 2].x));
    wait_for(dp);
    EACH(i, 32, 1) {
      const bool dropped = is_dropped(a, key, mine.problem, mine.first + row_of(i), step * ROWS + column_of(i));
      p[i] *= (dropped ? 0 : DROPOUT ? dp[i] * boost : dp[i]) - notes[i / 2 % 2].y;
    }
    uint32_t ds[16];
    EACH(i, 16, 1) ds[i] = rounded_pair(p[2 * i], p[2 * i + 1]);
    accumulate(dq, ds, passing(step, 0));
    wait_for(dq);
  }
  EACH(i, WIDTH / 2, 1) dq[i] *= (float)a.scale;
  store(mine.in(a.dq), a.dq.row, mine.rows, a.width, dq, OWN);
}

#else

// The same scores, transposed: a block owns 64 keys, and walks the queries of every head that uses them.
// dv = pᵀ g; dk = dsᵀ q scale
KERNEL(3) attention_dk_dv(MG_ARGUMENTS(Arguments) a) {
  const Place mine(a, a.key_heads, tiles_of(a.keys));
  const int first = mine.rank * ROWS, rows = a.keys - first, group = (int)a.heads / (int)a.key_heads;
  const int tiles = tiles_of(a.queries), first_tile = a.causal ? mine.rank : 0, steps = max(tiles - first_tile, 0) * group;
  const float bits = a.scale * LOG2_E, boost = a.boost;
  const int64_t key = DROPOUT ? *a.key : 0;
  const auto in = [&](const Heads x) { return first_row(x, mine.batch, mine.head) + first * x.row; };
  int next_head = mine.head * group, next_tile = first_tile;
  const auto load_queries = [&](int step) {
    if (step == steps) return;
    const int query = next_tile * ROWS;
    start_loading(passing(step, 0), first_row(a.q, mine.batch, next_head) + query * a.q.row, a.q.row, a.queries - query, a.width);
    start_loading(passing(step, 1), first_row(a.g, mine.batch, next_head) + query * a.g.row, a.g.row, a.queries - query, a.value_width);
    const float2* notes = a.notes + (mine.batch * a.heads + next_head) * tiles * ROWS + query;
    if (threadIdx.x < ROWS / 2) start_copy(NOTES + step % 2 * ROWS * 8 + threadIdx.x * 16, notes + 2 * threadIdx.x, true);
    if (++next_tile == tiles) next_tile = first_tile, next_head++;
  };
  start_loading(OWN, in(a.k), a.k.row, rows, a.width);
  start_loading(OWN + TILE_BYTES, in(a.v), a.v.row, rows, a.value_width);
  int head = next_head, tile = next_tile;
  load_queries(0);

  float dk[WIDTH / 2] = {}, dv[WIDTH / 2] = {};
  for (int step = 0; step < steps; step++) {
    float p[32], dp[32];
    wait_for_tiles();
    multiply_rows(p, OWN, passing(step, 0));
    multiply_rows(dp, OWN + TILE_BYTES, passing(step, 1));
    const int64_t problem = mine.batch * a.heads + head;
    const int query = tile * ROWS;
    head = next_head, tile = next_tile;
    load_queries(step + 1);
    wait_for(p), wait_for(dp);
    if (a.causal && query == first) EACH(i, 32, 1) if (row_of(i) > column_of(i)) p[i] = -MG_INFINITY;

    uint32_t kept[16], ds[16];
    EACH(i, 32, 1) {
      const float2 note = ((const float2*)(shared_memory + NOTES))[step % 2 * ROWS + column_of(i)];
      const bool dropped = is_dropped(a, key, problem, query + column_of(i), first + row_of(i));
      p[i] = power_of_two(fmaf(p[i], bits, -note.x));
      dp[i] = p[i] * ((dropped ? 0 : DROPOUT ? dp[i] * boost : dp[i]) - note.y);
      if (dropped) p[i] = 0;
      if (i % 2) kept[i / 2] = rounded_pair(p[i - 1], p[i]), ds[i / 2] = rounded_pair(dp[i - 1], dp[i]);
    }
    accumulate(dv, kept, passing(step, 1));
    accumulate(dk, ds, passing(step, 0));
    wait_for(dv), wait_for(dk);
  }
  EACH(i, WIDTH / 2, 1) dk[i] *= (float)a.scale, dv[i] *= boost;
  store(in(a.dk), a.dk.row, rows, a.width, dk, OWN);
  store(in(a.dv), a.dv.row, rows, a.value_width, dv, OWN + TILE_BYTES);
}

#endif

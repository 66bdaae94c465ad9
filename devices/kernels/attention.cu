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
#include "attention_mask.cuh"

struct Arguments : Surveyed {
  float2* notes;    // from the dq kernel to the other: each query's log_total in bits and its mean dp, in whole tiles
  int64_t section;  // how many heads run side by side; their keys fit in the L2 cache
  void* pointers[POINTERS];  // the epilogues'
};

// A step may give dq, dk or dv an epilogue, such as RoPE's gradient. The compiler prints it at the end of this file.
// It sees the result as a matrix with a row for each token, and this tile of it in shared memory.
struct Tile {
  int top, left, bottom, place;
  __device__ void wait_until_finished() const {}
};

MG_INLINE const T* in_tile(Tile tile, int row, unsigned column) {
  column -= tile.left;
  return (const T*)(shared_memory + piece_at(tile.place, row - tile.top, column / PIECE)) + column % PIECE;
}

MG_INLINE void epilogue0(const Arguments& a, Tile tile, int finisher);
MG_INLINE void epilogue1(const Arguments& a, Tile tile, int finisher);
MG_INLINE void epilogue2(const Arguments& a, Tile tile, int finisher);

// The bits of UNREAD say which results only their epilogue reads.
template <int RESULT>
MG_INLINE void finish(const Arguments& a, const Heads all, T* to, int rows, int width, const float (&x)[WIDTH / 2], int place) {
  set_down(x, place);
  if (!(UNREAD >> RESULT & 1)) store(to, all.row, rows, width, place);
  const unsigned offset = to - all.at, top = offset / max((unsigned)all.row, 1u);
  const Tile tile = {int(top), int(offset - top * all.row), int(top) + min(rows, ROWS), place};
  if (RESULT == 0) epilogue0(a, tile, threadIdx.x);
  if (RESULT == 1) epilogue1(a, tile, threadIdx.x);
  if (RESULT == 2) epilogue2(a, tile, threadIdx.x);
}

#define KERNEL(BLOCKS) extern "C" __global__ void __launch_bounds__(BLOCK, WIDTH * sizeof(T) > 128 ? 2 : BLOCKS)

// Two tiles that the block keeps, and two pairs that take turns. So do those pairs' notes and the mask's bits.
constexpr int OWN = 0, PASSING = (PASS == 0 ? 1 : 2) * TILE_BYTES, NOTES = PASSING + 4 * TILE_BYTES;
constexpr int BITS = NOTES + (PASS == 2 ? 2 * ROWS * 8 : 0);
MG_INLINE int passing(int turn, int which) { return PASSING + (turn % 2 * 2 + which) * TILE_BYTES; }

constexpr float LOG2_E = 1.44269504f;  // the hardware has powers of two, so scores are counted in bits
MG_INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Has hand-written code filled this query's whole row with -inf? See attention.h.
MG_INLINE bool is_filled(float2 note) { return IS_FLOAT_MASK && note.x == -MG_INFINITY; }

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
  int first, rows;
  int64_t problem;
  const T *k, *v;
  Walk<QUERIES, BITS> walk;
  __device__ Queries(const Arguments& a) : Place(a, a.heads, tiles_of(a.queries)) {
    const int tile = tiles_of(a.queries) - 1 - rank, key_head = head / ((int)a.heads / (int)a.key_heads);
    first = tile * ROWS, rows = a.queries - first, problem = batch * a.heads + head;
    walk = {batch, head, tile, 0, a.causal ? min(tile + 1, tiles_of(a.keys)) : tiles_of(a.keys)};
    k = first_row(a.k, batch, key_head), v = first_row(a.v, batch, key_head);
  }
  __device__ T* in(const Heads x) const { return first_row(x, batch, head) + first * x.row; }
  // Finds the next step, from this tile on, and starts to load it.
  __device__ Step load_keys(const Arguments& a, int turn, int tile) {
    const Step step = walk.step_from(a, tile);
    if ((tile = step.tile) >= walk.end) return step;
    start_loading(passing(turn, 0), k + tile * ROWS * a.k.row, a.k.row, a.keys - tile * ROWS, a.width);
    start_loading(passing(turn, 1), v + tile * ROWS * a.v.row, a.v.row, a.keys - tile * ROWS, a.value_width);
    walk.start_loading_bits(a, turn, step);
    return step;
  }
  __device__ void hide(const Arguments& a, int turn, Step step, float (&scores)[32]) const {
    walk.apply_mask(a, turn, step, scores);
    if (step.tile + 1 < walk.end || !(a.causal || a.keys % ROWS)) return;  // only the last tile meets the diagonal or the edge
    EACH(i, 32, 1) {
      const int last = a.causal ? min(first + row_of(i), (int)a.keys - 1) : a.keys - 1;
      if (step.tile * ROWS + column_of(i) > last) scores[i] = -MG_INFINITY;
    }
  }
};

// Without LONG_POSITIONS, the call has so few scores that 32 bits can count them.
MG_INLINE bool is_dropped(const Arguments& a, int64_t key, int64_t problem, int query, int column) {
  const int64_t position = (problem * a.queries + query) * a.keys + column;
  return DROPOUT && mg_draws_below(key, LONG_POSITIONS ? position : (uint32_t)position, a.dropout);
}

// How far the gradient of a probability is above its row's mean.
MG_INLINE float above_mean(float dp, bool dropped, float boost, float2 note) {
  return DROPOUT ? fmaf(dropped ? 0 : dp, boost, -note.y) : dp - note.y;
}

#if PASS == 0

// The online softmax: each row has the peak of its scores so far, and `total` and `out` relative to that peak.
// When the peak rises, both shrink by the same factor.
KERNEL(4) attention(MG_ARGUMENTS(Arguments) a) {
  mg_await_earlier_kernels();
  Queries mine(a);
  const float bits = a.scale * LOG2_E;
  const int64_t key = DROPOUT ? *a.key : 0;
  start_loading(OWN, mine.in(a.q), a.q.row, mine.rows, a.width);
  Step next = mine.load_keys(a, 0, 0);

  float out[WIDTH / 2] = {}, peak[2] = {-3e38f, -3e38f}, total[2] = {};  // a thread has a part of two rows
  for (int turn = 0; next.tile < mine.walk.end; turn++) {
    const Step step = next;
    float scores[32];
    wait_for_tiles();
    multiply_rows(scores, OWN, passing(turn, 0));
    next = mine.load_keys(a, turn + 1, step.tile + 1);
    wait_for(scores);
    mine.hide(a, turn, step, scores);

    EACH(r, 2, 1) {
      float highest = -MG_INFINITY;
      EACH(i, 32, 4) highest = fmaxf(highest, fmaxf(scores[i + 2 * r], scores[i + 2 * r + 1]));
      highest = fmaxf(peak[r], row_max(highest) * bits);
      const float shrink = power_of_two(peak[r] - highest);
      peak[r] = highest, total[r] *= shrink;
      EACH(i, WIDTH / 2, 4) out[i + 2 * r] *= shrink, out[i + 2 * r + 1] *= shrink;
    }
    Factor weights;
    EACH(i, 32, 1) {
      scores[i] = power_of_two(fmaf(scores[i], bits, -peak[i / 2 % 2]));
      total[i / 2 % 2] += scores[i];
      if (is_dropped(a, key, mine.problem, mine.first + row_of(i), step.tile * ROWS + column_of(i))) scores[i] = 0;
    }
    EACH(i, 32, 2) put_pair(weights, i, scores[i], scores[i + 1]);
    accumulate(out, weights, passing(turn, 1));
    wait_for(out);
  }

  EACH(r, 2, 1) {
    const float sum = row_sum(total[r]), share = sum == 0 ? 0 : (float)a.boost / sum;
    EACH(i, WIDTH / 2, 4) out[i + 2 * r] *= share, out[i + 2 * r + 1] *= share;
    if (threadIdx.x % 4 == 0 && row_of(2 * r) < mine.rows)
      a.log_total[mine.problem * a.queries + mine.first + row_of(2 * r)] = sum == 0 ? 0 : (peak[r] + log2f(sum)) / LOG2_E;
  }
  finish<0>(a, a.out, mine.in(a.out), mine.rows, a.value_width, out, OWN);
}

#elif PASS == 1

// For each of a thread's two queries: its log_total in bits, and Σ p dp, which equals Σ g out. Past the last query, they
// make p zero. No load here waits for a branch or for another, since a block has only a few steps to hide that behind.
MG_INLINE void find_notes(const Arguments& a, const Queries& mine, float2 (&notes)[2]) {
  EACH(r, 2, 1) {
    const int row = min(row_of(2 * r), mine.rows - 1);
    const int64_t at = mine.problem * a.queries + mine.first + row;
    notes[r] = {a.log_total[at] * LOG2_E, a.g_log_total && threadIdx.x % 4 == 0 ? -a.g_log_total[at] : 0};
    EACH(first, WIDTH, 4 * PIECE) {
      const int wanted = first + threadIdx.x % 4 * PIECE, column = min(wanted, (int)a.value_width - PIECE);
      const Pack<T, PIECE> g = *(const Pack<T, PIECE>*)(mine.in(a.g) + row * a.g.row + column);
      const Pack<T, PIECE> out = *(const Pack<T, PIECE>*)(mine.in(a.out) + row * a.out.row + column);
      float sum = 0;
      EACH(i, PIECE, 1) sum = fmaf(T_read(g.at[i]), T_read(out.at[i]), sum);
      notes[r].y = fmaf(sum, column == wanted, notes[r].y);
    }
  }
  EACH(r, 2, 1) {
    notes[r].y = row_sum(notes[r].y);
    if (row_of(2 * r) >= mine.rows) notes[r] = {MG_INFINITY, 0};
  }
}

// The gradient of a learned bias. The tiles that no block walks have been zeroed.
MG_INLINE void store_d_scores(const Arguments& a, const Queries& mine, int tile, const float (&ds)[32]) {
  float* to = a.d_scores + (mine.problem * a.queries + mine.first) * a.keys + tile * ROWS;
  const int columns = a.keys - tile * ROWS;
  EACH(i, 32, 2) {
    if (row_of(i) >= mine.rows || column_of(i) >= columns) continue;
    float* pair = to + row_of(i) * a.keys + column_of(i);
    if (a.keys % 2 == 0) {
      *(float2*)pair = {ds[i], ds[i + 1]};
    } else {
      pair[0] = ds[i];
      if (column_of(i + 1) < columns) pair[1] = ds[i + 1];
    }
  }
}

// dp = g vᵀ; ds = p (dp - mean dp); dq = ds k scale
KERNEL(3) attention_dq(MG_ARGUMENTS(Arguments) a) {
  mg_await_earlier_kernels();
  Queries mine(a);
  const float bits = a.scale * LOG2_E, boost = a.boost;
  const int64_t key = DROPOUT ? *a.key : 0;
  start_loading(OWN, mine.in(a.q), a.q.row, mine.rows, a.width);
  start_loading(OWN + TILE_BYTES, mine.in(a.g), a.g.row, mine.rows, a.value_width);
  Step next = mine.load_keys(a, 0, 0);
  float2 notes[2];
  find_notes(a, mine, notes);
  EACH(r, 2, 1) if (threadIdx.x % 4 == 0) a.notes[mine.problem * tiles_of(a.queries) * ROWS + mine.first + row_of(2 * r)] = notes[r];

  float dq[WIDTH / 2] = {};
  for (int turn = 0; next.tile < mine.walk.end; turn++) {
    const Step step = next;
    float p[32], dp[32];
    wait_for_tiles();
    multiply_rows(p, OWN, passing(turn, 0));
    multiply_rows(dp, OWN + TILE_BYTES, passing(turn, 1));
    next = mine.load_keys(a, turn + 1, step.tile + 1);
    wait_for<1>(p);
    mine.hide(a, turn, step, p);
    EACH(i, 32, 1) p[i] = power_of_two(fmaf(p[i], bits, -notes[i / 2 % 2].x));
    wait_for(dp);
    EACH(i, 32, 1) {
      const bool dropped = is_dropped(a, key, mine.problem, mine.first + row_of(i), step.tile * ROWS + column_of(i));
      p[i] *= above_mean(dp[i], dropped, boost, notes[i / 2 % 2]);
    }
    if (MASK_GRAD) store_d_scores(a, mine, step.tile, p);
    Factor ds;
    EACH(i, 32, 2) put_pair(ds, i, p[i], p[i + 1]);
    accumulate(dq, ds, passing(turn, 0));
    wait_for(dq);
  }
  EACH(i, WIDTH / 2, 1) dq[i] = is_filled(notes[i / 2 % 2]) ? 0 : dq[i] * (float)a.scale;
  finish<0>(a, a.dq, mine.in(a.dq), mine.rows, a.width, dq, OWN);
}

#else

// The same scores, transposed: a block owns 64 keys, and walks the queries of every head that uses them.
// dv = pᵀ g; dk = dsᵀ q scale
KERNEL(3) attention_dk_dv(MG_ARGUMENTS(Arguments) a) {
  mg_await_earlier_kernels();
  const Place mine(a, a.key_heads, tiles_of(a.keys));
  const int first = mine.rank * ROWS, rows = a.keys - first, group = (int)a.heads / (int)a.key_heads;
  const int tiles = tiles_of(a.queries);
  const float bits = a.scale * LOG2_E, boost = a.boost;
  const int64_t key = DROPOUT ? *a.key : 0;
  const auto in = [&](const Heads x) { return first_row(x, mine.batch, mine.head) + first * x.row; };
  Walk<KEYS, BITS> ahead = {mine.batch, mine.head * group, mine.rank, a.causal ? mine.rank : 0, tiles};
  const auto load_queries = [&](int turn, int tile) {  // like load_keys, but it goes on into the next head
    Step step;
    for (; (step = ahead.step_from(a, tile)).tile >= tiles; ahead.head++, tile = ahead.start)
      if (ahead.head + 1 == (mine.head + 1) * group) return step;
    const int query = step.tile * ROWS;
    start_loading(passing(turn, 0), first_row(a.q, mine.batch, ahead.head) + query * a.q.row, a.q.row, a.queries - query, a.width);
    start_loading(passing(turn, 1), first_row(a.g, mine.batch, ahead.head) + query * a.g.row, a.g.row, a.queries - query, a.value_width);
    const float2* notes = a.notes + (mine.batch * a.heads + ahead.head) * tiles * ROWS + query;
    if (threadIdx.x < ROWS / 2) start_copy(NOTES + turn % 2 * ROWS * 8 + threadIdx.x * 16, notes + 2 * threadIdx.x, true);
    ahead.start_loading_bits(a, turn, step);
    return step;
  };
  start_loading(OWN, in(a.k), a.k.row, rows, a.width);
  start_loading(OWN + TILE_BYTES, in(a.v), a.v.row, rows, a.value_width);
  Step next = load_queries(0, ahead.start);

  float dk[WIDTH / 2] = {}, dv[WIDTH / 2] = {};
  for (int turn = 0; next.tile < tiles; turn++) {
    const Step step = next;
    const auto walk = ahead;
    const int query = step.tile * ROWS;
    const int64_t problem = mine.batch * a.heads + walk.head;
    float p[32], dp[32];
    wait_for_tiles();
    multiply_rows(p, OWN, passing(turn, 0));
    multiply_rows(dp, OWN + TILE_BYTES, passing(turn, 1));
    next = load_queries(turn + 1, step.tile + 1);
    wait_for(p), wait_for(dp);
    walk.apply_mask(a, turn, step, p);
    if (a.causal && query == first) EACH(i, 32, 1) if (row_of(i) > column_of(i)) p[i] = -MG_INFINITY;

    Factor kept, ds;
    EACH(i, 32, 1) {
      const float2 note = ((const float2*)(shared_memory + NOTES))[turn % 2 * ROWS + column_of(i)];
      const bool dropped = is_dropped(a, key, problem, query + column_of(i), first + row_of(i));
      p[i] = power_of_two(fmaf(p[i], bits, -note.x));
      dp[i] = is_filled(note) ? 0 : p[i] * above_mean(dp[i], dropped, boost, note);
      if (dropped) p[i] = 0;
      if (i % 2) put_pair(kept, i - 1, p[i - 1], p[i]), put_pair(ds, i - 1, dp[i - 1], dp[i]);
    }
    accumulate(dv, kept, passing(turn, 1));
    accumulate(dk, ds, passing(turn, 0));
    wait_for(dv), wait_for(dk);
  }
  EACH(i, WIDTH / 2, 1) dk[i] *= (float)a.scale, dv[i] *= boost;
  finish<1>(a, a.dk, in(a.dk), rows, a.width, dk, OWN);
  finish<2>(a, a.dv, in(a.dv), rows, a.value_width, dv, OWN + TILE_BYTES);
}

#endif

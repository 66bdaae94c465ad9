// The mask of attention.cu. MASK is its kind, and M the type of its elements. With MASK_PAIRS, two
// neighbours in a row can be read at once.
//
// One mask usually serves many heads, so a *survey* reads it once, before they start. A tile that it finds HIDDEN is
// never loaded, and a CLEAR one is computed as if there were no mask. For a PARTIAL one it keeps a bit for each score,
// which is enough for a float mask of 0 and -inf too. Only a BIASED tile, as in ALiBi, is read again from the mask.
//
// The survey is one launch, because a second would cost as much again. So the blocks that look at tiles do not know the
// shifts, which others are finding meanwhile. Both leave flags, and `kind_of` puts them together.

enum { HIDDEN, CLEAR, PARTIAL, BIASED };
enum { SHOWS = 1, HIDES = 2, ADDS = 4, HAS_FINITE = 8 };  // a tile's flags; each says that some element does so
enum { SHIFTED = 1, SUNK = 2 };                           // those of some queries: a shift is not 0; one is below -FAR
enum { QUERIES, KEYS };                                   // the side of which a block owns a tile; it walks the other

constexpr bool IS_FLOAT_MASK = MASK > BOOL_MASK;
constexpr float FAR = 1 << 26;  // a score that lies this far below its row's shift is hidden
constexpr int RUN = 16;         // a thread of the survey reads this many neighbours in a row
constexpr int RUNS = ROWS * ROWS / RUN;

// The mask's own batches and heads are its *problems*. Each count is 1 along an axis where the mask is broadcast.
struct Surveyed : Attention {
  int64_t mask_batches, mask_heads, query_tiles, key_tiles;
  uint8_t* tile_flags;   // [problems, query_tiles, key_tiles]
  uint16_t* bits;        // for each of those, [runs in a row, ROWS]; a bit is set where the key is visible
  float* shifts;         // [problems, queries in whole tiles]
  uint8_t* shift_flags;  // one for every eight of those
};

MG_INLINE int mask_problem(const Surveyed& a, int batch, int head) {
  return min(batch, (int)a.mask_batches - 1) * (int)a.mask_heads + min(head, (int)a.mask_heads - 1);
}

MG_INLINE const M* mask_at(const Surveyed& a, int batch, int head, int query, int key) {
  return (const M*)a.mask.at + batch * a.mask.batch + head * a.mask.head + query * a.mask.row + key * a.mask.column;
}

#if MASK && PASS < 2  // the dq kernel's survey also serves the kernel for dk and dv

// Past an edge, the last row or key is read again. That changes no flag and no shift.
MG_INLINE Pack<M, RUN> read_run(const Surveyed& a, int problem, int query, int key) {
  const M* row = mask_at(a, problem / (int)a.mask_heads, problem % (int)a.mask_heads, min(query, (int)a.queries - 1), 0);
  if (a.mask.column == 1 && key + RUN <= a.keys && (uint64_t)row % 16 == 0) return *(const Pack<M, RUN>*)(row + key);
  Pack<M, RUN> run;
  EACH(i, RUN, 1) run.at[i] = row[min(key + i, (int)a.keys - 1) * a.mask.column];
  return run;
}

// Each of these two returns the flags that this thread has found.
MG_INLINE int survey_tile(const Surveyed& a, int tile) {
  const int line = tile / (int)a.key_tiles, key_tile = tile % (int)a.key_tiles, query_tile = line % (int)a.query_tiles;
  if (a.causal && a.mask.row && key_tile > query_tile) return 0;  // no block walks there
  const int row = threadIdx.x / (ROWS / RUN), place = threadIdx.x % (ROWS / RUN);
  const Pack<M, RUN> run = read_run(a, line / (int)a.query_tiles, query_tile * ROWS + row, key_tile * ROWS + place * RUN);
  int bits = 0, flags = 0;
  EACH(i, RUN, 1) {
    const float x = M_read(run.at[i]);
    const bool is_visible = IS_FLOAT_MASK ? !(x < -2 * FAR) : run.at[i] != 0;  // unless its row is SUNK
    bits |= is_visible << i;
    if (IS_FLOAT_MASK) flags |= (is_visible && x != 0 ? ADDS : 0) | (x > -MG_INFINITY ? HAS_FINITE : 0);
  }
  a.bits[(int64_t)tile * RUNS + place * ROWS + row] = bits;
  return flags | (bits ? SHOWS : 0) | (bits + 1 < 1 << RUN ? HIDES : 0);
}

// A warp finds the shift of one row.
MG_INLINE int survey_row(const Surveyed& a, int64_t row) {
  const int rows = tiles_of(a.queries) * ROWS, query = row % rows;
  const int keys = query >= a.queries ? 0 : a.causal ? min(query + 1, (int)a.keys) : a.keys;
  float shift = -MG_INFINITY;
  for (int key = threadIdx.x % 32 * RUN; key < keys; key += 32 * RUN) {
    const Pack<M, RUN> run = read_run(a, row / rows, query, key);
    EACH(i, RUN, 1) {
      const float x = M_read(run.at[i]);
      shift = fmaxf(shift, key + i < keys && x < MG_INFINITY ? x : shift);
    }
  }
  for (int distance = 16; distance; distance /= 2) shift = fmaxf(shift, mg_exchange(shift, distance));
  if (shift == -MG_INFINITY) shift = 0;
  if (threadIdx.x % 32 == 0) a.shifts[row] = shift;
  return (shift != 0 ? SHIFTED : 0) | (shift < -FAR ? SUNK : 0);
}

// A block has RUNS threads. There is one for each tile, and after those, for a float mask, one for every eight rows.
MG_KERNEL attention_survey(MG_ARGUMENTS(Surveyed) a) {
  __shared__ int of_warps[RUNS / 32];
  const int group = blockIdx.x - a.mask_batches * a.mask_heads * a.query_tiles * a.key_tiles;
  const bool has_rows = IS_FLOAT_MASK && group >= 0;
  int flags = __reduce_or_sync(~0u, has_rows ? survey_row(a, 8ll * group + threadIdx.x / 32) : survey_tile(a, blockIdx.x));
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = flags;
  __syncthreads();
  EACH(warp, RUNS / 32, 1) flags |= of_warps[warp];
  if (threadIdx.x == 0) (has_rows ? a.shift_flags[group] : a.tile_flags[blockIdx.x]) = flags;
}

#endif

struct Step {
  int tile, kind;
};

// The tiles that a block meets in one head, from `start` up to `end`. BITS is the place of two tiles' bits.
template <int SIDE, int BITS>
struct Walk {
  int batch, head, own, start, end;
  int kind;  // a warp looks at 32 tiles at once, and each thread keeps the kind of one

  __device__ int place_of(const Surveyed& a, int tile) const {
    const int query_tile = min(SIDE == QUERIES ? own : tile, (int)a.query_tiles - 1);
    const int key_tile = min(SIDE == QUERIES ? tile : own, (int)a.key_tiles - 1);
    return (mask_problem(a, batch, head) * (int)a.query_tiles + query_tile) * (int)a.key_tiles + key_tile;
  }

  // The place in `shifts` of the first query that this step has.
  __device__ int64_t first_shift(const Surveyed& a, int tile) const {
    return (int64_t)(mask_problem(a, batch, head) * tiles_of(a.queries) + (SIDE == QUERIES ? own : tile)) * ROWS;
  }

  __device__ int kind_of(const Surveyed& a, int tile) const {
    const int flags = a.tile_flags[place_of(a, tile)];
    const uint64_t rows = IS_FLOAT_MASK ? *(const uint64_t*)(a.shift_flags + first_shift(a, tile) / 8) : 0;
    if (!(flags & (rows & SUNK * 0x0101010101010101 ? SHOWS | HAS_FINITE : SHOWS))) return HIDDEN;
    return rows || flags & ADDS ? BIASED : flags & HIDES ? PARTIAL : CLEAR;
  }

  // The first tile from this one on that is not hidden. If there is none, it is `end` or a later one.
  __device__ Step step_from(const Surveyed& a, int tile) {
    if (MASK == NO_MASK) return {tile, CLEAR};
    for (; tile < end; tile = (tile | 31) + 1) {
      const int mine = (tile & ~31) + threadIdx.x % 32;
      if (tile == start || tile % 32 == 0) kind = mine < end ? kind_of(a, mine) : HIDDEN;
      const uint32_t first = __reduce_min_sync(~0u, mine < tile || kind == HIDDEN ? ~0u : 4 * mine + kind);
      if (first != ~0u) return {(int)(first / 4), (int)(first % 4)};
    }
    return {end, HIDDEN};
  }

  __device__ void start_loading_bits(const Surveyed& a, int turn, Step step) const {
    if (step.kind != PARTIAL || threadIdx.x >= RUNS / 8) return;
    start_copy(BITS + 2 * (turn % 2 * RUNS + 8 * threadIdx.x), a.bits + (int64_t)place_of(a, step.tile) * RUNS + 8 * threadIdx.x, true);
  }

  // The scores come and go without their scale, as they do where there is no mask.
  __device__ void apply_mask(const Surveyed& a, int turn, Step step, float (&scores)[32]) const {
    if (step.kind == PARTIAL) {
      const uint16_t* bits = (const uint16_t*)(shared_memory + BITS) + turn % 2 * RUNS;
      EACH(i, 32, 1) {
        const int is_visible = SIDE == QUERIES ? bits[i / 8 * ROWS + row_of(i)] >> column_of(0) & 1 << across(i) % RUN
                                               : bits[threadIdx.x / 32 * ROWS + column_of(i)] >> threadIdx.x % 32 / 4 & 1 << down(i);
        if (!is_visible) scores[i] = -MG_INFINITY;
      }
    } else if (IS_FLOAT_MASK && step.kind == BIASED) {
      add_biases(a, step.tile, scores);
    }
  }

  __device__ void add_biases(const Surveyed& a, int tile, float (&scores)[32]) const {
    const int rows = SIDE == QUERIES ? a.queries : a.keys, column = tile * ROWS + column_of(0);
    const int columns_left = (SIDE == QUERIES ? a.keys : a.queries) - column;
    constexpr int AT_ONCE = SIDE == QUERIES && MASK_PAIRS ? 2 : 1;
    const int64_t stride = AT_ONCE == 2 ? 1 : SIDE == QUERIES ? a.mask.column : a.mask.row;
    const float* shifts = a.shifts + first_shift(a, tile);
    const float scale = a.scale, unscale = __fdividef(1, scale);
    EACH(r, 4, 2) {
      const int row = min(own * ROWS + row_of(r), rows - 1);
      const M* from = SIDE == QUERIES ? mask_at(a, batch, head, row, column) : mask_at(a, batch, head, column, row);
      Pack<M, AT_ONCE> biases;
      EACH(j, 32, 4) EACH(k, 2, 1) {
        const int i = j + r + k;
        if (k % AT_ONCE == 0) biases = across(i) < columns_left ? *(const Pack<M, AT_ONCE>*)from : Pack<M, AT_ONCE>{};
        from += k ? 7 * stride : stride;
        const float bias = M_read(biases.at[k % AT_ONCE]), shift = shifts[SIDE == QUERIES ? row_of(i) : column_of(i)];
        const float score = scores[i] * scale + bias - shift;
        scores[i] = score < -FAR || bias == -MG_INFINITY ? -MG_INFINITY : score * unscale;  // which hides a NaN too
      }
    }
    if (SIDE == KEYS && (tile + 1) * ROWS > a.queries)  // the queries that pad a tile must not see such a key either
      EACH(i, 32, 1) if (across(i) >= columns_left) scores[i] = -MG_INFINITY;
  }
};

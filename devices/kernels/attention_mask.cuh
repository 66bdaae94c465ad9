// The mask of attention.cu. MASK is its kind, and M the type of its elements.
//
// One mask usually serves many heads, so a *survey* reads it once, before they start. It finds the tiles that are
// wholly hidden, which are then never loaded, and keeps a bit for each score of the others. A thread holds 32 scores
// of a tile, so one word tells it all, for a bool mask and for one of 0 and -inf alike. Only a tile that adds
// something to its scores, as ALiBi does, is read again from the mask itself.
//
// A block either owns a tile of queries and walks along the keys, or the other way round. These are the two *sides*,
// and each finds the survey in its own order.

enum { QUERIES, KEYS };
enum { HIDDEN, UNBIASED, BIASED };  // the kinds of tile

constexpr bool IS_FLOAT_MASK = MASK > BOOL_MASK;
constexpr float FAR = 1 << 26;  // a score that lies this far below its row's shift is hidden

struct Surveyed : Attention {
  int64_t mask_batches, mask_heads, mask_tiles[2];  // each is 1 if the mask is broadcast along that axis
  float* shifts;                                    // [mask_batches, mask_heads, queries in whole tiles]
  uint8_t* kinds;                                   // [side, mask_batches, mask_heads, own tiles, passing tiles]
  uint32_t* words;                                  // like kinds, with a word for each of a block's threads
};

MG_INLINE int mask_problem(const Surveyed& a, int batch, int head) {
  return min(batch, (int)a.mask_batches - 1) * (int)a.mask_heads + min(head, (int)a.mask_heads - 1);
}

MG_INLINE const M* mask_at(const Surveyed& a, int batch, int head, int query, int key) {
  return (const M*)a.mask.at + batch * a.mask.batch + head * a.mask.head + query * a.mask.row + key * a.mask.column;
}

MG_INLINE float* shifts_of(const Surveyed& a, int problem) { return a.shifts + (int64_t)problem * tiles_of(a.queries) * ROWS; }

// A tile's place in `kinds`.
MG_INLINE int surveyed_at(const Surveyed& a, int side, int problem, int own, int passing) {
  const int owned = a.mask_tiles[side], passed = a.mask_tiles[1 - side], problems = a.mask_batches * a.mask_heads;
  return ((side * problems + problem) * owned + min(own, owned - 1)) * passed + min(passing, passed - 1);
}

#if MASK && PASS < 2  // the dq kernel's survey also serves the kernel for dk and dv

// A warp finds one row's shift.
MG_KERNEL attention_shifts(MG_ARGUMENTS(Surveyed) a) {
  const int rows = tiles_of(a.queries) * ROWS, problem = mg_thread() / 32 / rows, query = mg_thread() / 32 % rows;
  const M* row = mask_at(a, problem / (int)a.mask_heads, problem % (int)a.mask_heads, min(query, (int)a.queries - 1), 0);
  const int keys = a.causal ? min(query + 1, (int)a.keys) : a.keys;
  float shift = -MG_INFINITY;
#pragma unroll 8
  for (int key = threadIdx.x % 32; key < keys; key += 32) {
    const float x = M_read(row[key * a.mask.column]);
    if (x < MG_INFINITY) shift = fmaxf(shift, x);
  }
  for (int distance = 16; distance; distance /= 2) shift = fmaxf(shift, mg_exchange(shift, distance));
  if (threadIdx.x % 32 == 0) shifts_of(a, problem)[query] = shift == -MG_INFINITY ? 0 : shift;
}

// A block surveys one tile. The first BLOCK threads write the words for one side, and the rest those for the other.
MG_KERNEL attention_survey(MG_ARGUMENTS(Surveyed) a) {
  __shared__ bool is_visible[ROWS][ROWS + 4];
  const int query_tiles = a.mask_tiles[QUERIES], key_tiles = a.mask_tiles[KEYS], line = blockIdx.x / key_tiles;
  const int tiles[2] = {line % query_tiles, (int)blockIdx.x % key_tiles}, problem = line / query_tiles;
  if (a.causal && a.mask.row && tiles[KEYS] > tiles[QUERIES]) return;  // no block walks there

  constexpr int STEP = 2 * BLOCK / ROWS;
  const int first = tiles[QUERIES] * ROWS + threadIdx.x / ROWS, key = tiles[KEYS] * ROWS + threadIdx.x % ROWS;
  const int last = tiles_of(a.queries) * ROWS - 1;
  const M* from = mask_at(a, problem / (int)a.mask_heads, problem % (int)a.mask_heads, 0, min(key, (int)a.keys - 1));
  const float* shifts = shifts_of(a, problem);
  // apply_mask reads the visible elements of a float mask, so those must exist. A broadcast axis has no edge.
  const int existing = a.mask.column && key >= a.keys ? 0 : a.mask.row ? a.queries - first : ROWS;
  bool shows = false, adds = false;
  EACH(i, ROWS, STEP) {
    const M element = from[min(first + i, (int)a.queries - 1) * a.mask.row];  // past an edge, the last one again
    bool visible = element != 0;
    if (IS_FLOAT_MASK) {
      // Queries that share one row differ in their shifts only under `causal`. Then the first query that sees this key
      // has the lowest, and the last query the highest.
      const float lowest = shifts[a.mask.row ? first + i : min(key, last)], highest = shifts[a.mask.row ? first + i : last];
      const float x = M_read(element);
      visible = (i < existing) & !(x - lowest < -FAR);
      adds |= visible & ((x != 0) | (highest != 0));
    }
    is_visible[threadIdx.x / ROWS + i][threadIdx.x % ROWS] = visible, shows |= visible;
  }
  const int kind = !__syncthreads_or(shows) ? HIDDEN : IS_FLOAT_MASK && __syncthreads_or(adds) ? BIASED : UNBIASED;

  const int side = threadIdx.x / BLOCK;
  if (side == KEYS && PASS == 0) return;
  const int64_t at = side == QUERIES ? surveyed_at(a, QUERIES, problem, tiles[QUERIES], tiles[KEYS])
                                     : surveyed_at(a, KEYS, problem, tiles[KEYS], tiles[QUERIES]);
  if (threadIdx.x % BLOCK == 0) a.kinds[at] = kind;
  if (kind == HIDDEN) return;
  uint32_t word = 0;
  if (side == QUERIES) EACH(i, 32, 1) word |= (uint32_t)is_visible[row_of(i)][column_of(i)] << i;
  else EACH(i, 32, 1) word |= (uint32_t)is_visible[column_of(i)][row_of(i) - ROWS] << i;
  a.words[at * BLOCK + threadIdx.x % BLOCK] = word;
}

#endif

// A passing tile, as one thread sees it.
struct Step {
  int tile;
  uint32_t visible;  // bit i is for score i
  bool is_biased;
};

// The first passing tile from `tile` on that is not hidden. If there is none before `end`, it is `end` or a later one.
MG_INLINE Step first_step(const Surveyed& a, int side, int batch, int head, int own, int tile, int end) {
  if (MASK == NO_MASK) return {tile};
  const auto at = [&](int passing) { return surveyed_at(a, side, mask_problem(a, batch, head), own, passing); };
  for (; tile < end; tile += 32) {  // a warp looks at 32 tiles at once
    const int mine = tile + threadIdx.x % 32, kind = mine < end ? a.kinds[at(mine)] : HIDDEN;
    const uint32_t first = __reduce_min_sync(~0u, kind == HIDDEN ? ~0u : 4 * mine + kind);
    if (first != ~0u) return {(int)(first / 4), a.words[(int64_t)at(first / 4) * BLOCK + threadIdx.x], first % 4 == BIASED};
  }
  return {end};
}

// The scores come and go without their scale, as they do where there is no mask.
MG_INLINE void apply_mask(const Surveyed& a, int side, int batch, int head, int own, Step step, float (&scores)[32]) {
  if (MASK == NO_MASK) return;
  if (IS_FLOAT_MASK && step.is_biased) {
    const int row = own * ROWS + row_of(0), column = step.tile * ROWS + column_of(0);
    const int query = side == QUERIES ? row : column, key = side == QUERIES ? column : row;
    const int64_t down = side == QUERIES ? a.mask.row : a.mask.column, across = side == QUERIES ? a.mask.column : a.mask.row;
    const M* from = mask_at(a, batch, head, query, key);
    const float* shifts = shifts_of(a, mask_problem(a, batch, head)) + query;
    const float scale = a.scale, unscale = 1 / scale;
    EACH(i, 32, 1) {
      const M bias = step.visible >> i & 1 ? from[(i & 2) * 4 * down + i % 2 * across] : 0;
      if (i % 4 == 3) from += 8 * across;
      const float shift = shifts[side == QUERIES ? (i & 2) * 4 : i / 4 * 8 + i % 2];
      const float score = scores[i] * scale + (float)M_read(bias) - shift;
      scores[i] = score < -FAR ? -MG_INFINITY : score * unscale;
    }
  }
  if (__any_sync(~0u, step.visible != ~0u)) EACH(i, 32, 1) if (!(step.visible >> i & 1)) scores[i] = -MG_INFINITY;
}

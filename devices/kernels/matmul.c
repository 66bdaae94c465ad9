// The products of matmul.h in float32 and float64.
//
// A thread works through its rectangle of c in blocks, each of which stays in one level of the memory:
//   L2          a block of a, a slab of K deep
//   L1 and L2   a panel of b, as deep and NR wide, copied so that it is read in order
//   registers   a tile of c, MR x NR

#define ROW_UNIT 1
#define COLUMN_UNIT LANES
#define BAND 48
#include "matmul.h"

enum {
  MR = 6,
  NR = MAX_VECTORS * LANES,
  SLAB = 384,
  THIN_SLAB = 128,                 // for a transposed a, which takes a cache line for each step
  BLOCK = 384 * 1024 / sizeof(T),  // elements
  ROUND = 22,                      // steps between requests for memory; MR rounds fit in a thin slab
};

// ---- Tiles ----

// Memory that will be needed soon. Tiles ask for a little of it as they go, so that it arrives behind their arithmetic.
typedef struct {
  Matrix x;
  int64_t rows, columns, done;
} Wanted;

static Wanted wanted(Matrix x, int64_t rows, int64_t columns) {
  return x.column == 1 ? (Wanted){x, rows, columns, 0} : (Wanted){transposed(x), x.row == 1 ? columns : 0, rows, 0};
}

MG_INLINE void fetch_row(const T* row, int vectors) {
  UNROLLED for (int j = 0; j < vectors * LANES; j += LINE) __builtin_prefetch(row + j);
}

MG_INLINE void fetch_some(Wanted* w) {
  if (w->rows <= 0) return;
  UNROLLED for (int line = 0; line < 4; line++) __builtin_prefetch(w->x.at + w->done + line * LINE, 0, 2);
  if ((w->done += 4 * LINE) >= w->columns) w->done = 0, w->x.at += w->x.row, w->rows--;
}

// Once all of `w` has been asked for, go on to what the epilogue will use.
MG_INLINE void want_more(Wanted* w, Band* band) {
  if (w->rows > 0 || !band || !band->soon->at) return;
  const Rows x = *band->soon++;
  const Matrix stretch = {(const T*)(x.at + band->top * x.row_bytes), 0, 1};
  *w = wanted(stretch, 1, (band->bottom - band->top) * x.row_bytes / sizeof(T));
}

// No tile hangs over the edge of c. The last one moves up, and leaves out the rows that are `done`; its last vector
// moves left, and computes some columns a second time.
typedef struct {
  Matrix a, terms[2];  // the terms are added to the product: earlier slabs' sums, and the addend
  const T* panel;
  T* c;
  int64_t c_row, depth, term_count, done, last_vector;
  Wanted next_a, next_b;
} Tile;

MG_INLINE void tile(int vectors, Tile* t) {
  Vector sum[MR][MAX_VECTORS];
  EACH_SUM(i, MR, v, vectors) sum[i][v] = (Vector){0};
  Matrix a = t->a;
  const T* b = t->panel;
  // Only add_outer_product computes; the rest of the loop asks for memory early. `ahead` runs through the next tile's
  // rows of a, or, if a is transposed, a few steps before this one's.
  const T* ahead = a.column == 1 ? a.at + MR * a.row : a.at + 6 * a.column + MR - 1;
  const int64_t stride = a.column == 1 ? MR : a.column;
  int64_t round = 0;
  do {
    if (round < MR) fetch_row(t->c + round * t->c_row, vectors);
    if (round < MR && t->term_count) fetch_row(from(t->terms[t->term_count - 1], round, 0).at, vectors);
    fetch_some(&t->next_a), fetch_some(&t->next_b);
    const T* end = t->panel + mg_min(++round * ROUND, t->depth) * vectors * LANES;
#pragma GCC unroll 2
    do {
      __builtin_prefetch(ahead);
      if (VECTOR_BYTES == 64) fetch_row(b + 4 * vectors * LANES, vectors);  // a wide panel does not fit in L1
      add_outer_product(MR, vectors, sum, a, b);
      a.at += a.column, ahead += stride;
    } while ((b += vectors * LANES) < end);
  } while (round * ROUND < t->depth);

  const int64_t last = t->last_vector, c_row = t->c_row, done = t->done;
  for (const Matrix* term = t->terms; term < t->terms + t->term_count; term++)
    EACH_SUM(i, MR, v, vectors) sum[i][v] += VECTOR(term->at + i * term->row + (v + 1 < vectors ? v * LANES : last));
  T* c = t->c;
  UNROLLED for (int i = 0; i < MR; i++, c += c_row)
    UNROLLED for (int v = 0; v < vectors; v++)
      if (i >= done) VECTOR(c + (v + 1 < vectors ? v * LANES : last)) = sum[i][v];
}

// A function for each width, so that the compiler gives its sums the registers.
#define TILE(vectors) static void tile_##vectors(Tile* t) { if (vectors <= MAX_VECTORS) tile(vectors, t); }
TILE(1) TILE(2) TILE(3) TILE(4)
static void (*const tiles[])(Tile*) = {0, tile_1, tile_2, tile_3, tile_4};

// Where c has less than MR rows or LANES columns, a whole tile is computed elsewhere.
static void small_tile(Tile* t, int64_t rows, int64_t columns) {
  T whole[MR * NR];
  Tile aside = {.a = t->a, .panel = t->panel, .c = whole, .c_row = NR, .depth = t->depth, .next_b = t->next_b};
  aside.last_vector = t->last_vector;
  tiles[mg_ceil_divide(columns, LANES)](&aside);
  t->next_b = aside.next_b;
  for (int64_t i = t->done; i < rows; i++)
    for (int64_t j = 0; j < columns; j++) {
      T sum = whole[i * NR + j];
      for (int n = 0; n < t->term_count; n++) sum += t->terms[n].at[i * t->terms[n].row + j];
      t->c[i * t->c_row + j] = sum;
    }
}

// ---- Panels and blocks ----

// A strip of tiles down c, from one panel of b.
static void sweep(Tile* t, Product p, bool adds_to_c, T* panel, bool packs, Band* band) {
  const int64_t vectors = mg_ceil_divide(p.n, LANES), width = vectors * LANES;
  t->panel = panel, t->depth = p.k, t->c_row = p.c_row, t->last_vector = p.n < LANES ? 0 : p.n - LANES;
  if (packs) {
    if (p.n < LANES) memset(panel, 0, p.k * LANES * sizeof(T));
    copy(p.b, p.k, p.n < width ? width - LANES : width, panel, width);
    if (p.n < width) copy(from(p.b, 0, t->last_vector), p.k, mg_min(p.n, LANES), panel + width - LANES, width);
  }
  for (int64_t i = 0; i < p.m; i += MR) {
    want_more(&t->next_a, band), want_more(&t->next_b, band);
    const int64_t top = p.m < MR ? 0 : mg_min(i, p.m - MR);
    t->a = from(p.a, top, 0), t->c = p.c + top * p.c_row, t->done = i - top, t->term_count = 0;
    if (adds_to_c) t->terms[t->term_count++] = (Matrix){t->c, p.c_row, 1};
    if (p.addend.at) t->terms[t->term_count++] = from(p.addend, top, 0);
    if (p.m < MR || p.n < LANES) small_tile(t, mg_min(MR, p.m), p.n);
    else tiles[vectors](t);
  }
}

// One block of a, times all of b. If `gathered` is not needed for a, it keeps b's panels from one band to the next.
static void multiply_block(Product p, int64_t slab, bool gathers, Band* band) {
  static _Thread_local T gathered[BLOCK] ALIGNED, panel[SLAB * NR] ALIGNED;
  const int64_t panels = mg_ceil_divide(p.n, NR), width = mg_ceil_divide(p.n, LANES) * LANES;
  const bool keeps = band && !gathers && p.m >= MR && p.k * width <= BLOCK, packs = !keeps || band->is_first;
  Tile t = {0};
  for (int64_t k = 0; k < p.k; k += slab) {
    Product layer = p;
    layer.a = from(p.a, 0, k), layer.b = from(p.b, k, 0), layer.k = mg_min(slab, p.k - k);
    const int64_t next_depth = mg_min(slab, p.k - k - layer.k);
    if (next_depth) layer.addend.at = 0;
    if (gathers || p.m < MR) {
      if (p.m < MR) memset(gathered, 0, MR * slab * sizeof(T));
      copy(layer.a, p.m, layer.k, gathered, slab);
      layer.a = (Matrix){gathered, slab, 1};
    }
    for (int64_t i = 0; i < panels; i++) {
      const int64_t left = cut(p.n, LANES, i, panels), right = cut(p.n, LANES, i + 1, panels);
      if (packs && i + 1 < panels) {
        t.next_b = wanted(from(layer.b, 0, right), layer.k, mg_min(NR, p.n - right));
      } else if (packs && next_depth) {
        t.next_b = wanted(from(p.b, k + slab, 0), next_depth, mg_min(NR, p.n));
        if (layer.a.column != 1) t.next_a = wanted(from(p.a, 0, k + slab), p.m, next_depth);
      }
      T* place = keeps ? gathered + k * width + left * layer.k : panel;
      sweep(&t, part(layer, 0, p.m, left, right), k > 0, place, packs, band);
    }
  }
}

static void multiply_by_tiles(Product p, const Product* whole, Band* band) {
  // Rows that lie far apart compete for a few sets of the cache. Copying them pays if many panels read them.
  const bool gathers = whole->n > 6 * NR && (p.a.column != 1 || p.a.row * sizeof(T) >= 4096);
  const int64_t slabs = mg_ceil_divide(p.k, gathers || p.a.column == 1 ? SLAB : THIN_SLAB);
  const int64_t slab = mg_ceil_divide(mg_ceil_divide(p.k, slabs), LINE) * LINE;
  const int64_t blocks = mg_ceil_divide(p.m, BLOCK / slab / MR * MR);
  for (int64_t n = 0; n < blocks; n++)
    multiply_block(part(p, cut(p.m, MR, n, blocks), cut(p.m, MR, n + 1, blocks), 0, p.n), slab, gathers, band);
}

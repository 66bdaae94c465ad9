// c = a b + addend, for a batch of a [M, K] and b [K, N] with any strides, and a contiguous c, which
// shares no memory with the others.
//
// This runs on the step's own threads; a BLAS would bring a second pool that fights them for the cores. Each thread
// takes a rectangle of c, and works through it in blocks, each of which stays in one level of the memory:
//   L2          a block of a, a slab of K deep
//   L1 and L2   a panel of b, as deep and NR wide, copied so that it is read in order
//   registers   a tile of c, MR x NR
// An element's sum has one order, whatever the number of threads.

#include "tile.h"

enum {
  MR = 6,
  NR = MAX_VECTORS * LANES,
  SLAB = 384,
  THIN_SLAB = 128,                 // for a transposed a, which takes a cache line for each step
  BLOCK = 384 * 1024 / sizeof(T),  // elements
  ROUND = 22,                      // steps between requests for memory; MR rounds fit in a thin slab
};

typedef struct {
  Matrix a, b, addend;  // addend.at may be null
  T* c;
  int64_t m, n, k, c_row;
} Product;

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
static void sweep(Tile* t, Product p, bool adds_to_c) {
  static _Thread_local T panel[SLAB * NR] ALIGNED;
  const int64_t vectors = mg_ceil_divide(p.n, LANES), width = vectors * LANES;
  t->panel = panel, t->depth = p.k, t->c_row = p.c_row, t->last_vector = p.n < LANES ? 0 : p.n - LANES;
  if (p.n < LANES) memset(panel, 0, p.k * LANES * sizeof(T));
  copy(p.b, p.k, p.n < width ? width - LANES : width, panel, width);
  if (p.n < width) copy(from(p.b, 0, t->last_vector), p.k, mg_min(p.n, LANES), panel + width - LANES, width);
  for (int64_t i = 0; i < p.m; i += MR) {
    const int64_t top = p.m < MR ? 0 : mg_min(i, p.m - MR);
    t->a = from(p.a, top, 0), t->c = p.c + top * p.c_row, t->done = i - top, t->term_count = 0;
    if (adds_to_c) t->terms[t->term_count++] = (Matrix){t->c, p.c_row, 1};
    if (p.addend.at) t->terms[t->term_count++] = from(p.addend, top, 0);
    if (p.m < MR || p.n < LANES) small_tile(t, mg_min(MR, p.m), p.n);
    else tiles[vectors](t);
  }
}

static Product part(Product p, int64_t i, int64_t bottom, int64_t j, int64_t right) {
  if (p.addend.at) p.addend = from(p.addend, i, j);
  p.a = from(p.a, i, 0), p.b = from(p.b, 0, j), p.c += i * p.c_row + j;
  p.m = bottom - i, p.n = right - j;
  return p;
}

// Where the `which`th of `count` nearly equal pieces starts, at a multiple of `unit`.
static int64_t cut(int64_t size, int64_t unit, int64_t which, int64_t count) {
  return mg_min(size, mg_ceil_divide(mg_ceil_divide(size, unit) * which, count) * unit);
}

// One block of a, times all of b.
static void multiply_block(Product p, int64_t slab, bool gathers) {
  static _Thread_local T gathered[BLOCK] ALIGNED;
  const int64_t panels = mg_ceil_divide(p.n, NR);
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
      if (i + 1 < panels) {
        t.next_b = wanted(from(layer.b, 0, right), layer.k, mg_min(NR, p.n - right));
      } else if (next_depth) {
        t.next_b = wanted(from(p.b, k + slab, 0), next_depth, mg_min(NR, p.n));
        if (layer.a.column != 1) t.next_a = wanted(from(p.a, 0, k + slab), p.m, next_depth);
      }
      sweep(&t, part(layer, 0, p.m, left, right), k > 0);
    }
  }
}

// ---- Thin products, for which copying an operand would cost more than the arithmetic ----

// Such a product waits for memory. A core gets half as much again from several distant places as from one, so the rows
// of the large operand are dealt into STREAMS runs, which are read side by side, and asked for AHEAD bytes early.
enum { STREAMS = 4, AHEAD = 1024 };

// The rows for one step through [first, end), or false if it is over. A short last run repeats a row.
MG_INLINE bool next_rows(int64_t* rows, int64_t first, int64_t end, int64_t step) {
  const int64_t run = mg_ceil_divide(end - first, STREAMS);
  UNROLLED for (int s = 0; s < STREAMS; s++) rows[s] = mg_min(first + s * run + step, end - 1);
  return step < run;
}

MG_INLINE T lane_sum(Vector x) {
  UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++)
    x = interleave(x, x, 0) + interleave(x, x, LANES / 2);  // adds the two halves
  return x[0];
}

// The first row of x, times each of these rows of `large`.
MG_INLINE void dots(Matrix x, Matrix large, const int64_t* rows, int64_t count, T* results) {
  Vector sum[STREAMS] = {0};
  int64_t done = 0;
  for (; x.column == 1 && large.column == 1 && done + LANES <= count; done += LANES)
    UNROLLED for (int s = 0; s < STREAMS; s++) {
      const T* at = large.at + rows[s] * large.row + done;
      __builtin_prefetch((const char*)at + AHEAD);
      sum[s] += VECTOR(x.at + done) * VECTOR(at);
    }
  UNROLLED for (int s = 0; s < STREAMS; s++) results[s] = lane_sum(sum[s]);
  for (; done < count; done++)
    UNROLLED for (int s = 0; s < STREAMS; s++) results[s] += *from(x, 0, done).at * *from(large, rows[s], done).at;
}

static __attribute__((noinline)) void add_scaled(T* restrict sum, T factor, const T* x, int64_t count) {
  int64_t j = 0;
  for (; j + LANES <= count; j += LANES) VECTOR(sum + j) += factor * VECTOR(x + j);
  for (; j < count; j++) sum[j] += factor * x[j];
}

static void multiply_by_dots(Product p) {
  const bool tall = p.m > p.n;  // the larger operand is read once
  const Matrix large = tall ? p.a : transposed(p.b), small = tall ? transposed(p.b) : p.a;
  int64_t rows[STREAMS];
  T sums[STREAMS];
  for (int64_t step = 0; next_rows(rows, 0, tall ? p.m : p.n, step); step++)
    for (int64_t inner = 0; inner < (tall ? p.n : p.m); inner++) {
      dots(from(small, inner, 0), large, rows, p.k, sums);
      for (int s = 0; s < STREAMS; s++) {
        const int64_t i = tall ? rows[s] : inner, j = tall ? inner : rows[s];
        p.c[i * p.c_row + j] = p.addend.at ? sums[s] + *from(p.addend, i, j).at : sums[s];
      }
    }
}

// c is one row, and a sum of the rows of b.
static void multiply_by_rows(Product p) {
  enum { STRETCH = 2048 };
  T sum[STRETCH] ALIGNED, total[STRETCH] ALIGNED;
  for (int64_t left = 0; left < p.n; left += STRETCH) {
    const int64_t count = mg_min(STRETCH, p.n - left);
    memset(total, 0, count * sizeof(T));
    for (int64_t first = 0; first < p.k; first += SLAB) {
      memset(sum, 0, count * sizeof(T));
      for (int64_t k = first; k < mg_min(p.k, first + SLAB); k++)
        add_scaled(sum, *from(p.a, 0, k).at, from(p.b, k, left).at, count);
      add_scaled(total, 1, sum, count);
    }
    for (int64_t j = 0; j < count; j++)
      p.c[left + j] = p.addend.at ? total[j] + *from(p.addend, 0, left + j).at : total[j];
  }
}

// ---- Threads and batches ----

// A c of one column is also the row bᵀ aᵀ.
static Product as_row(Product p) {
  return (Product){transposed(p.b), transposed(p.a), transposed(p.addend), p.c, 1, p.m, p.k, p.m};
}

// The `which`th of as many rectangles as there are `parts`. The squarer they are, the less is read twice.
static Product rectangle(Product p, int which, int parts) {
  int across = 1;
  for (int n = 2; n <= parts; n++)
    if (parts % n == 0 && p.m * n + p.n * (parts / n) < p.m * across + p.n * (parts / across)) across = n;
  const int i = which / across, j = which % across, down = parts / across;
  const int64_t left = cut(p.n, LANES, j, across), right = cut(p.n, LANES, j + 1, across);
  return part(p, cut(p.m, 1, i, down), cut(p.m, 1, i + 1, down), left, right);
}

// What decides the order of the sums looks at the whole product, and not at this thread's part of it.
static void multiply(Product whole, int which, int parts) {
  if (whole.n == 1 && whole.a.row == 1 && whole.a.column != 1) whole = as_row(whole);
  const Product p = parts == 1 ? whole : rectangle(whole, which, parts);
  if (!p.m || !p.n) return;
  const bool thin = mg_min(whole.m, whole.n) < 4, tiny = whole.m * whole.n * whole.k <= 256;
  if (tiny || (thin && p.a.column == 1 && p.b.row == 1)) return multiply_by_dots(p);
  if (whole.m == 1 && p.b.column == 1) return multiply_by_rows(p);

  // Rows that lie far apart compete for a few sets of the cache. Copying them pays if many panels read them.
  const bool gathers = whole.n > 6 * NR && (p.a.column != 1 || p.a.row * sizeof(T) >= 4096);
  const int64_t slabs = mg_ceil_divide(p.k, gathers || p.a.column == 1 ? SLAB : THIN_SLAB);
  const int64_t slab = mg_ceil_divide(mg_ceil_divide(p.k, slabs), LINE) * LINE;
  const int64_t blocks = mg_ceil_divide(p.m, BLOCK / slab / MR * MR);
  for (int64_t n = 0; n < blocks; n++)
    multiply_block(part(p, cut(p.m, MR, n, blocks), cut(p.m, MR, n + 1, blocks), 0, p.n), slab, gathers);
}

typedef struct { int64_t size, a_stride, b_stride; } BatchAxis;

typedef struct {
  Product product;
  int64_t rank;
  BatchAxis batch[];
} Matmul;

int mg_matmul(const Matmul* args, int thread, int threads) {
  int64_t count = 1;
  for (int64_t d = 0; d < args->rank; d++) count *= args->batch[d].size;
  const int parts = count % threads == 0 || count >= 8 * threads ? 1 : threads;  // of each product
  const int64_t end = mg_share(count * parts, thread + 1, threads);
  for (int64_t task = mg_share(count * parts, thread, threads); task < end; task++) {
    Product p = args->product;
    p.c += task / parts * p.m * p.n;
    for (int64_t d = args->rank - 1, rest = task / parts; d >= 0; rest /= args->batch[d--].size) {
      p.a.at += rest % args->batch[d].size * args->batch[d].a_stride;
      p.b.at += rest % args->batch[d].size * args->batch[d].b_stride;
    }
    multiply(p, task % parts, parts);
  }
  return 0;
}

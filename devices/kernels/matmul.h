// c = a b + addend, for a batch of a [M, K] and b [K, N] with any strides, and a contiguous c of type C, which
// shares no memory with the others. The addend's rows are contiguous.
//
// This runs on the step's own threads; a BLAS would bring a second pool that fights them for the cores. Each thread
// takes a rectangle of c. Thin products are computed here, and all others by matmul.c or matmul16.c.
// An element's sum has one order, whatever the number of threads.

#include "tile.h"

typedef struct {
  Operand a, b, addend;  // addend.at may be null
  C* c;
  int64_t m, n, k, c_row;
} Product;

typedef struct { const char* at; int64_t row_bytes; } Rows;  // a matrix that an epilogue loads or stores

// What a thread knows when it multiplies one band of rows after another by the same b.
typedef struct {
  bool is_first;
  int64_t top, bottom;
  const Rows* soon;  // the band's rows of these are used next. The list ends with a null.
} Band;

// The file that includes this one defines it, and ROW_UNIT and COLUMN_UNIT, at multiples of which threads may cut c.
// BAND is how many rows it likes to multiply at a time. `band` may be null.
static void multiply_by_tiles(Product p, const Product* whole, Band* band);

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

// ---- Thin products, for which copying an operand would cost more than the arithmetic ----

// Such a product waits for memory. A core gets half as much again from several distant places as from one, so the rows
// of the large operand are dealt into STREAMS runs, which are read side by side, and asked for AHEAD bytes early.
enum { STREAMS = 4, AHEAD = 1024 };

MG_INLINE Real element(Operand x, int64_t i, int64_t j) { return T_read(*from(x, i, j).at); }

MG_INLINE void store_sum(const Product* p, int64_t i, int64_t j, Real sum) {
  p->c[i * p->c_row + j] = C_write(p->addend.at ? sum + element(p->addend, i, j) : sum);
}

// The rows for one step through [first, end), or false if it is over. A short last run repeats a row.
MG_INLINE bool next_rows(int64_t* rows, int64_t first, int64_t end, int64_t step) {
  const int64_t run = mg_ceil_divide(end - first, STREAMS);
  UNROLLED for (int s = 0; s < STREAMS; s++) rows[s] = mg_min(first + s * run + step, end - 1);
  return step < run;
}

MG_INLINE Real lane_sum(Vector x) {
  UNROLLED for (int round = 0; round < __builtin_ctz(LANES); round++)
    x = interleave(x, x, 0) + interleave(x, x, LANES / 2);  // adds the two halves
  return x[0];
}

// The first row of x, times each of these rows of `large`.
MG_INLINE void dots(Operand x, Operand large, const int64_t* rows, int64_t count, Real* results) {
  Vector sum[STREAMS] = {0};
  int64_t done = 0;
  for (; x.column == 1 && large.column == 1 && done + LANES <= count; done += LANES)
    UNROLLED for (int s = 0; s < STREAMS; s++) {
      const T* at = large.at + rows[s] * large.row + done;
      __builtin_prefetch((const char*)at + AHEAD);
      sum[s] += read_vector(x.at + done) * read_vector(at);
    }
  UNROLLED for (int s = 0; s < STREAMS; s++) results[s] = lane_sum(sum[s]);
  for (; done < count; done++)
    UNROLLED for (int s = 0; s < STREAMS; s++) results[s] += element(x, 0, done) * element(large, rows[s], done);
}

static __attribute__((noinline)) void add_scaled(Real* restrict sum, Real factor, const T* x, int64_t count) {
  int64_t j = 0;
  for (; j + LANES <= count; j += LANES) VECTOR(sum + j) += factor * read_vector(x + j);
  for (; j < count; j++) sum[j] += factor * T_read(x[j]);
}

static void multiply_by_dots(Product p) {
  const bool tall = p.m > p.n;  // the larger operand is read once
  const Operand large = tall ? p.a : transposed(p.b), small = tall ? transposed(p.b) : p.a;
  int64_t rows[STREAMS];
  Real sums[STREAMS];
  for (int64_t step = 0; next_rows(rows, 0, tall ? p.m : p.n, step); step++)
    for (int64_t inner = 0; inner < (tall ? p.n : p.m); inner++) {
      dots(from(small, inner, 0), large, rows, p.k, sums);
      for (int s = 0; s < STREAMS; s++) store_sum(&p, tall ? rows[s] : inner, tall ? inner : rows[s], sums[s]);
    }
}

// c is one row, and a sum of the rows of b.
static void multiply_by_rows(Product p) {
  enum { STRETCH = 2048, TERMS = 384 };  // a long sum loses less in parts of that many terms
  Real sum[STRETCH] ALIGNED, total[STRETCH] ALIGNED;
  for (int64_t left = 0; left < p.n; left += STRETCH) {
    const int64_t count = mg_min(STRETCH, p.n - left);
    memset(total, 0, count * sizeof(Real));
    for (int64_t first = 0; first < p.k; first += TERMS) {
      memset(sum, 0, count * sizeof(Real));
      for (int64_t k = first; k < mg_min(p.k, first + TERMS); k++)
        add_scaled(sum, element(p.a, 0, k), from(p.b, k, left).at, count);
      _Pragma("omp simd") for (int64_t j = 0; j < count; j++) total[j] += sum[j];
    }
    for (int64_t j = 0; j < count; j++) store_sum(&p, 0, left + j, total[j]);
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
  const int64_t left = cut(p.n, COLUMN_UNIT, j, across), right = cut(p.n, COLUMN_UNIT, j + 1, across);
  return part(p, cut(p.m, ROW_UNIT, i, down), cut(p.m, ROW_UNIT, i + 1, down), left, right);
}

// What decides the order of the sums looks at the whole product, and not at this thread's part of it.
static void multiply(Product whole, int which, int parts) {
  if (whole.n == 1 && whole.a.row == 1 && whole.a.column != 1) whole = as_row(whole);
  const Product p = parts == 1 ? whole : rectangle(whole, which, parts);
  if (!p.m || !p.n) return;
  const bool thin = mg_min(whole.m, whole.n) < 4, tiny = whole.m * whole.n * whole.k <= 256;
  if (tiny || (thin && p.a.column == 1 && p.b.row == 1)) return multiply_by_dots(p);
  if (whole.m == 1 && p.b.column == 1) return multiply_by_rows(p);
  multiply_by_tiles(p, &whole, 0);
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

// ---- Epilogues ----

// A generated kernel, on the rows from `top` to `bottom`. It finds the product `moved` elements before its place.
typedef void Function(const int64_t* pointers, int64_t top, int64_t bottom, int64_t moved);
typedef struct { Function* function; const int64_t* pointers; } Finisher;

typedef struct {
  Product product;
  int64_t unit, keeps;  // the finishers take rows in multiples of `unit`; does anything else read the product?
  const Rows* used;
  int64_t count;
  Finisher finishers[];
} Carrier;

// Each thread takes whole rows, and finishes a band of them while it is in the cache. So no thread waits for another.
// A product that is not kept never leaves the cache, because each band is stored over the one before it.
int mg_matmul_with_epilogue(const Carrier* args, int thread, int threads) {
  const Product* whole = &args->product;
  const int64_t first = cut(whole->m, args->unit, thread, threads), end = cut(whole->m, args->unit, thread + 1, threads);
  const int64_t height = mg_ceil_divide(BAND, args->unit) * args->unit;
  for (int64_t top = first; top < end; top += height) {
    const int64_t bottom = mg_min(end, top + height), moved = args->keeps ? 0 : (top - first) * whole->c_row;
    Product p = part(*whole, top, bottom, 0, whole->n);
    p.c -= moved;
    multiply_by_tiles(p, whole, &(Band){top == first, top, bottom, args->used});
    for (const Finisher* each = args->finishers; each < args->finishers + args->count; each++)
      each->function(each->pointers, top, bottom, moved);
  }
  return 0;
}

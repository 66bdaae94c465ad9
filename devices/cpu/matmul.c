// c[batch] = a[batch] b[batch], for a [M, K] and b [K, N] with any strides, and a contiguous c. T is the type.
//
// This runs on the step's own threads; a BLAS would bring a second pool that fights them for the cores.
// Threads share the batch, or else the rows or the columns of c. A thread copies a block of b into panels
// NR wide, which stay in L2, and sweeps them with MR rows of a, which stay in L1. The MR x NR tile of c lives
// in registers, so each multiply-add costs well under one load.

#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64, MR = 8 };
#elif defined(__AVX__)
enum { VECTOR_BYTES = 32, MR = 6 };
#elif defined(__aarch64__)
enum { VECTOR_BYTES = 16, MR = 8 };
#else
enum { VECTOR_BYTES = 16, MR = 6 };
#endif
enum { LANES = VECTOR_BYTES / sizeof(T), NR = 2 * LANES, KC = 384, PANEL_ELEMENTS = 256 * 1024 / sizeof(T) };

#ifdef __clang__
#pragma clang fp contract(fast)
#else
#pragma GCC optimize("fp-contract=fast")
#endif

typedef T Vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T)), may_alias));
typedef struct {
  const T* at;
  int64_t row, column;  // strides
} Matrix;

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

// One tile of c, of which `rows` x `columns` exist. Missing rows repeat the last one, and are not stored.
static void tile(Matrix a, const T* panel, int64_t depth, T* c, int64_t c_row, int rows, int columns, bool add) {
  Vector sum[MR][2];
  const T* a_rows[MR];
  for (int i = 0; i < MR; i++) {
    sum[i][0] = sum[i][1] = (Vector){0};
    a_rows[i] = a.at + smaller(i, rows - 1) * a.row;
  }
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; k++) {
    const Vector left = *(const Vector*)(panel + k * NR), right = *(const Vector*)(panel + k * NR + LANES);
    for (int i = 0; i < MR; i++) {
      sum[i][0] += a_rows[i][k * a.column] * left;
      sum[i][1] += a_rows[i][k * a.column] * right;
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < MR; i++, c += c_row) {
    if (i < rows && columns == NR) {
      Vector* out = (Vector*)c;
      if (add) sum[i][0] += out[0], sum[i][1] += out[1];
      out[0] = sum[i][0], out[1] = sum[i][1];
    } else if (i < rows) {
      const Vector edge[2] = {sum[i][0], sum[i][1]};
      for (int j = 0; j < columns; j++) c[j] = (add ? c[j] : 0) + ((const T*)edge)[j];
    }
  }
}

// b[depth, columns] as panels [depth, NR], the last one filled up with zeros.
static void pack(Matrix b, int64_t depth, int64_t columns, T* restrict panels) {
  for (int64_t first = 0; first < columns; first += NR, panels += depth * NR) {
    const T* from = b.at + first * b.column;
    const int64_t width = smaller(NR, columns - first);
    if (width < NR) memset(panels, 0, depth * NR * sizeof(T));
    if (b.column == 1 && width == NR)
      for (int64_t k = 0; k < depth; k++) memcpy(panels + k * NR, from + k * b.row, NR * sizeof(T));
    else
      for (int64_t j = 0; j < width; j++)
        for (int64_t k = 0; k < depth; k++) panels[k * NR + j] = from[k * b.row + j * b.column];
  }
}

static void multiply(Matrix a, Matrix b, T* c, int64_t c_row, int64_t m, int64_t n, int64_t k) {
  static _Thread_local T panels[PANEL_ELEMENTS] __attribute__((aligned(64)));
  T gathered[KC * MR];
  const int64_t slabs = (k + KC - 1) / KC, slab = (k + slabs - 1) / slabs, block = PANEL_ELEMENTS / slab / NR * NR;
  for (int64_t k0 = 0; k0 < k; k0 += slab) {
    for (int64_t j0 = 0; j0 < n; j0 += block) {
      const int64_t depth = smaller(slab, k - k0), columns = smaller(block, n - j0);
      pack((Matrix){b.at + k0 * b.row + j0 * b.column, b.row, b.column}, depth, columns, panels);
      for (int64_t i = 0; i < m; i += MR) {
        const int rows = smaller(MR, m - i);
        Matrix strip = {a.at + i * a.row + k0 * a.column, a.row, a.column};
        if (a.row == 1 && rows == MR && depth * a.column > 4096) {  // transposed, and spread too wide for L1
          for (int64_t p = 0; p < depth; p++) memcpy(gathered + p * MR, strip.at + p * a.column, MR * sizeof(T));
          strip = (Matrix){gathered, 1, MR};
        }
        for (int64_t j = 0; j < columns; j += NR)
          tile(strip, panels + j * depth, depth, c + i * c_row + j0 + j, c_row, rows, smaller(NR, columns - j), k0 > 0);
      }
    }
  }
}

// args: a, b, c, M, N, K, a's two strides, b's two, the number of batch axes, and for each of those its
// size and its strides in a and b.
int mg_matmul(const int64_t* args, int thread, int threads) {
  const int64_t m = args[3], n = args[4], k = args[5], rank = args[10], *axes = args + 11;
  int64_t batch = 1;
  for (int64_t d = 0; d < rank; d++) batch *= axes[3 * d];
  const int parts = batch % threads == 0 || batch >= 8 * threads ? 1 : threads;  // of each product
  const int64_t end = mg_share(batch * parts, thread + 1, threads);
  for (int64_t task = mg_share(batch * parts, thread, threads); task < end; task++) {
    Matrix a = {(const T*)args[0], args[6], args[7]}, b = {(const T*)args[1], args[8], args[9]};
    T* c = (T*)args[2] + task / parts * m * n;
    for (int64_t d = rank - 1, rest = task / parts; d >= 0; rest /= axes[3 * d], d--) {
      a.at += rest % axes[3 * d] * axes[3 * d + 1];
      b.at += rest % axes[3 * d] * axes[3 * d + 2];
    }
    const int64_t size = m >= n ? m : n, unit = m >= n ? MR : NR, units = (size + unit - 1) / unit;
    const int64_t first = mg_share(units, task % parts, parts) * unit;
    const int64_t count = smaller(size, mg_share(units, task % parts + 1, parts) * unit) - first;
    if (count <= 0) continue;
    if (m >= n)
      multiply((Matrix){a.at + first * a.row, a.row, a.column}, b, c + first * n, n, count, n, k);
    else
      multiply(a, (Matrix){b.at + first * b.column, b.row, b.column}, c + first, n, m, count, k);
  }
  return 0;
}

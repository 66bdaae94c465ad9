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
enum { LANES = VECTOR_BYTES / sizeof(T), NR = 2 * LANES, KC = 256, MC = 48, PANEL_ELEMENTS = 256 * 1024 / sizeof(T) };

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

// One whole tile of c. It is a function of its own so that the compiler gives it all the registers.
static __attribute__((noinline)) void tile(const T* a, int64_t a_row, int64_t a_column, const T* panel, int64_t depth,
                                           T* c, int64_t c_row, bool add) {
  Vector sum[MR][2];
  for (int i = 0; i < MR; i++) {
    sum[i][0] = sum[i][1] = (Vector){0};
    __builtin_prefetch(c + i * c_row, 1);
    __builtin_prefetch(c + i * c_row + NR - 1, 1);
  }
  const T* end = panel + depth * NR;
  do {
    const Vector left = *(const Vector*)panel, right = *(const Vector*)(panel + LANES);
    for (int i = 0; i < MR; i++) {
      sum[i][0] += a[i * a_row] * left;
      sum[i][1] += a[i * a_row] * right;
    }
    a += a_column;
  } while ((panel += NR) < end);
#pragma GCC unroll 8
  for (int i = 0; i < MR; i++) {
    Vector* out = (Vector*)(c + i * c_row);
    if (add) sum[i][0] += out[0], sum[i][1] += out[1];
    out[0] = sum[i][0], out[1] = sum[i][1];
  }
}

// A tile at the edge of c, of which only `rows` x `columns` exist.
static void edge_tile(Matrix a, const T* panel, int64_t depth, T* c, int64_t c_row, int rows, int columns, bool add) {
  T whole[MR * NR];
  tile(a.at, a.row, a.column, panel, depth, whole, NR, false);
  for (int i = 0; i < rows; i++)
    for (int j = 0; j < columns; j++) c[i * c_row + j] = (add ? c[i * c_row + j] : 0) + whole[i * NR + j];
}

// Four rows of four, transposed in registers.
static void transpose_4x4(const T* from, int64_t from_row, T* to) {
  typedef T Four __attribute__((vector_size(4 * sizeof(T)), aligned(sizeof(T)), may_alias));
  const Four a = *(const Four*)from, b = *(const Four*)(from + from_row);
  const Four c = *(const Four*)(from + 2 * from_row), d = *(const Four*)(from + 3 * from_row);
  const Four ab0 = {a[0], b[0], a[1], b[1]}, ab1 = {a[2], b[2], a[3], b[3]};
  const Four cd0 = {c[0], d[0], c[1], d[1]}, cd1 = {c[2], d[2], c[3], d[3]};
  *(Four*)to = (Four){ab0[0], ab0[1], cd0[0], cd0[1]};
  *(Four*)(to + NR) = (Four){ab0[2], ab0[3], cd0[2], cd0[3]};
  *(Four*)(to + 2 * NR) = (Four){ab1[0], ab1[1], cd1[0], cd1[1]};
  *(Four*)(to + 3 * NR) = (Four){ab1[2], ab1[3], cd1[2], cd1[3]};
}

// b[depth, columns] as panels [depth, NR], the last one filled up with zeros.
static void pack(Matrix b, int64_t depth, int64_t columns, T* restrict panels) {
  const int64_t whole = columns / NR * NR;
  int64_t done = 0;  // rows of the whole panels that a fast path has copied
  if (b.column == 1) {
    for (; done < depth; done++)
      for (int64_t j = 0; j < whole; j += NR) memcpy(panels + j * depth + done * NR, b.at + done * b.row + j, NR * sizeof(T));
  } else if (b.row == 1) {
    done = depth / 4 * 4;
    for (int64_t j = 0; j < whole; j += 4)
      for (int64_t k = 0; k < done; k += 4)
        transpose_4x4(b.at + j * b.column + k, b.column, panels + j / NR * NR * depth + k * NR + j % NR);
  }
  for (int64_t j = 0; j < columns; j += NR)
    for (int64_t k = j < whole ? done : 0; k < depth; k++)
      for (int64_t n = 0; n < NR; n++) panels[j * depth + k * NR + n] = j + n < columns ? b.at[k * b.row + (j + n) * b.column] : 0;
}

static void multiply(Matrix a, Matrix b, T* c, int64_t c_row, int64_t m, int64_t n, int64_t k) {
  static _Thread_local T panels[PANEL_ELEMENTS] __attribute__((aligned(64)));
  T gathered[KC * MC];
  const int64_t slabs = (k + KC - 1) / KC, slab = (k + slabs - 1) / slabs, block = PANEL_ELEMENTS / slab / NR * NR;
  for (int64_t k0 = 0; k0 < k; k0 += slab) {
    for (int64_t j0 = 0; j0 < n; j0 += block) {
      const int64_t depth = smaller(slab, k - k0), columns = smaller(block, n - j0);
      const bool scattered = a.row == 1 && depth * a.column > 4096;  // transposed, and spread too wide for L1
      pack((Matrix){b.at + k0 * b.row + j0 * b.column, b.row, b.column}, depth, columns, panels);
      for (int64_t i = 0; i < m; i += MR) {
        const int rows = smaller(MR, m - i);
        Matrix strip = {a.at + i * a.row + k0 * a.column, a.row, a.column};
        if (rows < MR) {
          for (int64_t p = 0; p < depth; p++)
            for (int r = 0; r < MR; r++) gathered[p * MR + r] = r < rows ? strip.at[r * a.row + p * a.column] : 0;
          strip = (Matrix){gathered, 1, MR};
        } else if (scattered) {
          if (i % MC == 0)
            for (int64_t p = 0, count = smaller(MC, m - i) / MR * MR; p < depth; p++)
              for (int64_t r = 0; r < count; r += MR) memcpy(gathered + r * depth + p * MR, strip.at + p * a.column + r, MR * sizeof(T));
          strip = (Matrix){gathered + i % MC * depth, 1, MR};
        }
        for (int64_t j = 0; j < columns; j += NR) {
          T* out = c + i * c_row + j0 + j;
          if (rows == MR && j + NR <= columns)
            tile(strip.at, strip.row, strip.column, panels + j * depth, depth, out, c_row, k0 > 0);
          else
            edge_tile(strip, panels + j * depth, depth, out, c_row, rows, smaller(NR, columns - j), k0 > 0);
        }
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

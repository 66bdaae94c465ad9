// Picking, placing and adding rows by number. A thread handles one element of those rows, so each
// kernel moves those bytes twice. The ids have passed check_index.

// Take is out[i] = table[ids[i]], and put is table[ids[i]] = rows[i], for `total` units in rows of `width`. A unit is
// the widest piece that is aligned. The table may be state, which a step leaves alone once it has met a bad index.
#define MG_MOVE_ROWS(BYTES, UNIT)                                                                                \
  extern "C" __global__ void take_rows_##BYTES(const UNIT* table, const int64_t* ids, UNIT* out, int64_t total, \
                                               int64_t width) {                                                  \
    const int64_t i = mg_thread();                                                                               \
    if (i < total) out[i] = table[ids[i / width] * width + i % width];                                           \
  }                                                                                                              \
  extern "C" __global__ void put_rows_##BYTES(const UNIT* rows, const int64_t* ids, UNIT* table, int64_t total, \
                                              int64_t width, const int* fault) {                                 \
    const int64_t i = mg_thread();                                                                               \
    if (i < total && !(fault && *fault)) table[ids[i / width] * width + i % width] = rows[i];                    \
  }
MG_MOVE_ROWS(1, uint8_t)
MG_MOVE_ROWS(2, uint16_t)
MG_MOVE_ROWS(4, uint32_t)
MG_MOVE_ROWS(8, uint64_t)
MG_MOVE_ROWS(16, uint4)

// table[ids[i]] += rows[i], on a table that was zeroed. The additions are atomic, so their order varies.
#define MG_ADD_ROWS(NAME, T)                                                                                   \
  extern "C" __global__ void add_rows_##NAME(const T* rows, const int64_t* ids, T* table, int64_t total,      \
                                             int64_t width) {                                                  \
    const int64_t i = (int64_t)blockIdx.x * blockDim.x + threadIdx.x;                                          \
    if (i < total) atomicAdd(table + ids[i / width] * width + i % width, rows[i]);                             \
  }
MG_ADD_ROWS(int64, uint64_t)
MG_ADD_ROWS(float32, float)
MG_ADD_ROWS(float64, double)

// The same in a fixed order. `ids` are sorted, and ids[i] belongs to rows[order[i]]. The first of equal ids sums them.
#define MG_ADD_ROWS_IN_ORDER(NAME, T)                                                                              \
  extern "C" __global__ void add_rows_in_order_##NAME(const T* rows, const int64_t* ids, const int64_t* order,     \
                                                      T* table, int64_t total, int64_t width) {                    \
    const int64_t first = mg_thread() / width, column = mg_thread() % width, count = total / width;                \
    if (first >= count || (first && ids[first - 1] == ids[first])) return;                                         \
    T sum = 0;                                                                                                     \
    for (int64_t i = first; i < count && ids[i] == ids[first]; i++) sum += rows[order[i] * width + column];        \
    table[ids[first] * width + column] = sum;                                                                      \
  }
MG_ADD_ROWS_IN_ORDER(float32, float)
MG_ADD_ROWS_IN_ORDER(float64, double)

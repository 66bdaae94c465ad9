// topk_grad. A block takes a tile, and `lanes` of its threads take each row. A tile that is contiguous and small is
// STAGED: put together in shared memory. The result reaches memory once; g and the indices are read about once.

#include "topk_grad.h"

constexpr int V = 16 / sizeof(T), BATCH = 4;

struct Arguments {
  Scatter scatter;
  int64_t lanes;
  int* fault;
};

// Copies `from`, which is aligned as `to` is, or writes zeros.
MG_INLINE void fill(T* to, const T* from, int64_t count) {
  const int64_t head = mg_min(count, -(uint64_t)to % 16 / sizeof(T)), packs = (count - head) / V;
  for (int64_t i = threadIdx.x; i < packs; i += blockDim.x)
    ((uint4*)(to + head))[i] = from ? ((const uint4*)(from + head))[i] : uint4{};
  if (threadIdx.x < head) to[threadIdx.x] = from ? from[threadIdx.x] : 0;
  if (const int64_t i = head + packs * V + threadIdx.x; i < count) to[i] = from ? from[i] : 0;
}

MG_LARGE_KERNEL topk_grad(MG_ARGUMENTS(Arguments) launch) {
  extern __shared__ uint4 staging[];
  const Scatter& a = launch.scatter;
  const Tile tile = mg_tile(&a, blockIdx.x);
  const int wide = tile.count[2], rows = tile.count[0] * wide, lanes = launch.lanes;
  const int64_t area = rows * tile.count[1];
  T* corner = mg_corner(&a, &tile);
  T* canvas = STAGED ? (T*)staging + (uint64_t)corner % 16 / sizeof(T) : corner;
  if (STAGED || wide == a.sizes[2]) fill(canvas, nullptr, area);
  else for (int64_t i = threadIdx.x; i < area; i += blockDim.x) corner[i / wide * a.sizes[2] + i % wide] = 0;
  __syncthreads();

  for (unsigned task = threadIdx.x; task < rows * lanes; task += blockDim.x) {
    int64_t at[OPERANDS];
    T* row = canvas + mg_locate_row(&a, &tile, task / wide / lanes, task % wide, at);
    for (int64_t first = task / wide % lanes; first < a.k; first += BATCH * lanes) {
      int64_t indices[BATCH];
      T gs[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; i++) {  // past the end, it repeats the first entry
        const int64_t j = first + i * lanes < a.k ? first + i * lanes : first;
        indices[i] = a.indices[at[INDICES] + j * a.strides[INDICES]], gs[i] = a.g[at[UPSTREAM] + j * a.strides[UPSTREAM]];
      }
#pragma unroll
      for (int i = 0; i < BATCH; i++) mg_scatter(&a, &tile, row, indices[i], gs[i], launch.fault);
    }
  }

  if (STAGED) {
    __syncthreads();
    fill(corner, canvas, area);
  }
}

// topk_grad. Threads share the tiles. The result reaches memory once, and g and the indices are read about once.

#include "topk_grad.h"

int topk_grad(const Scatter* a, int thread, int threads) {
  const int64_t tiles = a->tiles[0] * a->tiles[1] * a->tiles[2];
  int fault = 0;
  for (int64_t number = mg_share(tiles, thread, threads), end = mg_share(tiles, thread + 1, threads); number < end; number++) {
    const Tile tile = mg_tile(a, number);
    T* corner = mg_corner(a, &tile);
    if (tile.count[2] == a->sizes[2]) memset(corner, 0, tile.count[0] * tile.count[1] * tile.count[2] * sizeof(T));
    else for (int64_t i = 0; i < tile.count[1]; i++) memset(corner + i * a->sizes[2], 0, tile.count[2] * sizeof(T));
    for (int64_t outer = 0; outer < tile.count[0]; outer++)
      for (int64_t inner = 0, at[OPERANDS]; inner < tile.count[2]; inner++) {
        T* row = corner + mg_locate_row(a, &tile, outer, inner, at);
        for (int64_t j = 0; j < a->k; j++, at[INDICES] += a->strides[INDICES], at[UPSTREAM] += a->strides[UPSTREAM])
          mg_scatter(a, &tile, row, a->indices[at[INDICES]], a->g[at[UPSTREAM]], &fault);
      }
  }
  return fault;
}

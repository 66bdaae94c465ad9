// topk_grad: zeros, with g at the indices. T is an unsigned integer as wide as the dtype.
//
// The result is contiguous, [outer, n, inner], and is cut into tiles. Whoever owns a tile zeroes it, goes through
// the k indices of each of its rows, and stores those that fall inside while the tile is still in cache.

enum { UPSTREAM, INDICES };  // the operands of `axes`
#define OPERANDS 2
#include "axes.h"

typedef struct {
  T* out;
  const T* g;
  const Id* indices;
  int64_t k, strides[OPERANDS];  // along the chosen axis
  int64_t sizes[3], tile[3], tiles[3];
  Axes axes;  // the other axes: outer * inner rows
} Scatter;

typedef struct {
  int64_t first[3], count[3];
} Tile;

MG_INLINE Tile mg_tile(const Scatter* a, int64_t number) {
  Tile tile;
  for (int axis = 2; axis >= 0; axis--) {
    tile.first[axis] = number % a->tiles[axis] * a->tile[axis];
    tile.count[axis] = mg_min(a->tile[axis], a->sizes[axis] - tile.first[axis]);
    number /= a->tiles[axis];
  }
  return tile;
}

MG_INLINE T* mg_corner(const Scatter* a, const Tile* tile) {
  return a->out + (tile->first[0] * a->sizes[1] + tile->first[1]) * a->sizes[2] + tile->first[2];
}

// Finds a row of the tile in g and the indices, and gives its distance from the tile's corner.
MG_INLINE int64_t mg_locate_row(const Scatter* a, const Tile* tile, int64_t outer, int64_t inner, int64_t* offsets) {
  mg_locate(&a->axes, 0, (tile->first[0] + outer) * a->sizes[2] + tile->first[2] + inner, offsets);
  return outer * a->sizes[1] * a->sizes[2] + inner;
}

MG_INLINE void mg_scatter(const Scatter* a, const Tile* tile, T* row, int64_t index, T g, int* fault) {
  const uint64_t place = (uint64_t)index - tile->first[1];
  if (place < tile->count[1]) row[place * a->sizes[2]] = g;
  else if ((uint64_t)index >= a->sizes[1]) *fault = 1;
}

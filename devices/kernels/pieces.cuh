// Moving N neighbours of a strided operand at once. ALIGNED is the plan's promise that every piece is whole,
// contiguous and aligned. Without it each thread looks for itself, and goes element by element if it must.

template <int N, typename Element>
MG_INLINE bool is_whole(const Element* at, int64_t stride, int64_t count) {
  return ALIGNED || (stride == 1 && count >= N && (uint64_t)at % sizeof(Pack<Element, N>) == 0);
}

// Only the first `count` elements exist.
template <int N, typename Element>
MG_INLINE Pack<Element, N> load(const Element* at, int64_t stride, int64_t count) {
  if (is_whole<N>(at, stride, count)) return *(const Pack<Element, N>*)at;
  Pack<Element, N> pack = {};
#pragma unroll
  for (int i = 0; i < N; i++)
    if (i < count) pack.at[i] = at[i * stride];
  return pack;
}

template <int N, typename Element>
MG_INLINE void store(Element* at, int64_t count, const Pack<Element, N>& pack) {
  if (is_whole<N>(at, 1, count)) {
    *(Pack<Element, N>*)at = pack;
    return;
  }
#pragma unroll
  for (int i = 0; i < N; i++)
    if (i < count) at[i] = pack.at[i];
}

// Casts up to three contiguous arrays in one launch. A thread takes 8 neighbouring elements.

typedef struct {
  const In* x;
  Out* out;
  int64_t count;
} Cast;

struct Casts {
  Cast at[3];
};

enum { VECTOR = 8 };

MG_KERNEL cast_all(MG_ARGUMENTS(Casts) a) {
  int64_t first = mg_thread() * VECTOR;
#pragma unroll
  for (int i = 0; i < 3; i++) {
    const Cast& cast = a.at[i];
    if (first >= 0 && first + VECTOR <= cast.count) {
      const Pack<In, VECTOR> given = *(const Pack<In, VECTOR>*)(cast.x + first);
      Pack<Out, VECTOR> made;
      for (int v = 0; v < VECTOR; v++) made.at[v] = Out_write(In_read(given.at[v]));
      *(Pack<Out, VECTOR>*)(cast.out + first) = made;
    } else if (first >= 0) {
      for (int64_t j = first; j < cast.count; j++) cast.out[j] = Out_write(In_read(cast.x[j]));
    }
    first -= mg_ceil_divide(cast.count, VECTOR) * VECTOR;
  }
}

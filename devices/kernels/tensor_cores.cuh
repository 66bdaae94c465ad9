// What matmul.cu and attention.cu both need to feed the tensor cores. HALF names their 16-bit float, "bf16" or "f16".

#define EACH(i, count, step) _Pragma("unroll") for (int i = 0; i < count; i += step)

extern __shared__ __align__(1024) char shared_memory[];

MG_INLINE uint32_t shared_address(int offset) { return (uint32_t)__cvta_generic_to_shared(shared_memory) + offset; }

MG_INLINE uint32_t rounded_pair(float first, float second) {
  uint32_t pair;
  asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

// ---- Hopper's wgmma. A *warpgroup* of 128 threads starts products, and goes on while the tensor cores work. ----

// They and the copy engine see this thread's earlier writes to shared memory only after this.
MG_INLINE void show_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

MG_INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MG_INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until at most PENDING groups of products are unfinished.
template <int PENDING>
MG_INLINE void wait_for_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// The compiler moves no use of these sums across this point.
template <int COUNT>
MG_INLINE void pin(float (&sums)[COUNT]) {
  EACH(i, COUNT, 1) asm volatile("" : "+f"(sums[i])::"memory");
}

// Attention of each query [batch, token, head] over the keys from 0 to positions[batch, token]. T is the type of q,
// k, v and out. Query head h uses key head h / (heads / key_heads). Nothing beyond the position is read.

typedef struct {
  const T* at;
  int64_t batch, token, head;  // strides; a head's features are adjacent
} Tokens;

typedef struct {
  Tokens q, k, v;
  T* out;  // contiguous
  const int64_t* positions;
  int64_t position_batch, position_token;  // strides
  int64_t batches, queries, heads, keys, key_heads, width;
  double scale;
} CachedAttention;

typedef struct {
  const T *q, *k, *v;
  int64_t keys;
} Query;

// The queries are numbered as out has them.
MG_INLINE Query query_of(const CachedAttention* a, int64_t number) {
  const int64_t head = number % a->heads, token = number / a->heads % a->queries, batch = number / a->heads / a->queries;
  const int64_t key_head = head / (a->heads / a->key_heads);
  const int64_t last = a->positions[batch * a->position_batch + token * a->position_token];
  const Query query = {a->q.at + batch * a->q.batch + token * a->q.token + head * a->q.head,
                       a->k.at + batch * a->k.batch + key_head * a->k.head,
                       a->v.at + batch * a->v.batch + key_head * a->v.head,
                       last < 0 ? 0 : last < a->keys ? last + 1 : a->keys};
  return query;
}

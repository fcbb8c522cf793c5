# Attention, TOKENS queries at a time. A query's result does not depend on the queries that go with it.


cdef struct Attending:
    const float* q  # (rows, heads, size)
    const float* k  # (rows, KV heads, size)
    const float* v  # (rows, KV heads, value size)
    float* out
    const float* sinks  # for each head, a score that takes weight and has no value; or null
    const int64_t* segments
    Py_ssize_t n_segments, capacity, window, first_head, cache_words, work_words
    int kv_heads, group, size, value_size
    int wide, value_wide  # those sizes in whole panels
    float scale, cap
    bint causal
    float* cache  # for each head: panels whose rows are keys, then panels whose columns are values
    float* work


cdef inline void keep_position(const Attending* a, Py_ssize_t source, Py_ssize_t at, float* cache) noexcept nogil:
    cdef float* keys = cache + at // PANEL * PANEL * a.size + at % PANEL
    cdef vf* values = <vf*>(cache + a.capacity * a.wide) + at * PANEL_VECTORS
    cdef int i
    for i in range(a.size):
        keys[i * PANEL] = a.k[source * a.size + i]
    for i in range(a.value_wide // LANES):
        values[i // PANEL_VECTORS * a.capacity * PANEL_VECTORS + i % PANEL_VECTORS] = load_some(
            a.v + source * a.value_size + i * LANES, a.value_size - i * LANES, 0
        )


cdef inline vf capped(vf x, float cap) noexcept nogil:
    """cap * tanh(x / cap)"""
    cdef vf t = x * splat(1 / cap), t2 = t * t
    cdef vf near = t * multiply_add(t2, multiply_add(t2, splat(2.0 / 15), splat(-1.0 / 3)), splat(1))
    return splat(cap) * if_less(t2, splat(0.01), near, splat(1) - splat(2) / (exponential(t + t) + splat(1)))


cdef inline float soften(
    float* scores, Py_ssize_t hidden, Py_ssize_t visible, Py_ssize_t padded, float cap, float sink
) noexcept nogil:
    """Scores to unnormalised weights, zero before `hidden` and from `visible` on. Returns their sum and the sink's."""
    cdef vf* vectors = <vf*>scores
    cdef vf total = splat(0), shifted
    cdef float peak
    cdef Py_ssize_t i
    if cap:
        for i in range(padded // LANES):
            vectors[i] = capped(vectors[i], cap)
    for i in range(hidden):
        scores[i] = LEAST
    for i in range(visible, padded):
        scores[i] = LEAST
    peak = max(greatest_of(scores, padded), sink)
    for i in range(padded // LANES):  # tiny weights become 0, since denormal products are slow
        shifted = vectors[i] - splat(peak)
        vectors[i] = if_less(shifted, splat(-40), splat(0), exponential(shifted))
        total = total + vectors[i]
    return lane_sum(total) + (expf(sink - peak) if sink > LEAST else 0)


cdef void attend_segment(
    const Attending* a, Py_ssize_t head, Py_ssize_t row, Py_ssize_t count, Py_ssize_t past, float* cache, float* work
) noexcept nogil:
    """The queries of a KV head are taken position by position, so one position's heads share a tile."""
    cdef Py_ssize_t stride = a.capacity + 16, n = count * a.group, tile, query, start, seen, panel
    cdef Py_ssize_t places[TOKENS]
    cdef Py_ssize_t sources[TOKENS]
    cdef float shares[TOKENS]
    cdef float* scores = work
    cdef float* queries = scores + TOKENS * stride
    cdef float* mixed = queries + TOKENS * a.wide
    cdef float scale = a.scale
    cdef int t, i, used, size = a.size, wide = a.wide, value_wide = a.value_wide
    for query in range(count):
        keep_position(a, (row + query) * a.kv_heads + head, past + query, cache)
    for tile in range(round_up(n, TOKENS) // TOKENS):
        used = min(TOKENS, n - tile * TOKENS)
        for t in range(TOKENS):
            query = min(tile * TOKENS + t, n - 1)
            places[t] = past + query // a.group
            sources[t] = ((row + places[t] - past) * a.kv_heads + head) * a.group + query % a.group
        start = max(places[0] + 1 - a.window, 0) // PANEL * PANEL  # the keys that this tile sees
        seen = (places[TOKENS - 1] + 1 if a.causal else past + count) - start
        for t in range(TOKENS):
            memset(scores + t * stride, 0, 4 * round_up(seen, PANEL))
            for i in range(size):
                queries[t * wide + i] = scale * a.q[sources[t] * size + i]
        for panel in range(round_up(seen, PANEL) // PANEL):
            float_tile(
                cache + (start + panel * PANEL) * size, queries, wide, size,
                <vf*>(scores + panel * PANEL), stride // LANES,
            )
        for t in range(used):
            query = places[t] + 1 - start
            shares[t] = 1 / soften(
                scores + t * stride, query - a.window, query if a.causal else seen, round_up(seen, LANES), a.cap,
                a.sinks[sources[t] % (a.kv_heads * a.group)] if a.sinks else LEAST,
            )
        memset(mixed, 0, 4 * TOKENS * value_wide)
        for panel in range(value_wide // PANEL):
            float_tile(
                cache + a.capacity * wide + (panel * a.capacity + start) * PANEL, scores, stride, seen,
                <vf*>(mixed + panel * PANEL), value_wide // LANES,
            )
        for t in range(used):
            for i in range(a.value_size):
                a.out[sources[t] * a.value_size + i] = shares[t] * mixed[t * value_wide + i]


cdef void attend_head(const void* job, Py_ssize_t item) noexcept nogil:
    cdef const Attending* a = <const Attending*>job
    cdef Py_ssize_t segment, row = 0
    for segment in range(a.n_segments):
        attend_segment(
            a, a.first_head + item, row, a.segments[2 * segment], a.segments[2 * segment + 1],
            a.cache + item * a.cache_words, a.work + item * a.work_words,
        )
        row += a.segments[2 * segment]


def attend(
    const float[:, :, ::1] q, const float[:, :, ::1] k, const float[:, :, ::1] v, const float[::1] sinks, how,
    const int64_t[:, ::1] segments, int first_head, float[:, :, ::1] cache, team, float[:, :, ::1] out,
):
    """Arrays are (rows, heads, head size). Takes as many KV heads, from `first_head` on, as the cache has."""
    cdef Crew* crew = crew_of(team)
    cdef Py_ssize_t i
    cdef Attending a
    a.q = &q[0, 0, 0]
    a.k = &k[0, 0, 0]
    a.v = &v[0, 0, 0]
    a.out = &out[0, 0, 0]
    a.sinks = NULL
    if sinks is not None:
        a.sinks = &sinks[0]
    a.segments = &segments[0, 0]
    a.n_segments = segments.shape[0]
    a.first_head = first_head
    a.kv_heads = k.shape[1]
    a.group = q.shape[1] // k.shape[1]
    a.size = q.shape[2]
    a.value_size = v.shape[2]
    a.wide = round_up(a.size, PANEL)
    a.value_wide = round_up(a.value_size, PANEL)
    a.window = how.window
    a.scale = how.scale
    a.cap = how.cap
    a.causal = how.causal
    a.cache = &cache[0, 0, 0]
    a.capacity = cache.shape[1]
    a.cache_words = cache.shape[1] * cache.shape[2]
    if cache.shape[2] != a.wide + a.value_wide:
        raise ValueError("the cache is for heads of another size")
    for i in range(a.n_segments):
        if not 0 <= segments[i, 1] <= a.capacity - segments[i, 0]:
            raise ValueError("a segment does not fit in the cache")
    a.work_words = TOKENS * (a.capacity + 16 + cache.shape[2])
    cdef Scratch scratch = Scratch(cache.shape[0] * a.work_words)
    a.work = scratch.words
    with nogil:
        share_out(crew, attend_head, &a, cache.shape[0])

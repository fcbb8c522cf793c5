# Attention for one KV head of one sequence, TOKENS queries at a time.


cdef void pack_keys(const float* k, Py_ssize_t stride, Py_ssize_t n, int size, vi* panels) noexcept nogil:
    """(positions, size) to panels whose rows are positions."""
    cdef vi words[SPAN]
    cdef Py_ssize_t vector
    cdef int start, i
    cdef Rows rows
    cdef vi* panel
    for vector in range(round_up(n, PANEL) // LANES):
        rows = rows_from(k, 4 * stride, vector * LANES, n)
        panel = panels + vector // PANEL_VECTORS * size * PANEL_VECTORS + vector % PANEL_VECTORS
        for start in range(0, size, 256):
            gather(&rows, 4 * start, 4 * min(size - start, SPAN), words)
            for i in range(min(size - start, SPAN)):
                panel[(start + i) * PANEL_VECTORS] = words[i]


cdef void pack_values(const float* v, Py_ssize_t stride, Py_ssize_t n, int size, vf* panels) noexcept nogil:
    """(positions, size) to panels whose columns are positions."""
    cdef Py_ssize_t t
    cdef int vector
    for t in range(n):
        for vector in range(round_up(size, PANEL) // LANES):
            panels[(vector // PANEL_VECTORS * n + t) * PANEL_VECTORS + vector % PANEL_VECTORS] = load_some(
                v + t * stride + vector * LANES, size - vector * LANES, 0
            )


cdef inline vf capped(vf x, float cap) noexcept nogil:
    """cap * tanh(x / cap)"""
    cdef vf t = x * splat(1 / cap), t2 = t * t
    cdef vf near = t * multiply_add(t2, multiply_add(t2, splat(2.0 / 15), splat(-1.0 / 3)), splat(1))
    return splat(cap) * if_less(t2, splat(0.01), near, splat(1) - splat(2) / (exponential(t + t) + splat(1)))


cdef inline float soften(
    float* scores, Py_ssize_t hidden, Py_ssize_t visible, Py_ssize_t padded, float cap
) noexcept nogil:
    """Scores to unnormalised weights, zero before `hidden` and from `visible` on. Returns their sum."""
    cdef vf* vectors = <vf*>scores
    cdef vf total = splat(0), peak, shifted
    cdef Py_ssize_t i
    if cap:
        for i in range(padded // LANES):
            vectors[i] = capped(vectors[i], cap)
    for i in range(hidden):
        scores[i] = LEAST
    for i in range(visible, padded):
        scores[i] = LEAST
    peak = splat(greatest_of(scores, padded))
    for i in range(padded // LANES):  # tiny weights become 0, since denormal products are slow
        shifted = vectors[i] - peak
        vectors[i] = if_less(shifted, splat(-40), splat(0), exponential(shifted))
        total = total + vectors[i]
    return lane_sum(total)


def attend(
    const float[:, :, ::1] q, const float[:, :, ::1] k, const float[:, :, ::1] v, int kv_head, how,
    float[:, :, ::1] out,
):
    """Arrays are (positions, heads, head size)."""
    cdef Py_ssize_t n = q.shape[0], stride = round_up(n, PANEL) + 16, first, start, seen, panel, t, step, at
    cdef Py_ssize_t window = how.window
    cdef float scale = how.scale, cap = how.cap
    cdef bint causal = how.causal
    cdef int size = q.shape[2], wide = round_up(size, PANEL), group = q.shape[1] // k.shape[1], head, i
    cdef Scratch scratch = Scratch(stride * (2 * wide + TOKENS) + 2 * TOKENS * wide)
    cdef float* keys = scratch.words
    cdef float* values = keys + stride * wide
    cdef float* scores = values + stride * wide
    cdef float* queries = scores + TOKENS * stride
    cdef float* mixed = queries + TOKENS * wide
    cdef float shares[TOKENS]
    with nogil:
        pack_keys(&k[0, kv_head, 0], k.shape[1] * size, n, size, <vi*>keys)
        pack_values(&v[0, kv_head, 0], v.shape[1] * size, n, size, <vf*>values)
        for step in range(round_up(n, TOKENS) // TOKENS * group):
            first, head = step // group * TOKENS, kv_head * group + step % group
            start = max(first + 1 - window, 0) // PANEL * PANEL  # the keys that this tile of queries sees
            seen = (min(first + TOKENS, n) if causal else n) - start
            for t in range(TOKENS):
                memset(scores + t * stride, 0, 4 * round_up(seen, PANEL))
                for i in range(size):
                    queries[t * wide + i] = scale * q[min(first + t, n - 1), head, i]
            for panel in range(round_up(seen, PANEL) // PANEL):
                float_tile(
                    keys + (start + panel * PANEL) * size, queries, wide, size,
                    <vf*>(scores + panel * PANEL), stride // LANES,
                )
            for t in range(TOKENS):
                at = min(first + t + 1, n) - start
                shares[t] = 1 / soften(
                    scores + t * stride, at - window, at if causal else seen, round_up(seen, LANES), cap
                )
            memset(mixed, 0, 4 * TOKENS * wide)
            for panel in range(wide // PANEL):
                float_tile(
                    values + (panel * n + start) * PANEL, scores, stride, seen,
                    <vf*>(mixed + panel * PANEL), wide // LANES,
                )
            for t in range(min(TOKENS, n - first)):
                for i in range(size):
                    out[first + t, head, i] = shares[t] * mixed[t * wide + i]

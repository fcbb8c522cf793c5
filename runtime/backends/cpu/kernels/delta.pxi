# The gated delta rule. Each column of a head's (keys, values) state evolves alone, so a strip of them stays in cache.


cdef enum:
    STRIP_VECTORS = 4
    STRIP = LANES * STRIP_VECTORS

DELTA_STRIP = STRIP


cdef struct Delta:
    const float* q  # (rows, key heads, key size), as is k
    const float* k
    const float* v  # (rows, heads, value size), as is out
    float* out
    const float* log_decay  # (rows, heads), as is beta
    const float* beta
    const int64_t* key_of  # each head's key head
    Py_ssize_t rows, key_heads, key_size, heads, value_size, first_head, state_words
    float* states  # for each head: (strips, key size, STRIP)


cdef Delta read_delta(
    const float[:, :, ::1] q, const float[:, :, ::1] k, const float[:, :, ::1] v, const float[:, ::1] log_decay,
    const float[:, ::1] beta, const int64_t[::1] key_of,
):
    return Delta(
        &q[0, 0, 0], &k[0, 0, 0], &v[0, 0, 0], NULL, &log_decay[0, 0], &beta[0, 0], &key_of[0],
        q.shape[0], q.shape[1], q.shape[2], v.shape[1], v.shape[2], 0, 0, NULL,
    )


cdef inline float decay_of(float log_decay) noexcept nogil:
    return 0 if log_decay < -40 else expf(log_decay)  # denormal products are slow


cdef inline void load_strip(const float* row, Py_ssize_t left, vf* out) noexcept nogil:
    cdef int j
    for j in range(STRIP_VECTORS):
        out[j] = load_some(row + j * LANES, left - j * LANES, 0)


cdef inline void store_strip(float* row, Py_ssize_t left, const vf* x) noexcept nogil:
    cdef int j
    for j in range(STRIP_VECTORS):
        store_some(row + j * LANES, left - j * LANES, x[j])


cdef inline void read_state(const vf* state, const float* key, Py_ssize_t size, vf* out) noexcept nogil:
    """out = key · state"""
    cdef Py_ssize_t i
    cdef int j
    for j in range(STRIP_VECTORS):
        out[j] = splat(0)
    for i in range(size):
        for j in range(STRIP_VECTORS):
            out[j] = multiply_add(splat(key[i]), state[i * STRIP_VECTORS + j], out[j])


cdef inline void delta_step(
    const Delta* d, Py_ssize_t t, Py_ssize_t head, Py_ssize_t column, const vf* before, vf* after, vf* miss, vf* out
) noexcept nogil:
    """miss = v - k · decay state, then state = decay state + beta k miss, and out = q · state."""
    cdef Py_ssize_t at = t * d.heads + head, size = d.key_size, i
    cdef const float* q = d.q + (t * d.key_heads + d.key_of[head]) * size
    cdef const float* k = d.k + (q - d.q)
    cdef vf decay = splat(decay_of(d.log_decay[at])), entry
    cdef vf recalled[STRIP_VECTORS]
    cdef vf change[STRIP_VECTORS]
    cdef vf sums[STRIP_VECTORS]
    cdef int j
    read_state(before, k, size, recalled)
    load_strip(d.v + at * d.value_size + column, d.value_size - column, miss)
    for j in range(STRIP_VECTORS):
        miss[j] = miss[j] - decay * recalled[j]
        change[j] = splat(d.beta[at]) * miss[j]
        sums[j] = splat(0)
    for i in range(size):
        for j in range(STRIP_VECTORS):
            entry = multiply_add(splat(k[i]), change[j], decay * before[i * STRIP_VECTORS + j])
            sums[j] = multiply_add(splat(q[i]), entry, sums[j])
            after[i * STRIP_VECTORS + j] = entry
    for j in range(STRIP_VECTORS):
        out[j] = sums[j]


cdef void delta_head(const void* job, Py_ssize_t item) noexcept nogil:
    cdef const Delta* d = <const Delta*>job
    cdef Py_ssize_t head = d.first_head + item, strip, column, t
    cdef vf miss[STRIP_VECTORS]
    cdef vf out[STRIP_VECTORS]
    cdef vf* state
    for strip in range(round_up(d.value_size, STRIP) // STRIP):
        column = strip * STRIP
        state = <vf*>(d.states + item * d.state_words + column * d.key_size)
        for t in range(d.rows):
            delta_step(d, t, head, column, state, state, miss, out)
            store_strip(d.out + (t * d.heads + head) * d.value_size + column, d.value_size - column, out)


def delta_rule(
    q, k, v, log_decay, beta, key_of, int first_head, float[:, ::1] states, team, float[:, :, ::1] out
):
    """One sequence, through as many heads from `first_head` on as there are states."""
    cdef Delta d = read_delta(q, k, v, log_decay, beta, key_of)
    cdef Crew* crew = crew_of(team)
    d.out = &out[0, 0, 0]
    d.first_head = first_head
    d.states = &states[0, 0]
    d.state_words = states.shape[1]
    with nogil:
        share_out(crew, delta_head, &d, states.shape[0])


cdef inline float dot_strips(const vf* a, const vf* b) noexcept nogil:
    cdef vf total = splat(0)
    cdef int j
    for j in range(STRIP_VECTORS):
        total = multiply_add(a[j], b[j], total)
    return lane_sum(total)


def delta_rule_back(
    q, k, v, log_decay, beta, key_of, const float[:, :, ::1] gradient, int head,
    float[:, :, ::1] at_q, float[:, :, ::1] at_k, float[:, :, ::1] at_v, float[:, ::1] at_decay, float[:, ::1] at_beta,
):
    """Adds one head's gradients, for a sequence with no past. `at_q` and `at_k` have a row for each head."""
    cdef Delta d = read_delta(q, k, v, log_decay, beta, key_of)
    cdef Py_ssize_t size = d.key_size, span = size * STRIP_VECTORS, strip, column, t, i
    cdef Scratch scratch = Scratch(((d.rows + 2) * size + d.rows) * STRIP)
    cdef vf* slopes = <vf*>scratch.words  # the gradient at the state
    cdef vf* states = slopes + span  # before each row, and after the last
    cdef vf* misses = states + (d.rows + 1) * span
    cdef vf at_out[STRIP_VECTORS]
    cdef vf at_miss[STRIP_VECTORS]
    cdef vf* before
    cdef vf* miss
    cdef vf* slope
    cdef const float* query
    cdef const float* key
    cdef vf decay, strength, at_key, at_log
    cdef int j
    with nogil:
        for strip in range(round_up(d.value_size, STRIP) // STRIP):
            column = strip * STRIP
            memset(slopes, 0, 2 * span * sizeof(vf))
            for t in range(d.rows):
                before = states + t * span
                delta_step(&d, t, head, column, before, before + span, misses + t * STRIP_VECTORS, at_out)
            for t in range(d.rows - 1, -1, -1):
                query = d.q + (t * d.key_heads + d.key_of[head]) * size
                key = d.k + (query - d.q)
                before = states + t * span
                miss = misses + t * STRIP_VECTORS
                decay = splat(decay_of(d.log_decay[t * d.heads + head]))
                strength = splat(d.beta[t * d.heads + head])
                load_strip(&gradient[t, head, column], d.value_size - column, at_out)
                for i in range(size):
                    at_q[t, head, i] += dot_strips(before + span + i * STRIP_VECTORS, at_out)
                    for j in range(STRIP_VECTORS):
                        slopes[i * STRIP_VECTORS + j] += splat(query[i]) * at_out[j]
                read_state(slopes, key, size, at_miss)
                at_beta[t, head] += dot_strips(at_miss, miss)
                for j in range(STRIP_VECTORS):
                    at_miss[j] = strength * at_miss[j]
                store_strip(&at_v[t, head, column], d.value_size - column, at_miss)
                at_log = splat(0)
                for i in range(size):
                    slope = slopes + i * STRIP_VECTORS
                    at_key = splat(0)
                    for j in range(STRIP_VECTORS):
                        at_key += strength * miss[j] * slope[j] - decay * at_miss[j] * before[i * STRIP_VECTORS + j]
                        slope[j] = decay * (slope[j] - splat(key[i]) * at_miss[j])
                        at_log = multiply_add(slope[j], before[i * STRIP_VECTORS + j], at_log)
                    at_k[t, head, i] += lane_sum(at_key)
                at_decay[t, head] += lane_sum(at_log)

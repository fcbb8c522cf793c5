# Which experts a token goes to, and how much each one's result counts.


def sigmoid_of_dot(const float[:, ::1] x, const float[::1] weight, float[::1] out):
    cdef Py_ssize_t n = x.shape[1], t, k
    cdef vf total
    with nogil:
        for t in range(x.shape[0]):
            total = splat(0)
            for k in range(round_up(n, LANES) // LANES):
                total += load_some(&x[t, k * LANES], n - k * LANES, 0) * load_some(&weight[k * LANES], n - k * LANES, 0)
            out[t] = sigmoid(lane_sum(total))


cdef inline float sigmoid(float x) noexcept nogil:
    return 1 / (1 + expf(-x))


cdef void mark_greatest(const float* x, Py_ssize_t n, Py_ssize_t count, uint8_t* marked) noexcept nogil:
    """Marks `count` more, the earlier of equals. It marks that many even among NaN."""
    cdef Py_ssize_t best, i, _round
    for _round in range(count):
        best = 0
        while marked[best]:
            best += 1
        for i in range(best + 1, n):
            if x[i] > x[best] and not marked[i]:
                best = i
        marked[best] = True


cdef void score_experts(const float* logits, const float* bias, Py_ssize_t n, bint sigmoids, float* out) noexcept nogil:
    cdef float peak = greatest_of(logits, n), total = 0
    cdef Py_ssize_t i
    for i in range(n):
        out[i] = sigmoid(logits[i]) if sigmoids else expf(logits[i] - peak)
        total += out[i]
    for i in range(n):
        out[i] = (out[i] if sigmoids else out[i] / total) + (bias[i] if bias else 0)


cdef void keep_groups(float* scores, Py_ssize_t n, int groups, int used, float* sums, uint8_t* marked) noexcept nogil:
    """A group is judged by its two best experts. Those of the groups that lose get the least score."""
    cdef Py_ssize_t size = max(n // groups, 1), group, i
    for group in range(groups):
        memset(marked, 0, size)
        mark_greatest(scores + group * size, size, min(size, 2), marked)
        sums[group] = 0
        for i in range(size):
            sums[group] += scores[group * size + i] if marked[i] else 0
    memset(marked, 0, <unsigned int>groups)
    mark_greatest(sums, groups, used, marked)
    for i in range(n):
        if not marked[i // size]:
            scores[i] = LEAST


def choose_experts(const float[:, ::1] logits, const float[::1] bias, routing, int64_t[:, ::1] choices):
    """Each token's experts, in their own order."""
    cdef Py_ssize_t n = logits.shape[1], t, expert, found
    cdef int groups = routing.groups, groups_used = routing.groups_used
    cdef bint sigmoids = routing.sigmoid
    cdef const float* offsets = NULL
    cdef Scratch scratch = Scratch(3 * n)
    cdef float* scores = scratch.words
    cdef uint8_t* marked = <uint8_t*>(scores + 2 * n)
    if bias is not None:
        offsets = &bias[0]
    with nogil:
        for t in range(logits.shape[0]):
            if offsets or groups > 1:
                score_experts(&logits[t, 0], offsets, n, sigmoids, scores)
            else:  # the logits are in the order of the scores
                memcpy(scores, &logits[t, 0], 4 * n)
            if groups > 1:
                keep_groups(scores, n, groups, groups_used, scores + n, marked)
            memset(marked, 0, <unsigned int>n)
            mark_greatest(scores, n, choices.shape[1], marked)
            found = 0
            for expert in range(n):
                if marked[expert]:
                    choices[t, found] = expert
                    found += 1


def share_experts(
    const float[:, ::1] logits, const int64_t[:, ::1] choices, routing, const float[::1] scales, float[:, ::1] shares
):
    """The softmax or sigmoid at the chosen experts, renormalised among them if asked, times each one's scale."""
    cdef bint sigmoids = routing.sigmoid, renormalise = routing.renormalise
    cdef Py_ssize_t n = logits.shape[1], used = choices.shape[1], t, i
    cdef float peak, total, logit
    with nogil:
        for t in range(logits.shape[0]):
            peak = LEAST if renormalise else greatest_of(&logits[t, 0], n)
            for i in range(used):
                peak = max(peak, logits[t, choices[t, i]])
            total = 0
            for i in range(used):
                logit = logits[t, choices[t, i]]
                shares[t, i] = sigmoid(logit) if sigmoids else expf(logit - peak)
                total += shares[t, i]
            if sigmoids:
                total = max(total, <float>6.103515625e-5) if renormalise else 1  # llama.cpp's floor
            elif not renormalise:
                total = 0
                for i in range(n):
                    total += expf(logits[t, i] - peak)
            for i in range(used):
                shares[t, i] = scales[choices[t, i]] * shares[t, i] / total

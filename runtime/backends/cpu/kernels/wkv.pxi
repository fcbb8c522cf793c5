# RWKV's recurrence. A head's state is (keys, values).


cdef void wkv_head(
    const float[:, :, ::1] r, const float[:, :, ::1] k, const float[:, :, ::1] v, const float[:, :, ::1] w,
    const float* bonus, Py_ssize_t head, float* decay, float[:, :, ::1] out,
) noexcept nogil:
    """out = r · (state + bonus k v), then state = exp(-exp(w)) state + k v. The state follows the scratch `decay`."""
    cdef int size = r.shape[2], panels = round_up(size, PANEL) // PANEL, panel, i, j, at
    cdef vf* state
    cdef vf values[PANEL_VECTORS]
    cdef vf sums[PANEL_VECTORS]
    cdef vf own, rate
    cdef Py_ssize_t t
    for t in range(r.shape[0]):
        own = splat(0)
        for j in range(round_up(size, LANES) // LANES):
            at = j * LANES
            rate = exponential(load_some(&w[t, head, at], size - at, 0))
            store(decay + at, exponential(maximum(-rate, splat(-40))))
            own = multiply_add(
                load_some(&r[t, head, at], size - at, 0) * load_some(&k[t, head, at], size - at, 0),
                load_some(&bonus[at], size - at, 0), own,
            )
        own = splat(lane_sum(own))
        state = <vf*>(decay + panels * PANEL)
        for panel in range(panels):
            for j in range(PANEL_VECTORS):
                at = panel * PANEL + j * LANES
                values[j] = load_some(&v[t, head, 0] + at, size - at, 0)
                sums[j] = own * values[j]
            for i in range(size):
                for j in range(PANEL_VECTORS):
                    sums[j] = multiply_add(splat(r[t, head, i]), state[j], sums[j])
                    state[j] = multiply_add(splat(decay[i]), state[j], splat(k[t, head, i]) * values[j])
                state += PANEL_VECTORS
            for j in range(PANEL_VECTORS):
                at = panel * PANEL + j * LANES
                store_some(&out[t, head, 0] + at, size - at, sums[j])


def wkv(
    const float[:, :, ::1] r, const float[:, :, ::1] k, const float[:, :, ::1] v, const float[:, :, ::1] w,
    const float[:, ::1] bonus, int first_head, float[:, ::1] states, float[:, :, ::1] out,
):
    """One sequence, through as many heads from `first_head` on as there are states. Arrays are (rows, heads, size)."""
    cdef Py_ssize_t item
    with nogil:
        for item in range(states.shape[0]):
            wkv_head(r, k, v, w, &bonus[first_head + item, 0], first_head + item, &states[item, 0], out)

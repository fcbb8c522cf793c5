# Kernels that take one token's row at a time.
from libc.math cimport expf, logf
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from ggufsmith.core.simd cimport clamp, exponential, if_less, minimum


cdef float LEAST = -3e38


def normalise(const float[:, ::1] x, const float[::1] weight, float epsilon, bint centre, float[:, ::1] out):
    """RMS norm, or layer norm without its bias if `centre`."""
    cdef Py_ssize_t n = x.shape[1], t, k, i
    cdef vf total, value
    cdef float mean = 0, scale
    with nogil:
        for t in range(x.shape[0]):
            if centre:
                total = splat(0)
                for k in range(round_up(n, LANES) // LANES):
                    total = total + load_some(&x[t, k * LANES], n - k * LANES, 0)
                mean = lane_sum(total) / n
            total = splat(0)
            for k in range(round_up(n, LANES) // LANES):
                value = load_some(&x[t, k * LANES], n - k * LANES, mean) - splat(mean)
                total = multiply_add(value, value, total)
            scale = 1 / sqrtf(lane_sum(total) / n + epsilon)
            for i in range(n):
                out[t, i] = (x[t, i] - mean) * scale * weight[i]


cdef enum:  # as `Activation` numbers them
    SILU
    GELU
    CLAMPED_SILU

cdef float CLAMP = 7, SHARPNESS = 1.702  # of gpt-oss's SwiGLU
cdef float GELU_LINEAR = 1.5957691216057308, GELU_CUBIC = 0.07135481627260025


cdef inline vf logit_of(vf gate, int kind) noexcept nogil:
    """Each activation is gate * sigmoid(logit). GELU's (1 + tanh(u)) / 2 is the sigmoid of 2u."""
    if kind == GELU:
        return gate * multiply_add(gate * gate, splat(GELU_CUBIC), splat(GELU_LINEAR))
    return gate * splat(SHARPNESS) if kind == CLAMPED_SILU else gate


cdef inline vf logit_slope(vf gate, int kind) noexcept nogil:
    if kind == GELU:
        return multiply_add(gate * gate, splat(3 * GELU_CUBIC), splat(GELU_LINEAR))
    return splat(SHARPNESS if kind == CLAMPED_SILU else 1)


def activate(float[::1] x, const float[::1] gates, int kind):
    """x *= f(gates) in place, or x = f(x) without gates."""
    cdef Py_ssize_t n = x.shape[0], k, i
    cdef bint gated = gates is not None
    cdef vf value, gate
    with nogil:
        for k in range(round_up(n, LANES) // LANES):
            i = k * LANES
            value = gate = load_some(&x[i], n - i, 0)
            if gated:
                gate = load_some(&gates[i], n - i, 0)
                if kind == CLAMPED_SILU:
                    gate = minimum(splat(CLAMP), gate)
                    value = minimum(splat(CLAMP), maximum(splat(-CLAMP), value)) + splat(1)
                value = value * gate
            store_some(&x[i], n - i, value / (splat(1) + exponential(-logit_of(gate, kind))))


def activate_back(float[::1] x, float[::1] gates, int kind, const float[::1] gradient):
    """Replaces both inputs of a gated activation with their gradients."""
    cdef Py_ssize_t n = x.shape[0], k, i
    cdef vf value, gate, share, slope, at_value, at_gate
    with nogil:
        for k in range(round_up(n, LANES) // LANES):
            i = k * LANES
            value = load_some(&x[i], n - i, 0)
            gate = load_some(&gates[i], n - i, 0)
            at_value = at_gate = load_some(&gradient[i], n - i, 0)
            if kind == CLAMPED_SILU:
                at_gate = if_less(splat(CLAMP), gate, splat(0), at_gate)
                at_value = if_less(splat(CLAMP), absolute(value), splat(0), at_value)
                gate = minimum(splat(CLAMP), gate)
                value = clamp(value, -CLAMP, CLAMP) + splat(1)
            share = splat(1) / (splat(1) + exponential(minimum(-logit_of(gate, kind), splat(40))))
            slope = share * multiply_add(gate * (splat(1) - share), logit_slope(gate, kind), splat(1))
            store_some(&x[i], n - i, at_value * gate * share)
            store_some(&gates[i], n - i, at_gate * value * slope)


def convolve(
    const float[:, ::1] x, const float[:, ::1] taps, const int64_t[::1] previous, float[:, ::1] history, bint keep,
    float[:, ::1] out,
):
    """A causal filter for each column, whose last tap meets the row itself.

    `previous` has each row's predecessor, and repeats over x. Before -1 come the rows of `history`, from its end,
    which then takes the last rows of x if `keep`.
    """
    cdef Py_ssize_t n = x.shape[1], kept = history.shape[0], t, tap, first, row, i
    cdef const float* source
    cdef const float* weights
    cdef float* target
    with nogil:
        for t in range(x.shape[0]):
            row = t % previous.shape[0]
            first = t - row
            target = &out[t, 0]
            memset(target, 0, 4 * n)
            for tap in range(kept, -1, -1):
                source = &x[first + row, 0] if row >= 0 else &history[kept + row, 0]
                weights = &taps[tap, 0]
                for i in range(n):
                    target[i] += weights[i] * source[i]
                row = previous[row] if row >= 0 else row - 1
        for t in range(kept if keep else 0):
            row = x.shape[0] - kept + t
            memcpy(&history[t, 0], &x[row, 0] if row >= 0 else &history[kept + row, 0], 4 * n)


cdef inline void turn(float* x, const float* cos, const float* sin, int pairs, int step, int gap) noexcept nogil:
    cdef int j
    cdef float first, second
    for j in range(pairs):
        first = x[j * step]
        second = x[j * step + gap]
        x[j * step] = first * cos[j] - second * sin[j]
        x[j * step + gap] = first * sin[j] + second * cos[j]


def rotate(float[:, :, ::1] x, const float[:, ::1] cos, const float[:, ::1] sin, bint halves):
    """x is (tokens, heads, head size), and the angles are (positions in a sequence, pairs)."""
    cdef Py_ssize_t t, head, at
    cdef int pairs = cos.shape[1]
    with nogil:
        for t in range(x.shape[0]):
            at = t % cos.shape[0]
            for head in range(x.shape[1]):
                if halves:
                    turn(&x[t, head, 0], &cos[at, 0], &sin[at, 0], pairs, 1, pairs)
                else:
                    turn(&x[t, head, 0], &cos[at, 0], &sin[at, 0], pairs, 2, 1)


def add_rows(float[:, ::1] x, const int64_t[::1] rows, const float[::1] gains, const float[:, ::1] y):
    """x[rows] += gains * y, row by row."""
    cdef Py_ssize_t t, i
    cdef float* target
    cdef float gain
    with nogil:
        for t in range(y.shape[0]):
            target = &x[rows[t], 0]
            gain = gains[t]
            for i in range(y.shape[1]):
                target[i] += gain * y[t, i]


def add_bias(float[:, ::1] x, const float[:, ::1] biases, const int64_t[::1] index):
    cdef Py_ssize_t t, i
    if not 0 <= index[0] < biases.shape[0]:
        raise ValueError("no such bias")
    cdef const float* bias = &biases[index[0], 0]
    with nogil:
        for t in range(x.shape[0]):
            for i in range(x.shape[1]):
                x[t, i] += bias[i]


cdef inline float greatest_of(const float* x, Py_ssize_t n) noexcept nogil:
    cdef vf peak = splat(LEAST)
    cdef Py_ssize_t k
    for k in range(round_up(n, LANES) // LANES):
        peak = maximum(peak, load_some(x + k * LANES, n - k * LANES, LEAST))
    return lane_max(peak)


def log_softmax(float[:, ::1] x):
    """In place."""
    cdef Py_ssize_t n = x.shape[1], t, start, k, i
    cdef float peak, log_total
    cdef double total
    cdef vf part
    with nogil:
        for t in range(x.shape[0]):
            peak = greatest_of(&x[t, 0], n)
            total = 0
            for start in range(0, n, 256):  # short float sums, so that the tail is not lost
                part = splat(0)
                for k in range(round_up(min(n - start, 256), LANES) // LANES):
                    i = start + k * LANES
                    part = part + exponential(load_some(&x[t, i], n - i, LEAST) - splat(peak))
                total += lane_sum(part)
            log_total = logf(total)
            for i in range(n):
                x[t, i] = x[t, i] - peak - log_total


def divergence(const float[:, ::1] base, const float[:, ::1] other, float floor, double[::1] out):
    """KL(base || other) of log-probabilities, over the base's entries above `floor`."""
    cdef Py_ssize_t n = base.shape[1], t, k
    cdef vf total, p, q
    with nogil:
        for t in range(base.shape[0]):
            total = splat(0)
            for k in range(round_up(n, LANES) // LANES):
                p = load_some(&base[t, k * LANES], n - k * LANES, floor)
                q = load_some(&other[t, k * LANES], n - k * LANES, floor)
                total = total + if_less(splat(floor), p, exponential(p) * (p - q), splat(0))
            out[t] = lane_sum(total)

# Kernels that take one token's row at a time.
from libc.math cimport expf, logf
from libc.stdint cimport int64_t

from ggufsmith.core.simd cimport exponential, if_less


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


def activate(float[::1] x, const float[::1] gate, bint gelu):
    """x *= f(gate) in place, or x = f(x) without a gate. f is SiLU, or GELU in its tanh form."""
    cdef Py_ssize_t n = x.shape[0], k, i
    cdef bint gated = gate is not None
    cdef vf value, slope
    with nogil:
        for k in range(round_up(n, LANES) // LANES):
            i = k * LANES
            value = slope = load_some(&x[i], n - i, 0)
            if gated:
                slope = load_some(&gate[i], n - i, 0)
                value = value * slope
            if gelu:  # (1 + tanh(u)) / 2 is the sigmoid of 2u
                slope = slope * multiply_add(slope * slope, splat(0.07135481627260025), splat(1.5957691216057308))
            store_some(&x[i], n - i, value / (splat(1) + exponential(-slope)))


cdef inline void turn(float* x, const float* cos, const float* sin, int pairs, int step, int gap) noexcept nogil:
    cdef int j
    cdef float first, second
    for j in range(pairs):
        first, second = x[j * step], x[j * step + gap]
        x[j * step], x[j * step + gap] = first * cos[j] - second * sin[j], first * sin[j] + second * cos[j]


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
            target, gain = &x[rows[t], 0], gains[t]
            for i in range(y.shape[1]):
                target[i] += gain * y[t, i]


def add_bias(float[:, ::1] x, const float[::1] bias):
    cdef Py_ssize_t t, i
    with nogil:
        for t in range(x.shape[0]):
            for i in range(x.shape[1]):
                x[t, i] += bias[i]


def sigmoid_of_dot(const float[:, ::1] x, const float[::1] weight, float[::1] out):
    cdef Py_ssize_t n = x.shape[1], t, k
    cdef vf total
    with nogil:
        for t in range(x.shape[0]):
            total = splat(0)
            for k in range(round_up(n, LANES) // LANES):
                total += load_some(&x[t, k * LANES], n - k * LANES, 0) * load_some(&weight[k * LANES], n - k * LANES, 0)
            out[t] = 1 / (1 + expf(-lane_sum(total)))


def choose_experts(const float[:, ::1] logits, int64_t[:, ::1] choices):
    """Each token's greatest logits, the earlier of equals, in the experts' own order."""
    cdef Py_ssize_t n = logits.shape[1], used = choices.shape[1], t, expert, other, ahead, found
    with nogil:
        for t in range(logits.shape[0]):
            found = 0
            for expert in range(n):
                ahead = 0
                for other in range(n):
                    ahead += (logits[t, other] > logits[t, expert]) | (
                        (logits[t, other] == logits[t, expert]) & (other < expert)
                    )
                if ahead < used and found < used:  # NaN can put more than that ahead of none
                    choices[t, found], found = expert, found + 1


def share_experts(
    const float[:, ::1] logits, const int64_t[:, ::1] choices, bint renormalise, float gain, float[:, ::1] shares
):
    """The softmax at the chosen experts, taken over them alone if `renormalise`, times a gain."""
    cdef Py_ssize_t t, i
    cdef float peak, total
    with nogil:
        for t in range(logits.shape[0]):
            peak, total = LEAST if renormalise else greatest_of(&logits[t, 0], logits.shape[1]), 0
            for i in range(choices.shape[1]):
                peak = max(peak, logits[t, choices[t, i]])
            for i in range(choices.shape[1] if renormalise else logits.shape[1]):
                total += expf(logits[t, choices[t, i] if renormalise else i] - peak)
            for i in range(choices.shape[1]):
                shares[t, i] = gain * expf(logits[t, choices[t, i]] - peak) / total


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
            peak, total = greatest_of(&x[t, 0], n), 0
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

# Rounding to lattice points: the exact nearest point for a scale, and the search for scales.
from libc.stdint cimport int64_t, uint16_t
from libc.string cimport memcpy, memset

from ggufsmith.core.simd cimport LANES, least_of, square_root
from ggufsmith.quant.formats.layout cimport SPAN
from ggufsmith.quant.formats.points cimport EVEN, GROUP_SHIFT, SUB_SHIFT, Points, read_points


cdef enum:
    SLOTS = 1024
    TERM_TOP = 8191  # eight terms fill the upper half of a slot, and the pattern is summed in the lower


cdef struct Finder:  # a `search.PointSearch`
    Points points
    const uint16_t* steps
    int sums, minimums, answers, n_guesses
    const float* guesses
    float levels[8]
    const uint8_t* heights


cdef struct Run:  # one sub-block, in the order in which its columns are visited
    const vf* x
    const float* updates    # [SPAN * k + j]: how much of column j's error column k takes; NULL without feedback
    const float* costs     # of a squared error in each column
    const int64_t* places  # where in its span each column is stored
    int count


cdef struct Choice:
    vf levels[32]  # in visiting order
    vf loss, scale


cdef Finder read_finder(search):
    """The result points into `search`."""
    cdef Finder s
    cdef bytes steps, guesses, heights
    memset(&s, 0, sizeof(s))
    if search is not None:
        steps = search.circuit.steps
        guesses = search.guesses
        heights = search.heights
        s.points = read_points(search.lattice)
        s.heights = heights
        s.steps = <const uint16_t*><const char*>steps
        s.sums = search.circuit.sums
        s.minimums = search.circuit.minimums
        s.answers = len(steps) // 4 - s.sums - s.minimums
        s.guesses = <const float*><const char*>guesses
        s.n_guesses = len(guesses) // 4
        for index, level in enumerate(search.lattice.levels):
            s.levels[index] = level
    return s


cdef inline void fill_terms(
    const Finder* s, const vf* t, const float* costs, int dimensions, int n_levels, vi* slots
) noexcept nogil:
    """Each level's error beyond the best level's, as an integer. Four squared steps of every column fill it."""
    cdef float step = <float>(s.points.last - s.points.first) / (n_levels - 1), total = 0
    cdef vf errors[8]
    cdef vf least, cost
    cdef int j, level
    for j in range(dimensions):
        total += costs[j]
    for j in range(dimensions):
        least = splat(3e38)
        cost = splat(costs[j] / total * TERM_TOP / (4 * step * step))
        for level in range(n_levels):
            errors[level] = (t[j] - splat(s.levels[level])) * (t[j] - splat(s.levels[level]))
            least = minimum(least, errors[level])
        for level in range(n_levels):
            slots[j * n_levels + level] = to_int(
                minimum(multiply_add(errors[level] - least, cost, splat(0.9)), splat(TERM_TOP))
            ) << 16 | level << (16 // dimensions * j)


cdef inline vi slot(const vi* slots, size_t place) noexcept nogil:
    """A quarter of a vector is a stride that an address can hold, where a whole one would need a shift."""
    return (<const vi*>(<const uint8_t*>slots + place * LANES))[0]


cdef void nearest_point(const Finder* s, vf* t, const float* costs) noexcept nogil:
    """Replace the coordinates with those of the point at the least weighted distance."""
    cdef vi slots[SLOTS]
    cdef vi best = splat_bits(0xffffffffU)
    cdef vi* out = slots + s.points.dimensions * s.points.n_levels
    cdef const uint16_t* step = s.steps
    cdef Py_ssize_t i, sums = s.sums, filled = sums + s.minimums
    cdef int j, bits = 16 // s.points.dimensions
    if s.points.dimensions == 8:
        fill_terms(s, t, costs, 8, 3, slots)
    else:
        fill_terms(s, t, costs, 4, 8, slots)
    for i in range(sums):
        out[i] = slot(slots, step[2 * i]) + slot(slots, step[2 * i + 1])
    for i in range(sums, filled):
        out[i] = least_of(slot(slots, step[2 * i]), slot(slots, step[2 * i + 1]))
    for i in range(filled, filled + s.answers):
        best = least_of(best, slot(slots, step[2 * i]) + slot(slots, step[2 * i + 1]))
    for j in range(s.points.dimensions):
        t[j] = to_float(look_up(s.heights, best >> (bits * j) & (1 << bits) - 1)) + splat(s.points.first)


cdef vf round_group(const Finder* s, const vf* t, const float* costs, float shift, vf* levels) noexcept nogil:
    """The levels for eight values, which are in units of the scale. Returns their weighted squared error."""
    cdef vi signs[8]
    cdef vi odd = splat_bits(0), cheapest = splat_bits(0xffffffffU), flip
    cdef vf price, loss = splat(0)
    cdef int j
    for j in range(8):
        signs[j] = bits_of(t[j]) & splat_bits(0 if shift else 0x80000000U)
        levels[j] = from_bits(bits_of(t[j] - splat(shift)) ^ signs[j])
    if s.points.signs == EVEN:  # the weight that loses least by it takes the wrong sign
        for j in range(8):
            price = splat(costs[j]) * levels[j] * (levels[j] + splat(3 * s.points.first))
            odd = odd ^ signs[j]
            cheapest = least_of(cheapest, bits_of(price) >> 3 << 3 | j)
        for j in range(8):
            flip = odd & (cheapest & 7 ^ j) - 1
            signs[j] = signs[j] ^ flip
            levels[j] = from_bits(bits_of(levels[j]) ^ flip)
    for j in range(8 // s.points.dimensions):
        nearest_point(s, levels + 4 * j, costs + 4 * j)
    for j in range(8):
        levels[j] = from_bits(bits_of(levels[j]) ^ signs[j]) + splat(shift)
        loss = multiply_add((t[j] - levels[j]) * splat(costs[j]), t[j] - levels[j], loss)
    return loss


cdef void run_points(const Finder* s, const Run* run, vf scale, float shift, Choice* out) noexcept nogil:
    """Round a sub-block group by group, each after it has taken up the errors before it."""
    cdef vf x[32]
    cdef vf t[8]
    cdef vf levels[8]
    cdef vf others[8]
    cdef float costs[8]
    cdef vf loss, other_loss, error, per_scale = quotient(splat(1), scale)
    cdef int first, j, k
    memcpy(x, run.x, run.count * sizeof(vf))
    out.loss = splat(0)
    out.scale = scale
    for first in range(0, run.count, 8):
        for j in range(first, first + 8):
            t[run.places[j] & 7], costs[run.places[j] & 7] = clamp(x[j] * per_scale, -1e3, 1e3), run.costs[j]
        loss = round_group(s, t, costs, shift, levels)
        if s.points.signs == GROUP_SHIFT:
            other_loss = round_group(s, t, costs, -shift, others)
            for j in range(8):
                levels[j] = if_less(other_loss, loss, others[j], levels[j])
        for j in range(first, first + 8):
            out.levels[j] = levels[run.places[j] & 7]
            error = x[j] - scale * out.levels[j]
            out.loss = multiply_add(error * error, splat(run.costs[j]), out.loss)
            if run.updates:
                for k in range(j + 1, run.count):
                    x[k] = multiply_add(error, splat(run.updates[SPAN * k + j]), x[k])


cdef inline Sums sums_over(const Run* run, const vf* levels) noexcept nogil:
    cdef Sums sums = Sums(splat(0), splat(0), splat(0))
    cdef int j
    for j in range(run.count):
        sums.qq = multiply_add(splat(run.costs[j]) * levels[j], levels[j], sums.qq)
        sums.xq = multiply_add(splat(run.costs[j]) * levels[j], run.x[j], sums.xq)
    return sums


cdef inline void keep_better(const Run* run, const Choice* choice, Choice* best) noexcept nogil:
    cdef int j
    for j in range(run.count):
        best.levels[j] = if_less(choice.loss, best.loss, choice.levels[j], best.levels[j])
    best.scale = if_less(choice.loss, best.loss, choice.scale, best.scale)
    best.loss = minimum(choice.loss, best.loss)


cdef vf free_scale(const Finder* s, Run run) noexcept nogil:
    """The best least-squares scale among the guesses, without feedback.

    The shifted lattices have nearly a third of all patterns, so plain rounding stands in for their search.
    """
    cdef Choice choice
    cdef Sums sums
    cdef vf power = splat(0), best = splat(0), most = splat(0), size, scale
    cdef float total = 0
    cdef int guess, j
    for j in range(run.count):
        power = multiply_add(run.x[j] * run.x[j], splat(run.costs[j]), power)
        total = total + run.costs[j]
    size = square_root(square_root(power / splat(total)) * peak_of(run.x, run.count)) / splat(s.points.last)
    run.updates = NULL
    for guess in range(s.n_guesses):
        scale = size * splat(s.guesses[guess])
        if s.points.signs >= GROUP_SHIFT:
            scale = quotient(splat(0.125), scale)
            for j in range(run.count):
                choice.levels[j] = nearest(clamp(run.x[j] * scale, -1, 1)) * splat(8)
        else:
            run_points(s, &run, scale, 0, &choice)
        sums = sums_over(&run, choice.levels)
        scale = quotient(sums.xq, sums.qq)
        best = if_less(most, scale * sums.xq, absolute(scale), best)
        most = maximum(most, scale * sums.xq)
    return best


cdef void fit_point_unit(const Layout* f, const Finder* s, Run whole, Span* span, vf* scales) noexcept nogil:
    """Set `d`, so that the greatest multiple of it covers the sub-blocks' free scales."""
    cdef int sub, first
    for sub in range(SPAN // f.sub):
        first = sub * f.sub
        scales[sub] = free_scale(s, Run(whole.x + first, NULL, whole.costs + first, whole.places + first, f.sub))
    span.d[0] = storable(peak_of(scales, SPAN // f.sub) * splat(1 / f.unit / (2 * f.top_scale + 1)))


cdef Sums choose_points(
    const Layout* f, const Finder* s, const Run* run, vf free, int n_trials, Span* span
) noexcept nogil:
    """Store the best of the storable scales around `free`, and its codes. Gives sums in units of `d`."""
    cdef vf d = unit_of(f, span.d[0]), multiple
    cdef vf lowest = nearest(clamp(quotient(free, d + d) - splat(0.5 * n_trials), 0, f.top_scale + 1 - n_trials))
    cdef Choice best, choice
    cdef Sums sums
    cdef int trial, j, sides = 2 if s.points.signs == SUB_SHIFT else 1
    cdef float shift = s.points.signs >= GROUP_SHIFT
    run_points(s, run, d * (lowest + lowest + splat(1)), shift, &best)
    for trial in range(1, n_trials * sides):
        multiple = lowest + lowest + splat(trial // sides * 2 + 1)
        run_points(s, run, d * multiple, -shift if trial % sides else shift, &choice)
        keep_better(run, &choice, &best)
    multiple = nearest(clamp(quotient(best.scale, d), 1, 2 * f.top_scale + 1))
    span.scales[run.places[0] // f.sub] = to_int(multiple) >> 1
    for j in range(run.count):
        span.codes[run.places[j] >> 2] |= to_int(best.levels[j] - splat(f.lowest)) << (8 * (run.places[j] & 3))
    sums = sums_over(run, best.levels)
    return Sums(sums.q, sums.qq * multiple * multiple, sums.xq * multiple)


cdef void fit_points(const Layout* f, const Finder* s, const vf* x, const float* costs, Span* span) noexcept nogil:
    """Fill a zeroed span, without feedback."""
    cdef int64_t in_order[SPAN]
    cdef const int64_t* places = &in_order[0]
    cdef vf scales[16]
    cdef vf xq = splat(0), qq = splat(0)
    cdef Sums sums
    cdef Run run
    cdef int i
    for i in range(SPAN):
        in_order[i] = i
    fit_point_unit(f, s, Run(x, NULL, costs, places, SPAN), span, scales)
    for i in range(SPAN // f.sub):
        run = Run(x + i * f.sub, NULL, costs + i * f.sub, places + i * f.sub, f.sub)
        sums = choose_points(f, s, &run, scales[i], 1, span)
        xq = xq + sums.xq
        qq = qq + sums.qq
    span.d[0] = storable(maximum(quotient(xq, qq), splat(0)) * splat(1 / f.unit))

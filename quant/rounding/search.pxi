# The search for scales. Each lane holds another row, so nothing is summed across lanes.
from libc.stdint cimport uint8_t

from ggufsmith.core.simd cimport (
    absolute, below, bits_of, clamp, from_bits, from_half, if_less, look_up, maximum, minimum, multiply_add, nearest,
    nearest_within, quotient, splat, splat_bits, to_float, to_half, to_int, vf, vi,
)
from ggufsmith.quant.formats.layout cimport Layout, Span, unit_of


cdef enum:
    PAIR = 2  # candidates tried together, to hide the latency of their sums


cdef struct Grid:  # a `search.Grid`: the levels to round to, and the candidates to try
    int low, high
    bint has_offset, offset_can_rise, is_float4
    int n_candidates
    const float* candidates  # (n, 2): the levels on which the least and the greatest value land
    const uint8_t* level_table
    const uint8_t* thresholds
    float curve[4]


# The kinds of grid. These structs only select a specialisation of a loop.
cdef struct Even:
    char unused


cdef struct EvenWithOffset:
    char unused


cdef struct Codebook:
    char unused


cdef struct Float4:
    char unused


ctypedef fused Kind:
    Even
    EvenWithOffset
    Codebook
    Float4


cdef struct Line:  # value = scale * level + offset
    vf scale, offset


cdef struct Values:  # what is being fitted, with the weighted sums that do not depend on the levels
    const vf* x
    const vf* weight
    int count
    vf w, wx


cdef struct Sums:  # weighted sums over values x and their levels q
    vf q, qq, xq


cdef Grid read_grid(grid):
    """The result points into `grid`."""
    cdef bytes candidates = grid.candidates, table = grid.level_table, thresholds = grid.thresholds
    cdef Grid g
    g.low = grid.low
    g.high = grid.high
    g.has_offset = grid.has_offset
    g.offset_can_rise = grid.offset_can_rise
    g.n_candidates = len(candidates) // 8
    g.candidates = <const float*><const char*>candidates
    g.level_table = NULL
    g.thresholds = thresholds
    if table:
        g.level_table = table
    g.curve = grid.curve
    g.is_float4 = grid.is_float4
    return g


cdef inline vi nearest_entry(const Grid* g, vf t) noexcept nogil:
    """In a codebook, a cubic finds the two levels around the value, and one comparison picks between them."""
    cdef vf height = clamp(t, g.low, g.high) - splat(g.low)
    cdef vf guess = multiply_add(height, splat(g.curve[0]), splat(g.curve[1]))
    cdef vi upper = to_int(multiply_add(multiply_add(guess, height, splat(g.curve[2])), height, splat(g.curve[3])))
    return upper + below(to_int(height + height), look_up(g.thresholds, upper) + look_up(g.level_table, upper))


cdef inline vf nearest_float4(vf t) noexcept nogil:
    """Adding a number with 22 more bits before the point leaves two significant bits."""
    cdef vf held = clamp(t, -12, 12)
    cdef vf large = from_bits(bits_of(maximum(absolute(held), splat(2))) & 0x7f800000) * splat(1.5 * (1 << 22))
    return held + large - large


cdef inline vi nearest_code(const Grid* g, vf t) noexcept nogil:
    if g.is_float4:
        return look_up(g.thresholds, to_int(absolute(nearest_float4(t)))) | bits_of(nearest_float4(t)) >> 31 << 3
    if g.level_table:
        return nearest_entry(g, t)
    return to_int(nearest(clamp(t, g.low, g.high))) - splat_bits(g.low)


cdef inline vf nearest_level(const Kind* kind, const Grid* g, vf t) noexcept nogil:
    if Kind is Codebook:
        return to_float(look_up(g.level_table, nearest_entry(g, t)) + splat_bits(g.low))
    elif Kind is Float4:
        return nearest_float4(t)
    else:
        return nearest_within(t, g.low, g.high)


cdef inline Line inverse(Line line) noexcept nogil:
    """The line from values to levels."""
    cdef Line result
    result.scale = quotient(splat(1), line.scale)
    result.offset = -line.offset * result.scale
    return result


cdef inline Values values_of(const vf* x, const vf* weight, int count) noexcept nogil:
    cdef Values v
    cdef int i
    v.x = x
    v.weight = weight
    v.count = count
    v.w = splat(0)
    v.wx = splat(0)
    for i in range(count):
        v.w = v.w + weight[i]
        v.wx = multiply_add(weight[i], x[i], v.wx)
    return v


cdef void tally(const Grid* g, const Values* v, const Line* to_level, Sums* out) noexcept nogil:
    """Round the values along PAIR lines."""
    if g.is_float4:
        tally_on(<Float4*>NULL, g, v, to_level, out)
    elif g.level_table:
        tally_on(<Codebook*>NULL, g, v, to_level, out)
    elif g.has_offset:
        tally_on(<EvenWithOffset*>NULL, g, v, to_level, out)
    else:
        tally_on(<Even*>NULL, g, v, to_level, out)


cdef void tally_on(
    const Kind* kind, const Grid* grid, const Values* v, const Line* to_level, Sums* out
) noexcept nogil:
    cdef Grid g = grid[0]
    cdef Sums sums[PAIR]
    cdef vf q, wq
    cdef int i, c
    for c in range(PAIR):
        sums[c].q = sums[c].qq = sums[c].xq = splat(0)
    for i in range(v.count):
        for c in range(PAIR):
            q = nearest_level(kind, &g, multiply_add(v.x[i], to_level[c].scale, to_level[c].offset))
            wq = v.weight[i] * q
            sums[c].qq = multiply_add(wq, q, sums[c].qq)
            sums[c].xq = multiply_add(wq, v.x[i], sums[c].xq)
            if Kind is EvenWithOffset:
                sums[c].q = sums[c].q + wq
    for c in range(PAIR):
        out[c] = sums[c]


cdef inline vf error_of(const Values* v, const Sums* s, Line line) noexcept nogil:
    """The weighted squared error, less the part that is the same for every line."""
    cdef vf cross = line.offset * s.q - s.xq
    return line.scale * (line.scale * s.qq + cross + cross) + line.offset * (line.offset * v.w - v.wx - v.wx)


cdef inline Line least_squares(const Grid* g, const Values* v, const Sums* s) noexcept nogil:
    cdef Line line
    cdef vf determinant
    line.offset = splat(0)
    if g.has_offset:
        determinant = v.w * s.qq - s.q * s.q
        line.offset = if_less(  # where every level is the same, the offset alone fits
            splat(1e-5) * v.w * s.qq, determinant, (v.wx * s.qq - s.q * s.xq) / determinant, quotient(v.wx, v.w)
        )
        if not g.offset_can_rise:
            line.offset = minimum(line.offset, splat(0))
    line.scale = quotient(s.xq - line.offset * s.q, s.qq)
    return line


cdef inline Line candidate(const Grid* g, int index, vf least, vf per_range) noexcept nogil:
    cdef Line to_level
    cdef float low = g.candidates[2 * index], high = g.candidates[2 * index + 1]
    to_level.scale = splat(high - low) * per_range
    to_level.offset = splat(low) - least * to_level.scale
    return to_level


cdef inline void measure_range(const Grid* g, const Values* v, vf* least_out, vf* per_range) noexcept nogil:
    """Without an offset, the range runs from 0 to the greatest magnitude, signed if the levels are lopsided."""
    cdef vf least = v.x[0], greatest = v.x[0]
    cdef int i
    for i in range(1, v.count):
        least = minimum(least, v.x[i])
        greatest = maximum(greatest, v.x[i])
    if g.low == -g.high:
        least, greatest = splat(0), maximum(greatest, -least)
    elif not g.has_offset:
        greatest = if_less(absolute(greatest), absolute(least), least, greatest)
        least = splat(0)
    elif not g.offset_can_rise:
        least = minimum(least, splat(0))
    least_out[0] = least
    per_range[0] = quotient(splat(1), greatest - least)


cdef Line fit_line(const Grid* g, const Values* v, Sums* best_sums) noexcept nogil:
    """The line of least weighted error, among least-squares fits to each candidate's levels."""
    cdef Line to_level[PAIR]
    cdef Sums sums[PAIR]
    cdef Line line, best
    cdef vf least, per_range, error, lowest = splat(3e38)
    cdef int step, c
    best.scale = best.offset = best_sums.q = best_sums.qq = splat(0)
    measure_range(g, v, &least, &per_range)
    for step in range(g.n_candidates // PAIR):
        for c in range(PAIR):
            to_level[c] = candidate(g, PAIR * step + c, least, per_range)
        tally(g, v, to_level, sums)
        for c in range(PAIR):
            line = least_squares(g, v, &sums[c])
            error = error_of(v, &sums[c], line)
            best.scale = if_less(error, lowest, line.scale, best.scale)
            best.offset = if_less(error, lowest, line.offset, best.offset)
            best_sums.q = if_less(error, lowest, sums[c].q, best_sums.q)
            best_sums.qq = if_less(error, lowest, sums[c].qq, best_sums.qq)
            lowest = minimum(error, lowest)
    return best


cdef inline vi storable(vf d) noexcept nogil:
    """F16 bits. A unit too small for them becomes the smallest that there is, not zero."""
    cdef vf floor = if_less(d, splat(0), splat(-6e-8), splat(6e-8))
    return to_half(if_less(absolute(d), splat(6e-8), if_less(absolute(d), splat(1e-10), splat(0), floor), d))


cdef inline vi exponent_of(vf scale) noexcept nogil:
    """MXFP4's `d` for the power of two at or below a scale."""
    return (bits_of(maximum(scale, splat(2e-30))) >> 23) + 1


cdef inline vf peak_of(const vf* x, int count) noexcept nogil:
    cdef vf peak = splat(0)
    cdef int i
    for i in range(count):
        peak = maximum(peak, absolute(x[i]))
    return peak


cdef vi fit_exponent(const Layout* f, const Grid* g, const Values* v) noexcept nogil:
    """The better of the powers of two that put the peak between 8 and 16, and between 4 and 8."""
    cdef vi d = exponent_of(peak_of(v.x, v.count) * splat(0.125))
    cdef Line lines[PAIR]
    cdef Line to_level[PAIR]
    cdef Sums sums[PAIR]
    cdef int c
    for c in range(PAIR):
        lines[c] = Line(unit_of(f, d + c), splat(0))
        to_level[c] = inverse(lines[c])
    tally(g, v, to_level, sums)
    return d + to_int(if_less(error_of(v, &sums[1], lines[1]), error_of(v, &sums[0], lines[0]), splat(1), splat(0)))


cdef vi fit_unit(const Grid* multiples, const vf* x, const vf* weight, int count) noexcept nogil:
    """A super-block's `d` or `dmin`: its sub-blocks' scales are themselves values to round."""
    cdef Values v = values_of(x, weight, count)
    cdef Sums sums
    return storable(fit_line(multiples, &v, &sums).scale)


cdef void fit_super_block(
    const Layout* f, const Grid* g, const Grid* multiples, const vf* x, const vf* weight,
    Span* span, Values* values, Line* lines, vf* centres,
) noexcept nogil:
    """Set `d` and `dmin`. Gives each sub-block's best free line, and its weighted mean level."""
    cdef vf scales[16]
    cdef vf depths[16]
    cdef vf scale_weights[16]
    cdef vf depth_weights[16]
    cdef Sums sums
    cdef int sub, n_sub = f.block // f.sub
    if not f.top_scale:  # ternary: `d` is the only scale
        span.d[0] = fit_unit(g, x, weight, f.block)
        return
    for sub in range(n_sub):
        values[sub] = values_of(x + sub * f.sub, weight + sub * f.sub, f.sub)
        lines[sub] = fit_line(g, &values[sub], &sums)
        centres[sub] = quotient(sums.q, values[sub].w)
        scales[sub] = lines[sub].scale
        scale_weights[sub] = sums.qq
        depths[sub] = -lines[sub].offset
        depth_weights[sub] = values[sub].w
    span.d[0] = fit_unit(multiples, scales, scale_weights, n_sub)
    if f.has_offset:
        span.dmin[0] = fit_unit(multiples, depths, depth_weights, n_sub)


cdef void round_sub_scale(
    const Layout* f, const Grid* g, const Grid* multiples, const Values* v, Line free, vf centre,
    Span* span, int sub,
) noexcept nogil:
    """Try both roundings of a sub-block's scale and, for each, of the min that keeps its centre in place."""
    cdef vf d = from_half(span.d[0]), dmin = from_half(span.dmin[0])
    cdef vf scale_below = nearest(clamp(quotient(free.scale, d), -200, 200) - splat(0.5))
    cdef vf scales[PAIR]
    cdef vf mins[PAIR]
    cdef Line lines[PAIR]
    cdef Line to_level[PAIR]
    cdef Sums sums[PAIR]
    cdef vf depth, error, lowest = splat(3e38), best_scale = splat(0), best_min = splat(0)
    cdef int side, c
    for side in range(1 + f.has_offset):
        for c in range(PAIR):
            scales[c] = clamp(scale_below + splat(c), multiples.low, multiples.high)
            lines[c].scale = d * scales[c]
            depth = (lines[c].scale - free.scale) * centre - free.offset
            mins[c] = nearest(clamp(quotient(depth, dmin) + splat(side - 0.5), 0, multiples.high))
            lines[c].offset = -dmin * mins[c]
            to_level[c] = inverse(lines[c])
        tally(g, v, to_level, sums)
        for c in range(PAIR):
            error = error_of(v, &sums[c], lines[c])
            best_scale = if_less(error, lowest, scales[c], best_scale)
            best_min = if_less(error, lowest, mins[c], best_min)
            lowest = minimum(error, lowest)
    span.scales[sub] = to_int(best_scale + splat(f.scale_zero))
    span.mins[sub] = to_int(best_min)


cdef void fit_span(
    const Layout* f, const Grid* g, const Grid* multiples, const vf* x, const vf* weight, int count, Span* span
) noexcept nogil:
    """Set every field of a zeroed span but its codes."""
    cdef Values values[16]
    cdef Line lines[16]
    cdef vf centres[16]
    cdef Sums sums
    cdef int sub
    if f.block > f.sub:
        fit_super_block(f, g, multiples, x, weight, span, values, lines, centres)
        for sub in range(count // f.sub if f.top_scale else 0):
            round_sub_scale(f, g, multiples, &values[sub], lines[sub], centres[sub], span, sub)
        return
    for sub in range(count // f.sub):
        values[sub] = values_of(x + sub * f.sub, weight + sub * f.sub, f.sub)
        if f.has_exponent:
            span.d[sub] = fit_exponent(f, g, &values[sub])
        else:
            lines[sub] = fit_line(g, &values[sub], &sums)
            span.d[sub] = storable(lines[sub].scale)
            span.dmin[sub] = to_half(lines[sub].offset)

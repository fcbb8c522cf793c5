# GPTQ, for every format. Columns arrive in the order in which they are visited.
from ggufsmith.quant.formats.layout cimport gather, level_at


cdef enum:
    TRIO = 3  # trials run together, since each column waits for the one before it


cdef struct Outcome:
    vf errors[32]
    vf loss


cdef void run_on(const Kind* kind, const Grid* grid, const Run* run, const Line* lines, Outcome* out) noexcept nogil:
    """Round a sub-block along TRIO lines, each column after it has taken up the errors before it."""
    cdef Grid g = grid[0]
    cdef Line to_level[TRIO]
    cdef vf x[TRIO]
    cdef vf update, level, error
    cdef int j, k, c
    for c in range(TRIO):
        to_level[c] = inverse(lines[c])
        out[c].loss = splat(0)
    for k in range(run.count):
        for c in range(TRIO):
            x[c] = run.x[k]
        for j in range(k):
            update = splat(run.updates[SPAN * k + j])
            for c in range(TRIO):
                x[c] = multiply_add(out[c].errors[j], update, x[c])
        for c in range(TRIO):
            level = nearest_level(kind, &g, multiply_add(x[c], to_level[c].scale, to_level[c].offset))
            error = x[c] - multiply_add(level, lines[c].scale, lines[c].offset)
            out[c].errors[k] = error
            out[c].loss = multiply_add(error * error, splat(run.costs[k]), out[c].loss)


cdef inline Line trial_line(
    const Layout* f, const Grid* g, const Grid* multiples, const Span* span, Line free, vf centre,
    const float* trial, vf* scale_field, vf* min_field,
) noexcept nogil:
    """A storable line near the free one. A trial is (steps of scale, their relative size, steps of offset,
    their size in levels); in a super-block a step is at least one unit."""
    cdef vf d = from_half(span.d[0]), dmin = from_half(span.dmin[0]), units, stride
    cdef Line line
    if f.block == f.sub:
        line.scale = free.scale * splat(1 + trial[0] * trial[1])
        scale_field[0] = to_float(exponent_of(line.scale * splat(1.4)) if f.has_exponent else storable(line.scale))
        line.scale = unit_of(f, to_int(scale_field[0]))
    else:
        units = clamp(quotient(free.scale, d), multiples.low, multiples.high)
        stride = maximum(absolute(units) * splat(trial[1]), splat(1))
        scale_field[0] = nearest(clamp(units + stride * splat(trial[0]), multiples.low, multiples.high))
        line.scale = d * scale_field[0]
    line.offset = min_field[0] = splat(0)
    if f.has_offset:
        line.offset = free.offset + (free.scale - line.scale) * centre
        if f.block == f.sub:
            line.offset = min_field[0] = from_half(to_half(line.offset + line.scale * splat(trial[2] * trial[3])))
        else:
            units = clamp(quotient(-line.offset, dmin), 0, multiples.high)
            stride = maximum(quotient(line.scale * splat(trial[3]), dmin), splat(1))
            min_field[0] = nearest(clamp(units + stride * splat(trial[2]), 0, multiples.high))
            line.offset = -dmin * min_field[0]
    return line


cdef void choose_scale(
    const Layout* f, const Grid* g, const Grid* multiples, const Run* run, const vf* weight,
    const float* trials, int n_trials, Span* span, int sub,
) noexcept nogil:
    """Store, as sub-block `sub`, the line that loses least when GPTQ really runs along it."""
    cdef Values values = values_of(run.x, weight, run.count)
    cdef Sums sums
    cdef Line free = fit_line(g, &values, &sums)
    cdef Line lines[TRIO]
    cdef Outcome outcomes[TRIO]
    cdef vf scales[TRIO]
    cdef vf mins[TRIO]
    cdef vf centre = quotient(sums.q, values.w), lowest = splat(3e38), best_scale = splat(0), best_min = splat(0)
    cdef int step, c
    for step in range(n_trials // TRIO):
        for c in range(TRIO):
            lines[c] = trial_line(
                f, g, multiples, span, free, centre, trials + 4 * (TRIO * step + c), &scales[c], &mins[c]
            )
        if g.is_float4:
            run_on(<Float4*>NULL, g, run, lines, outcomes)
        elif g.level_table:
            run_on(<Codebook*>NULL, g, run, lines, outcomes)
        else:
            run_on(<Even*>NULL, g, run, lines, outcomes)
        for c in range(TRIO):
            best_scale = if_less(outcomes[c].loss, lowest, scales[c], best_scale)
            best_min = if_less(outcomes[c].loss, lowest, mins[c], best_min)
            lowest = minimum(outcomes[c].loss, lowest)
    if f.block == f.sub:
        span.d[sub] = to_int(best_scale)
        span.dmin[sub] = to_half(best_min)
    else:
        span.scales[sub] = to_int(best_scale + splat(f.scale_zero))
        span.mins[sub] = to_int(best_min)


cdef void feed_span(
    const Layout* f, const Grid* g, const Grid* multiples, const Finder* finder, vf* x, const float* updates,
    const float* costs, const int64_t* places, int count, const float* trials, int n_trials, Span* span,
) noexcept nogil:
    """Fill a zeroed span, and replace each weight with its error."""
    cdef vf weight[SPAN]
    cdef vf sums[8]
    cdef Values values[16]
    cdef Line lines[16]
    cdef vf centres[16]
    cdef Line line, to_level
    cdef Run run
    cdef int visit, first, sub, group, i, j, k, place
    for i in range(count):
        weight[i] = splat(costs[i])
    if f.points.dimensions:
        fit_point_unit(f, finder, Run(x, NULL, costs, places, count), span, centres)
    elif f.block > f.sub:
        fit_super_block(f, g, multiples, x, weight, span, values, lines, centres)
    for visit in range(count // f.sub):
        first = visit * f.sub
        for group in range(first // 8, (first + f.sub) // 8):  # take up the errors of the earlier sub-blocks
            for k in range(8):
                sums[k] = x[8 * group + k]
            for j in range(first):
                for k in range(8):
                    sums[k] = multiply_add(x[j], splat(updates[SPAN * (8 * group + k) + j]), sums[k])
            for k in range(8):
                x[8 * group + k] = sums[k]
        sub = places[first] // f.sub
        run = Run(x + first, updates + (SPAN + 1) * first, costs + first, places + first, f.sub)
        if f.points.dimensions:
            choose_points(f, finder, &run, free_scale(finder, run), n_trials // TRIO, span)
        elif f.top_scale or f.block == f.sub:
            choose_scale(f, g, multiples, &run, weight + first, trials, n_trials, span, sub)
        line.scale = sub_scale(f, span, sub)
        line.offset = sub_offset(f, span, sub)
        to_level = inverse(line)
        for i in range(first, first + f.sub):
            place = places[i]
            if not f.points.dimensions:
                span.codes[place >> 2] |= nearest_code(
                    g, multiply_add(x[i], to_level.scale, to_level.offset)
                ) << (8 * (place & 3))
            x[i] = x[i] - multiply_add(level_at(f, span, place), line.scale, line.offset)
            for k in range(i + 1, first + f.sub):
                x[k] = multiply_add(x[i], splat(updates[SPAN * k + i]), x[k])


def gptq_span(
    search, const float[:, ::1] trials, const float[:, ::1] source, Py_ssize_t first, const float[:, ::1] updates,
    const float[::1] costs, const int64_t[::1] places, uint8_t[:, ::1] out, float[:, ::1] errors,
):
    """Encode one span, which starts at column `first`. `places` says where in its span each column is stored."""
    cdef Layout f = read_layout(search.format)
    cdef Grid g = read_grid(search.codes), multiples = read_grid(search.multiples)
    cdef Finder finder = read_finder(search.points)
    cdef Py_ssize_t n_rows = source.shape[0], tile
    cdef int count = source.shape[1]
    cdef vf x[SPAN]
    cdef Span span
    cdef Rows rows
    with nogil:
        for tile in range((n_rows + LANES - 1) // LANES):
            rows = rows_from(&source[0, 0], 4 * source.shape[1], tile * LANES, n_rows)
            gather(&rows, 0, 4 * count, <vi*>x)
            clear_span(&f, &span)
            feed_span(
                &f, &g, &multiples, &finder, x, &updates[first, 0], &costs[first], &places[first], count,
                &trials[0, 0], trials.shape[0], &span,
            )
            rows = rows_from(&out[0, 0], out.shape[1], tile * LANES, n_rows)
            store_span(&f, &rows, first, count, &span)
            rows = rows_from(&errors[0, 0], 4 * SPAN, tile * LANES, n_rows)
            scatter(&rows, 0, 4 * count, <vi*>x)

# Products for generation, where every token reads all the weights and their size is the cost.
#
# LANES rows are stored together: a power of two for each row and then, for each 32 columns, the codes in
# as few bits as they need and the scales in F16. A token's result does not depend on the tokens with it.
from libc.string cimport memcpy

from ggufsmith.core.simd cimport BYTE_TOP, load_halves, prefetch_near, shift_shorts
from ggufsmith.quant.formats.layout cimport BF16, F32


cdef enum:
    QUAD = 4  # tokens that share one decoding of the weights
    AHEAD = 2048  # bytes


cdef struct Strip:  # a `resident.Strip`
    int type, bits, sub, lowest
    bint has_offset
    Py_ssize_t pace, halves, size


cdef struct Streaming:
    Strip strip
    const uint8_t* strips
    Py_ssize_t rows, share, tokens, groups, stride
    const uint32_t* a
    const float* a_scales  # (tokens, subs), as are the sums
    const float* a_sums
    float* out


# Each of these only selects a specialisation, by its size.
cdef struct Of1:
    char size[1]


cdef struct Of4:
    char size[4]


cdef struct Of5:
    char size[5]


cdef struct Of6:
    char size[6]


cdef struct Of8:
    char size[8]


ctypedef fused Together:
    Of1
    Of4


ctypedef fused Bits:
    Of4
    Of5
    Of6
    Of8


cdef Strip read_strip(strip):
    return Strip(
        strip.type, strip.bits, strip.sub, strip.lowest, strip.has_offset, strip.pace, strip.halves, strip.size
    )


cdef inline vi word_at(const uint8_t* words, int k) noexcept nogil:
    return bits_of(load(words + k * sizeof(vi)))


cdef inline vi codes_at(const Bits* _bits, const uint8_t* words, int k) noexcept nogil:
    """Columns 4k to 4k + 3 of 32. Below 8 bits, the top bits follow four words of nibbles."""
    cdef vi low
    if Bits is Of8:
        low = word_at(words, k)
    else:
        low = word_at(words, k >> 1) >> (4 * (k & 1)) & 0x0f0f0f0f
    if Bits is Of5:
        low |= shift_shorts(word_at(words, 4), 4 - k) & 0x10101010
    elif Bits is Of6:
        low |= shift_shorts(word_at(words, 4 + (k >> 2)), 4 - 2 * (k & 3)) & 0x30303030
    return low


cdef inline void store_codes(int bits, const vi* codes, uint8_t* out) noexcept nogil:
    """The inverse of `codes_at`."""
    cdef vi words[8]
    cdef int k, top = bits - 4
    memset(words, 0, sizeof(words))
    for k in range(8):
        if bits == 8:
            words[k] = codes[k]
            continue
        words[k >> 1] |= (codes[k] & 0x0f0f0f0f) << (4 * (k & 1))
        if top:
            words[4 + k * top // 8] |= (codes[k] >> 4 & 0x0f0f0f0f) << (k * top % 8)
    memcpy(out, words, bits * sizeof(vi))


def pack_strips(strip, format, const uint8_t[:, ::1] source, Py_ssize_t columns, uint8_t[:, ::1] out):
    """`out` is zeroed, aligned and has a row for each strip. `format` is None for the float types."""
    cdef Strip s = read_strip(strip)
    cdef Layout f
    cdef Scratch scratch = Scratch(s.halves * LANES)
    cdef vf* scales = <vf*>scratch.words
    cdef vf peak
    cdef vi* words
    cdef Span span
    cdef Rows rows
    cdef Py_ssize_t index, column, i, at, per_group = s.halves * 32 // columns
    cdef int count
    memset(&f, 0, sizeof(f))
    if format is not None:
        f = read_layout(format)
    with nogil:
        for index in range(out.shape[0]):
            rows = rows_from(&source[0, 0], source.shape[1], index * LANES, source.shape[0])
            words = <vi*>&out[index, 0]
            if not s.sub:
                gather(&rows, 0, source.shape[1], words + 1)
                continue
            for column in range(0, columns, 256):
                count = min(columns - column, SPAN)
                load_span(&f, &rows, column, count, &span)
                for i in range(count // 4 if f.level_table else 0):
                    span.codes[i] = look_up(f.level_table, span.codes[i])
                for i in range(count // 32):
                    store_codes(s.bits, span.codes + 8 * i, <uint8_t*>(words + 1) + (column // 32 + i) * s.pace)
                for i in range(count // s.sub):
                    at = (column // s.sub + i) * (1 + s.has_offset)
                    scales[at] = sub_scale(&f, &span, i)
                    if s.has_offset:
                        scales[at + 1] = sub_offset(&f, &span, i)
            peak = splat(1e-30)
            for i in range(s.halves):
                peak = maximum(peak, absolute(scales[i]))
            words[0] = (bits_of(peak) & 0x7f800000) - (14 << 23)
            for i in range(s.halves):
                at = i // per_group * s.pace + s.bits * sizeof(vi) + i % per_group * 2 * LANES
                store_shorts(<uint8_t*>(words + 1) + at, to_half(scales[i] / from_bits(words[0])))


cdef void stream_codes(
    const Bits* bits, const Together* _together, const Streaming* job, const vi* words, Py_ssize_t token, vf* out
) noexcept nogil:
    cdef int n = sizeof(Together), width = sizeof(Bits), t, k, half
    cdef bint apart = width == 8 and BYTE_TOP < 255  # the two nibbles of each byte
    cdef bint halved = job.strip.sub == 16, has_offset = job.strip.has_offset
    cdef const uint8_t* place = <const uint8_t*>(words + 1)
    cdef const uint8_t* halves
    cdef const uint32_t* a = job.a + token * job.stride
    cdef Py_ssize_t subs = job.groups * (1 + halved), at = token * subs, stride = job.stride, _group
    cdef vf row_unit = from_bits(words[0]), lowest = splat(job.strip.lowest), scale, offset
    cdef vf totals[QUAD]
    cdef vi sums[QUAD]
    cdef vi parts[QUAD]
    cdef vi uppers[QUAD]
    cdef vi codes, x
    for t in range(n):
        totals[t] = splat(0)
        sums[t] = splat_bits(0)
    for _group in range(job.groups):
        for k in range(((width + 1) * <int>sizeof(vi) + 63) // 64 if n == 1 else 0):
            prefetch_near(place + AHEAD + 64 * k)
        halves = place + width * sizeof(vi)
        for half in range(2):
            for t in range(n):
                parts[t] = uppers[t] = splat_bits(0)
            for k in range(4):
                codes = codes_at(bits, place, 4 * half + k)
                for t in range(n):
                    x = splat_bits(a[t * stride + 4 * half + k])
                    if apart:
                        parts[t] = pinned(add_byte_dots(parts[t], codes & 0x0f0f0f0f, x))
                        uppers[t] = pinned(add_byte_dots(uppers[t], codes >> 4 & 0x0f0f0f0f, x))
                    elif width == 6 and k >= 2:  # four steps of 6 bits could overflow
                        uppers[t] = pinned(add_byte_dots(uppers[t], codes, x))
                    else:
                        parts[t] = pinned(add_byte_dots(parts[t], codes, x))
            for t in range(n):
                sums[t] += byte_total(parts[t], 1)
                if apart or width == 6:
                    sums[t] += byte_total(uppers[t], 16 if apart else 1)
            if half or halved:
                scale = load_halves(halves)
                offset = multiply_add(scale, lowest, load_halves(halves + 2 * LANES)) if has_offset else scale * lowest
                for t in range(n):
                    totals[t] = totals[t] + multiply_add(
                        to_float(sums[t]) * scale, splat(job.a_scales[at + t * subs]),
                        offset * splat(job.a_sums[at + t * subs]),
                    )
                    sums[t] = splat_bits(0)
                halves = halves + 2 * LANES * (1 + has_offset)
                at = at + 1
        place = halves
        a = a + 8
    for t in range(n):
        out[t] = totals[t] * row_unit


cdef void stream_floats(
    const Together* _together, const Streaming* job, const vi* words, Py_ssize_t token, vf* out
) noexcept nogil:
    cdef const float* a = <const float*>job.a + token * job.stride
    cdef int n = sizeof(Together), type = job.strip.type, t
    cdef vf evens[QUAD]
    cdef vf odds[QUAD]
    cdef vf even, odd
    cdef Py_ssize_t pair
    for t in range(n):
        evens[t] = odds[t] = splat(0)
    for pair in range(16 * job.groups):
        if type == F32:
            even = from_bits(words[1 + 2 * pair])
            odd = from_bits(words[2 + 2 * pair])
        elif type == BF16:
            even = from_bits(words[1 + pair] << 16)
            odd = from_bits(words[1 + pair] >> 16 << 16)
        else:
            even = from_half(words[1 + pair])
            odd = from_half(words[1 + pair] >> 16)
        for t in range(n):
            evens[t] = multiply_add(even, splat(a[t * job.stride + 2 * pair]), evens[t])
            odds[t] = multiply_add(odd, splat(a[t * job.stride + 2 * pair + 1]), odds[t])
    for t in range(n):
        out[t] = evens[t] + odds[t]


cdef void stream_strip(
    const Together* together, const Streaming* job, Py_ssize_t index, Py_ssize_t token
) noexcept nogil:
    cdef const vi* words = <const vi*>(job.strips + index * job.strip.size)
    cdef vf out[QUAD]
    cdef int t
    if not job.strip.sub:
        stream_floats(together, job, words, token, out)
    elif job.strip.bits == 4:
        stream_codes(<Of4*>NULL, together, job, words, token, out)
    elif job.strip.bits == 5:
        stream_codes(<Of5*>NULL, together, job, words, token, out)
    elif job.strip.bits == 6:
        stream_codes(<Of6*>NULL, together, job, words, token, out)
    else:
        stream_codes(<Of8*>NULL, together, job, words, token, out)
    for t in range(<int>sizeof(Together)):
        store_some(job.out + (token + t) * job.rows + index * LANES, job.rows - index * LANES, out[t])


cdef void stream_share(const void* any_job, Py_ssize_t item) noexcept nogil:
    cdef const Streaming* job = <const Streaming*>any_job
    cdef Py_ssize_t index, token
    for index in range(item * job.share, min((item + 1) * job.share, round_up(job.rows, LANES) // LANES)):
        for token in range(job.tokens // QUAD):
            stream_strip(<Of4*>NULL, job, index, token * QUAD)
        for token in range(job.tokens // QUAD * QUAD, job.tokens):
            stream_strip(<Of1*>NULL, job, index, token)


ctypedef fused View:
    float[::1]
    float[:, ::1]
    float[:, :, ::1]
    int64_t[::1]
    int64_t[:, ::1]


def view_of(View array):
    """What a kernel makes of an array on every call, so that a recorded call need not."""
    return array


cdef class Streamer:
    """One product, with its arguments read once, so that it can be run again on what its arrays then hold."""
    cdef Scheme scheme
    cdef Streaming job
    cdef Crew* crew
    cdef Scratch scratch
    cdef object team
    cdef const uint8_t[:, :, ::1] strips
    cdef const int64_t[::1] expert
    cdef const float[:, ::1] x
    cdef float[:, ::1] out

    def __init__(self, strip, scheme, strips, expert, x, out, team):
        """`strips` is (experts, strips, bytes)."""
        self.strips = strips
        self.expert = expert
        self.x = x
        self.out = out
        self.team = team
        self.crew = crew_of(team)
        self.scheme = read_scheme(scheme)
        self.job.strip = read_strip(strip)
        cdef Streaming* job = &self.job
        cdef Py_ssize_t shares = 1
        if self.crew:  # each share starts with a wait for memory, so small matrices have few
            shares = self.crew.size * min(1 + self.strips.shape[1] * job.strip.size // (self.crew.size << 18), 8)
        job.rows = self.out.shape[1]
        job.tokens = self.x.shape[0]
        job.groups = self.scheme.padded // 32
        job.share = round_up(self.strips.shape[1], shares) // shares
        job.stride = self.scheme.words + 16
        self.scratch = Scratch(job.tokens * (job.stride + 2 * self.scheme.groups))
        job.a = <uint32_t*>self.scratch.words
        job.a_scales = self.scratch.words + job.tokens * job.stride
        job.a_sums = job.a_scales + job.tokens * self.scheme.groups
        job.out = &self.out[0, 0]

    def run(self):
        cdef Streaming* job = &self.job
        cdef Py_ssize_t t, groups = self.scheme.groups
        if not 0 <= self.expert[0] < self.strips.shape[0]:
            raise ValueError("no such expert")
        job.strips = &self.strips[self.expert[0], 0, 0]
        with nogil:
            for t in range(job.tokens):
                round_token(
                    &self.scheme, &self.x[t, 0], 0, <uint8_t*>(job.a + t * job.stride),
                    <float*>job.a_scales + t * groups, 1, <float*>job.a_sums + t * groups,
                )
            share_out(self.crew, stream_share, job, round_up(self.strips.shape[1], job.share) // job.share)

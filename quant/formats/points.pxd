# Codes that are stored in groups: as entries of a lattice with signs, or as digits in base 3.
from libc.stdint cimport uint32_t

from ggufsmith.core.simd cimport (
    absolute, bits_of, look_up_words, multiply_add, nearest, splat, splat_bits, to_float, to_int, vf, vi,
)


cdef enum:  # `lattice.Signs`
    FREE, EVEN, GROUP_SHIFT, SUB_SHIFT


cdef struct Points:  # a `Lattice`
    int signs, dimensions  # no dimensions if the format has no lattice
    int first, last, n_levels
    const uint32_t* point_table
    const uint32_t* entry_table


cdef inline Points read_points(lattice):
    """The result points into `lattice`."""
    cdef bytes points, entries
    if lattice is None:
        return Points(0, 0, 0, 0, 0, NULL, NULL)
    points = lattice.point_table
    entries = lattice.entry_table
    levels = lattice.levels
    return Points(
        lattice.signs, lattice.dimensions, levels[0], levels[len(levels) - 1], len(levels),
        <const uint32_t*><const char*>points, <const uint32_t*><const char*>entries,
    )


cdef inline vi code_at(const vi* codes, int column) noexcept nogil:
    return codes[column >> 2] >> (8 * (column & 3)) & 255


cdef inline void spell_points(const Points* p, const vi* entries, const vi* signs, vi* codes) noexcept nogil:
    """The 256 codes that entries and signs stand for, four in a word."""
    cdef vi bits, parity, sizes, negative
    cdef int group, half
    for group in range(32):
        bits = signs[group]
        if p.signs == EVEN:
            parity = bits ^ bits >> 4
            parity ^= parity >> 2
            bits |= (parity ^ parity >> 1) << 7
        for half in range(2):
            if p.dimensions == 8:
                sizes = look_up_words(p.point_table + half, entries[group] << 1)
            else:
                sizes = look_up_words(p.point_table, entries[2 * group + half])
            if p.signs >= GROUP_SHIFT:
                codes[2 * group + half] = sizes + (bits ^ 1) * 0x02020202
            else:
                negative = (bits >> (4 * half) & 15) * 0x204081 & 0x01010101
                codes[2 * group + half] = sizes + p.last * 0x01010101 - ((sizes & (negative << 8) - negative) << 1)


cdef inline void name_points(const Points* p, const vi* codes, vi* entries, vi* signs) noexcept nogil:
    """The inverse of `spell_points`."""
    cdef vf level, digit, per_step = splat((p.n_levels - 1.0) / (p.last - p.first))
    cdef vi pattern
    cdef int point, j, column
    for point in range(256 // p.dimensions):
        pattern = splat_bits(0)
        for j in range(p.dimensions):
            column = point * p.dimensions + j
            level = to_float(code_at(codes, column))
            if p.signs >= GROUP_SHIFT:
                signs[point] = code_at(codes, column) >> 1 & 1 ^ 1
            else:
                level = level - splat(p.last)
                signs[column >> 3] |= bits_of(level) >> 31 << (column & 7)
                level = absolute(level) - splat(p.first)
            digit = nearest(level * per_step)
            pattern |= to_int(digit) << (16 // p.dimensions * j)
        entries[point] = look_up_words(p.entry_table, pattern)


cdef inline int trit_column(int byte, int digit) noexcept nogil:
    """TQ1_0 has 32 bytes of five digits, 16 more, and 4 whose last digit is unused and lies past the block."""
    if byte < 32:
        return byte + 32 * digit
    return 128 + byte + 16 * digit if byte < 48 else 192 + byte + 4 * digit


cdef inline void spell_trits(const vi* entries, vi* codes) noexcept nogil:
    """Each byte is a fraction of 256, whose digits are the codes."""
    cdef vi fraction
    cdef int byte, digit, column
    for byte in range(52):
        fraction = entries[byte]
        for digit in range(5 if byte < 48 else 4):
            column = trit_column(byte, digit)
            fraction = (fraction & 255) * 3
            codes[column >> 2] |= fraction >> 8 << (8 * (column & 3))


cdef inline void name_trits(const vi* codes, vi* entries) noexcept nogil:
    cdef vi number
    cdef int byte, digit
    for byte in range(52):
        number = splat_bits(0)
        for digit in range(5):
            number = number * 3
            if byte < 48 or digit < 4:
                number += code_at(codes, trit_column(byte, digit))
        entries[byte] = to_int(multiply_add(to_float(number), splat(256.0 / 243), splat(242.5 / 243)))

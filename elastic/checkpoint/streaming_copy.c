/* A copy that does not read its target into the cache first. glibc's does that only when one
   call is larger than the cache, which a single tensor seldom is. It looks for NaN and infinity
   on the way, which spares a second pass over the memory. */

#include <emmintrin.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Every float's exponent lies within 16 bits, and is all ones only if it is not finite. */
static inline __m128i full_exponents(__m128i bits, __m128i mask) {
    return _mm_and_si128(_mm_cmpeq_epi16(_mm_and_si128(bits, mask), mask), mask);
}

/* `exponents` marks those of 8 bytes. Returns 1 if it has looked, and all are finite. */
int streaming_copy(char *target, const char *source, size_t size, uint64_t exponents) {
    if ((uintptr_t)target % 16) {
        memcpy(target, source, size);
        return 0;
    }
    __m128i mask = _mm_set1_epi64x(exponents), found = _mm_setzero_si128(), rest = found;
    size_t at = 0;
    for (; at + 16 <= size; at += 16) {
        __m128i bits = _mm_loadu_si128((const __m128i *)(source + at));
        _mm_stream_si128((__m128i *)(target + at), bits);
        found = _mm_or_si128(found, full_exponents(bits, mask));
    }
    memcpy(&rest, source + at, size - at);
    memcpy(target + at, &rest, size - at);
    found = _mm_or_si128(found, full_exponents(rest, mask));
    /* Such stores are not ordered with the ones that announce them. */
    _mm_sfence();
    return exponents && _mm_movemask_epi8(_mm_cmpeq_epi8(found, _mm_setzero_si128())) == 0xFFFF;
}

/* A copy that does not read its target into the cache first. glibc's does that only when one
   call is larger than the cache, which a single tensor seldom is. It looks for NaN and infinity
   on the way, which spares a second pass over the memory. */

#include <emmintrin.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define LINE 64
#define AHEAD 1024

/* `exponents` marks those in 8 bytes. Each lies within 16 bits, and is all ones only in a float
   that is not finite. Returns 1 if it has looked, and all are finite. */
int streaming_copy(char *target, const char *source, size_t size, uint64_t exponents) {
    if ((uintptr_t)target % 16) {
        memcpy(target, source, size);
        return 0;
    }
    __m128i mask = _mm_set1_epi64x(exponents), most = _mm_setzero_si128(), rest[LINE / 16] = {0};
    size_t at = 0;
    for (; at + LINE <= size; at += LINE) {
        _mm_prefetch((const char *)((uintptr_t)source + at + AHEAD), _MM_HINT_T0);
#pragma GCC unroll 4
        for (int part = 0; part < LINE / 16; part++) {
            __m128i bits = _mm_loadu_si128((const __m128i *)(source + at) + part);
            _mm_stream_si128((__m128i *)(target + at) + part, bits);
            most = _mm_max_epi16(most, _mm_and_si128(bits, mask));
        }
    }
    memcpy(rest, source + at, size - at);
    memcpy(target + at, rest, size - at);
    for (int part = 0; part < LINE / 16; part++)
        most = _mm_max_epi16(most, _mm_and_si128(rest[part], mask));
    /* Such stores are not ordered with the ones that announce them. */
    _mm_sfence();
    uint64_t full[2];
    _mm_storeu_si128((__m128i *)full, _mm_cmpeq_epi16(most, mask));
    return exponents && !((full[0] | full[1]) & exponents);
}

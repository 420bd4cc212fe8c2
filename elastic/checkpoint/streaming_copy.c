/* A copy that does not read its target into the cache first. glibc's does that only when one
   call is larger than the cache, which a single tensor seldom is. */

#include <emmintrin.h>
#include <stddef.h>
#include <stdint.h>

void streaming_copy(char *target, const char *source, size_t size) {
    size_t at = 0;
    for (; at < size && (uintptr_t)(target + at) % 16; at++)
        target[at] = source[at];
    for (; at + 64 <= size; at += 64)
        for (size_t part = at; part < at + 64; part += 16)
            _mm_stream_si128((__m128i *)(target + part),
                             _mm_loadu_si128((const __m128i *)(source + part)));
    for (; at < size; at++)
        target[at] = source[at];
    /* Such stores are not ordered with the ones that announce them. */
    _mm_sfence();
}

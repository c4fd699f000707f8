#include "lib/celery/place.h"

#include <inttypes.h>

#include "lib/base/hash.h"

/* AMQP allows 255 bytes; the rest is room for the tier of a delay queue. */
enum {
    LONGEST_NAME = 240,
    HASH_DIGITS = 16
};

static void shorten(struct buf *out, size_t start)
{
    struct span name = { out->data + start, out->len - start };
    if (name.len <= LONGEST_NAME)
        return;
    uint64_t hash = hash_add(HASH_START, name);
    size_t end = start + LONGEST_NAME - HASH_DIGITS;
    while (end > start && (out->data[end] & 0xc0) == 0x80) /* not inside a UTF-8 character */
        end--;
    buf_truncate(out, end);
    buf_printf(out, "%016" PRIx64, hash);
}

void place_name(const struct place *place, struct buf *out)
{
    static const char *const words[] = {
        [PLACE_INBOX] = PLACE_PREFIX "inbox.",
        [PLACE_HOLD] = PLACE_PREFIX "hold.",
        [PLACE_DELAY] = PLACE_PREFIX "delay.",
        [PLACE_PARKED] = PLACE_PREFIX "parked.",
    };
    if (place->kind == PLACE_NOWHERE)
        return;
    if (place->kind == PLACE_ORIGINAL || place->kind == PLACE_HOST) {
        buf_add_text(out, place->kind == PLACE_HOST ? place->host_queue : place->queue);
        return;
    }
    size_t start = out->len;
    buf_add_text(out, words[place->kind]);
    if (place->kind == PLACE_HOLD) {
        buf_add_int(out, place->slot);
        buf_add_char(out, '.');
    }
    buf_add_text(out, place->queue);
    shorten(out, start);
}

void place_host_queue_name(const char *host, const char *worker, const char *queue,
                           const char *variant, struct buf *out)
{
    size_t start = out->len;
    buf_printf(out, PLACE_PREFIX "host.%s.%s.%s%s%s", host, worker, queue, *variant ? "." : "",
               variant);
    shorten(out, start);
}

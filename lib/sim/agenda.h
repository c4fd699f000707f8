/* Things that will happen in virtual time, the earliest first, and in the order of adding among
 * equals. Start from `{ 0 }`. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct agenda {
    struct appointment *heap;
    size_t count;
    uint64_t added;
};

void agenda_add(struct agenda *agenda, int64_t at_ms, void *item);

/* INT64_MAX if it is empty. */
int64_t agenda_next_ms(const struct agenda *agenda);

/* Remove and return the first item that is due by `now_ms`, or NULL. */
void *agenda_take(struct agenda *agenda, int64_t now_ms);
void agenda_free(struct agenda *agenda);

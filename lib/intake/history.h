/* The last ended attempt of recent task ids. A retry from Celery 5.2 has no headers, and may reach
 * intake after its lease has ended; this is where its size is found. */
#pragma once

#include "lib/base/buf.h"
#include "lib/base/map.h"
#include "lib/lease/fleet.h"

enum {
    MAX_KEPT_ENDINGS = 20000,
    MAX_PASSING_ENDINGS = 5000,
};

struct ending {
    enum outcome outcome;
    bool ran;         /* a worker is known to have had it, and did not give it back */
    int64_t ended_ms; /* 0 for a task that is only expected */
    char ticket[];
};

/* Start from `{ 0 }`. Attempts that may well come back are kept, in the ledger too; the others
 * pass through memory only, so that they cost no write and push none of the first kind out. */
struct history {
    struct map kept;
    struct map passing;

    /* Mirrors `kept`. `record` is NULL for a removal. */
    void (*store)(void *context, const char *id, const char *record);
    void *context;
};

void history_add(struct history *history, const char *id, const struct ending *ending,
                 struct span ticket, bool keep);
const struct ending *history_find(const struct history *history, const char *id);

void history_restore(struct history *history, const char *id, struct span record);
void history_store_all(const struct history *history);
void history_free(struct history *history);

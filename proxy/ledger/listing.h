/* Lists tasks from the ledger, whether or not a scheduler lives. */
#pragma once

#include <jansson.h>

#include "lib/config/config.h"
#include "proxy/net/redis.h"

enum listed {
    LIST_HELD = 1,
    LIST_RUNNING = 2,
    LIST_PARKED = 4,
};

enum {
    MAX_LISTED = 100000
};

/* `listing` is borrowed: {"tasks": [...], "total": N}, as `headroom tasks --json` prints it. It is
 * NULL if Redis did not answer. */
typedef void listing_done(void *context, const json_t *listing);

/* Read up to `most` tasks of each state in `states`. False, and no call, if the link is down. */
bool listing_read(struct redis *redis, const struct config *config, unsigned states, size_t most,
                  listing_done *done, void *context);

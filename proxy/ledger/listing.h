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

/* Ask for up to `most` tasks of each state in `states`. False, and no call, if the link is down. */
bool listing_request(struct redis *redis, const struct config *config, unsigned states, size_t most,
                     redis_done *done, void *context);

/* Its reply, as `headroom tasks --json` prints it: {"tasks": [...], "total": N}; or NULL. Waiting
 * tasks are sized by the rules of `config`. */
json_t *listing_read(const struct config *config, const struct reply *reply);

/* All that the Redis door's decisions know of the world, and all that they can do to it. */
#pragma once

#include "lib/celery/task.h"
#include "lib/config/config.h"

struct redis_world {
    struct span queue_script; /* the Lua that stands in for LLEN, EXISTS, DEL and UNLINK */

    const struct config *(*config)(void *context);
    bool (*bypass)(void *context);

    void (*to_broker)(void *context, struct span bytes);
    void (*to_client)(void *context, struct span bytes);

    /* After a pause, the client's bytes that were not taken must be offered again. */
    void (*pause_client)(void *context, bool paused);
    void (*hang_up)(void *context, const char *why);

    void (*diverted)(void *context, const char *queue);
    void (*purged)(void *context, const char *queue);
    void (*refused)(void *context, const struct task *task, const char *why);
    void (*relayed)(void *context, const struct task *task);
};

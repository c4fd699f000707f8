/* The door: a relay between clients and the broker, one upstream connection for each client. It
 * diverts task publishes to the inbox, fences the original queues, and makes length and purge
 * cover held tasks. Everything else passes untouched. */
#pragma once

#include "lib/celery/task.h"
#include "lib/config/config.h"
#include "proxy/net/loop.h"

struct door;

/* Called for each message, so they must be cheap; and only for clients that have logged in. */
struct door_hooks {
    void (*diverted)(void *context, const char *queue); /* it has reached the inbox, or soon will */
    void (*purged)(void *context, const char *queue);
    void (*refused)(void *context, const struct task *task, const char *why);
    void (*relayed)(void *context, const struct task *task); /* a good task, during a bypass */
};

/* Listen, sharing the port with any other headroom. `config` is borrowed until the next
 * door_configure(). NULL if the address or the TLS files cannot be used. */
struct door *door_open(struct loop *loop, const struct config *config,
                       const struct door_hooks *hooks, void *context, struct error *err);
void door_configure(struct door *door, const struct config *config);

/* On: only relay. Workers that are already connected follow, either way, and are not dropped. */
void door_set_bypass(struct door *door, bool on);

/* Stop listening, close each connection at a moment when that loses nothing, and call `done`
 * when none is left or drain_timeout has passed. */
void door_drain(struct door *door, void (*done)(void *context), void *context);

size_t door_connection_count(const struct door *door);
void door_close(struct door *door);

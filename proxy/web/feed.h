/* An answer that comes from the ledger. It is fetched once for all who are waiting and then kept
 * for a moment, so the load on Redis does not depend on how many are asking. */
#pragma once

#include <jansson.h>

#include "proxy/web/server.h"

#define NO_LEDGER "cannot reach the ledger's Redis"

struct feed {
    /* Start reading, and see that one of the feed_deliver functions is called later. Returns
     * false if the ledger cannot be reached. */
    bool (*fetch)(struct feed *feed);
    void *context;
    int64_t keep_ms;

    struct evhttp_request **waiting;
    size_t waiting_count;
    int64_t delivered_ms;
    int status;
    const char *type;
    struct evbuffer *body;
};

void feed_serve(struct feed *feed, struct evhttp_request *request);

void feed_deliver(struct feed *feed, int status, const char *type, struct span body);

/* `value` is handed over. */
void feed_deliver_json(struct feed *feed, int status, json_t *value);

/* 503, with {"error": why}. */
void feed_deliver_failure(struct feed *feed, const char *why);

/* Those who are still waiting get a failure. */
void feed_close(struct feed *feed);

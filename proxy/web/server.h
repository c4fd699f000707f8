/* libevent's HTTP server, with the bounds that it lacks: the web shares its process, and so its
 * descriptors and memory, with the door. */
#pragma once

#include <event2/buffer.h>
#include <event2/http.h>

#include "lib/config/url.h"
#include "proxy/net/loop.h"

enum {
    SERVER_MAX_CONNECTIONS = 128, /* one more closes the oldest */
    SERVER_MAX_HEAD_BYTES = 16384,
    SERVER_IDLE_SECONDS = 15,
};

#define TYPE_JSON "application/json"
#define TYPE_TEXT "text/plain; charset=utf-8"

struct server;

/* Gets GET and HEAD only. Each request must be answered, even if its client has gone. */
typedef void server_handler(struct evhttp_request *request, void *context);

struct server *server_open(struct loop *loop, const struct address *address,
                           server_handler *handler, void *context, struct error *err);

/* Once every request has been answered. */
void server_close(struct server *server);

/* `body` is shared with the connection, not copied: never change it afterwards. */
void server_answer_shared(struct evhttp_request *request, int status, const char *type,
                          struct evbuffer *body);
void server_answer(struct evhttp_request *request, int status, const char *type, struct span body);

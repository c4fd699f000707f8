#include "proxy/web/server.h"

#include <errno.h>
#include <event2/bufferevent.h>
#include <event2/listener.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    BACKLOG = 512,
    ARRIVALS_PER_TURN = 16,
    RESUME_MS = 1000,
    STATUS_BAD_METHOD = 405,
};

struct server {
    struct evhttp *http;
    struct evconnlistener *listener;
    server_handler *handler;
    void *context;
    struct timer *adopt;
    struct timer *resume;
    struct bufferevent **arrivals; /* each with a reference of ours */
    size_t arrival_count;
    struct evhttp_connection *connections[SERVER_MAX_CONNECTIONS]; /* oldest first */
    size_t connection_count;
};

static const char *const standing_headers[][2] = {
    { "Content-Security-Policy",
      "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
      "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
      "require-trusted-types-for 'script'" },
    { "X-Content-Type-Options", "nosniff" },
    { "Cross-Origin-Resource-Policy", "same-origin" },
    { "Referrer-Policy", "no-referrer" },
    { "Cache-Control", "no-store" },
};

void server_answer_shared(struct evhttp_request *request, int status, const char *type,
                          struct evbuffer *body)
{
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    for (size_t i = 0; i < COUNT_OF(standing_headers); i++)
        evhttp_add_header(headers, standing_headers[i][0], standing_headers[i][1]);
    evhttp_add_header(headers, "Content-Type", type);
    if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD)
        evbuffer_add_buffer_reference(evhttp_request_get_output_buffer(request), body);
    evhttp_send_reply(request, status, NULL, NULL);
}

void server_answer(struct evhttp_request *request, int status, const char *type, struct span body)
{
    struct evbuffer *copy = evbuffer_new();
    evbuffer_add(copy, body.data, body.len);
    server_answer_shared(request, status, type, copy);
    evbuffer_free(copy);
}

static void on_request(struct evhttp_request *request, void *context)
{
    struct server *server = context;
    if (evhttp_request_get_command(request) & (EVHTTP_REQ_GET | EVHTTP_REQ_HEAD)) {
        server->handler(request, server->context);
        return;
    }
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
    evhttp_add_header(headers, "Allow", "GET, HEAD");
    evhttp_add_header(headers, "Connection", "close");
    server_answer(request, STATUS_BAD_METHOD, TYPE_TEXT, span_of("read-only: use GET\n"));
}

static void forget(struct evhttp_connection *connection, void *context)
{
    struct server *server = context;
    size_t kept = 0;
    for (size_t i = 0; i < server->connection_count; i++)
        if (server->connections[i] != connection)
            server->connections[kept++] = server->connections[i];
    server->connection_count = kept;
}

/* Closing the oldest, rather than refusing the newest, keeps probes answered during a flood. It
 * goes as a broken link would, which leaves a request that is in hand safe to answer. */
static void make_room(struct server *server)
{
    if (server->connection_count < SERVER_MAX_CONNECTIONS)
        return;
    struct evhttp_connection *oldest = server->connections[0];
    forget(oldest, server);
    bufferevent_trigger_event(evhttp_connection_get_bufferevent(oldest),
                              BEV_EVENT_READING | BEV_EVENT_ERROR, 0);
}

/* libevent 2.1 does not announce a connection, but by now has made it the argument of its
 * bufferevent's callbacks. */
static void adopt_arrivals(void *context)
{
    struct server *server = context;
    for (size_t i = 0; i < server->arrival_count; i++) {
        void *connection;
        bufferevent_getcb(server->arrivals[i], NULL, NULL, NULL, &connection);
        if (connection) {
            make_room(server);
            server->connections[server->connection_count++] = connection;
            evhttp_connection_set_closecb(connection, forget, server);
        }
        bufferevent_decref(server->arrivals[i]);
    }
    server->arrival_count = 0;
    evconnlistener_enable(server->listener);
}

static struct bufferevent *on_arrival(struct event_base *base, void *context)
{
    struct server *server = context;
    struct bufferevent *link = bufferevent_socket_new(base, -1, BEV_OPT_CLOSE_ON_FREE);
    bufferevent_setwatermark(link, EV_READ, 0, 2 * SERVER_MAX_HEAD_BYTES);
    bufferevent_incref(link);
    *ARRAY_PUSH(server->arrivals, server->arrival_count) = link;
    if (server->arrival_count == ARRIVALS_PER_TURN)
        evconnlistener_disable(server->listener);
    timer_after(server->adopt, 0);
    return link;
}

/* Out of descriptors, the listener would stay ready and spin. */
static void on_accept_error(struct evconnlistener *listener, void *context)
{
    (void)context;
    evconnlistener_disable(listener);
}

static void resume(void *context)
{
    struct server *server = context;
    evconnlistener_enable(server->listener);
}

static struct evconnlistener *listen_on(struct loop *loop, const struct address *address,
                                        const char **why)
{
    char port[8];
    struct addrinfo hints = { .ai_socktype = SOCK_STREAM, .ai_flags = AI_PASSIVE };
    struct addrinfo *found;
    (void)snprintf(port, sizeof port, "%d", address->port);
    int status = getaddrinfo(address->host[0] ? address->host : NULL, port, &hints, &found);
    if (status != 0) {
        *why = gai_strerror(status);
        return NULL;
    }
    unsigned options =
        LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC | LEV_OPT_REUSEABLE | LEV_OPT_REUSEABLE_PORT;
    struct evconnlistener *listener = evconnlistener_new_bind(
        loop->base, NULL, NULL, options, BACKLOG, found->ai_addr, (int)found->ai_addrlen);
    *why = strerror(errno);
    freeaddrinfo(found);
    return listener;
}

struct server *server_open(struct loop *loop, const struct address *address,
                           server_handler *handler, void *context, struct error *err)
{
    const char *why;
    struct evconnlistener *listener = listen_on(loop, address, &why);
    if (!listener) {
        struct buf where = { 0 };
        address_describe(address, &where);
        error_set(err, "cannot serve HTTP on %s: %s; change the http setting", where.data, why);
        buf_free(&where);
        return NULL;
    }
    struct server *server = xmalloc(sizeof *server);
    *server = (struct server){ .http = evhttp_new(loop->base),
                               .listener = listener,
                               .handler = handler,
                               .context = context,
                               .adopt = timer_new(loop, adopt_arrivals, server),
                               .resume = timer_new(loop, resume, server) };
    evhttp_set_max_headers_size(server->http, SERVER_MAX_HEAD_BYTES);
    evhttp_set_max_body_size(server->http, SERVER_MAX_HEAD_BYTES);
    evhttp_set_timeout(server->http, SERVER_IDLE_SECONDS);
    evhttp_set_bevcb(server->http, on_arrival, server);
    evhttp_set_gencb(server->http, on_request, server);
    evhttp_bind_listener(server->http, listener);
    evconnlistener_set_error_cb(listener, on_accept_error);
    timer_every(server->resume, RESUME_MS);
    return server;
}

void server_close(struct server *server)
{
    adopt_arrivals(server);
    evhttp_free(server->http);
    timer_free(server->adopt);
    timer_free(server->resume);
    free(server->arrivals);
    free(server);
}

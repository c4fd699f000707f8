#include "proxy/net/connect.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "proxy/net/tls.h"

enum {
    STEP_TIMEOUT_MS = 4000
};

/* libevent answers even a cancelled look-up, when the attempt may be gone. */
struct name_query {
    struct connect *attempt; /* NULL once nobody waits */
    struct evdns_getaddrinfo_request *request;
};

struct connect {
    struct loop *loop;
    struct connect_target target;
    connect_done *done;
    void *context;

    bool started;
    struct timer *timer;
    struct name_query *name_query;
    struct evutil_addrinfo *addresses;
    struct evutil_addrinfo *untried;
    struct socket socket;
    struct event *ready;
    struct error why;
};

static void try_next_address(struct connect *attempt);
static void shake_hands(evutil_socket_t fd, short what, void *context);

static void stop_waiting(struct connect *attempt)
{
    if (attempt->ready)
        event_free(attempt->ready);
    attempt->ready = NULL;
}

static void wait_for(struct connect *attempt, short what, event_callback_fn then)
{
    stop_waiting(attempt);
    attempt->ready = event_new(attempt->loop->base, attempt->socket.fd, what, then, attempt);
    event_add(attempt->ready, NULL);
    timer_after(attempt->timer, STEP_TIMEOUT_MS);
}

void connect_cancel(struct connect *attempt)
{
    if (!attempt)
        return;
    if (attempt->name_query) {
        attempt->name_query->attempt = NULL;
        evdns_getaddrinfo_cancel(attempt->name_query->request);
    }
    stop_waiting(attempt);
    socket_close(&attempt->socket);
    if (attempt->addresses)
        evutil_freeaddrinfo(attempt->addresses);
    timer_free(attempt->timer);
    free(attempt);
}

static void finish(struct connect *attempt)
{
    struct connect ended = *attempt;
    attempt->socket = NO_SOCKET;
    connect_cancel(attempt);
    ended.done(ended.context, ended.socket, ended.socket.fd < 0 ? ended.why.text : NULL);
}

static void note_error(struct connect *attempt, int error)
{
    const char *remedy = "check the address and the network";
    if (error == ECONNREFUSED)
        remedy = "start the server, or correct the address";
    else if (error == EMFILE || error == ENFILE)
        remedy = "raise the limit on open files";
    error_set(&attempt->why, "%s; %s", strerror(error), remedy);
}

static void shake_hands(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct connect *attempt = context;
    errno = 0;
    int error = SSL_get_error(attempt->socket.tls, SSL_do_handshake(attempt->socket.tls));
    if (error == SSL_ERROR_NONE) {
        finish(attempt);
    } else if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE) {
        wait_for(attempt, error == SSL_ERROR_WANT_READ ? EV_READ : EV_WRITE, shake_hands);
    } else {
        tls_explain(attempt->socket.tls, &attempt->why);
        attempt->untried = NULL; /* its other addresses would only hide this cause */
        try_next_address(attempt);
    }
}

static void on_connected(evutil_socket_t fd, short what, void *context)
{
    struct connect *attempt = context;
    const struct connect_target *target = &attempt->target;
    int error = 0;
    socklen_t len = sizeof error;
    (void)getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &len);
    if (error) {
        note_error(attempt, error);
        try_next_address(attempt);
    } else if (target->tls) {
        attempt->socket.tls =
            tls_client_session(target->tls, fd, target->address.host, target->check_hostname);
        shake_hands(fd, what, attempt);
    } else {
        finish(attempt);
    }
}

static void try_next_address(struct connect *attempt)
{
    stop_waiting(attempt);
    socket_close(&attempt->socket);
    while (attempt->untried) {
        const struct evutil_addrinfo *address = attempt->untried;
        attempt->untried = address->ai_next;
        int fd = attempt->socket.fd = socket_open(address->ai_family);
        if (fd >= 0 &&
            (connect(fd, address->ai_addr, address->ai_addrlen) == 0 || errno == EINPROGRESS)) {
            wait_for(attempt, EV_WRITE, on_connected);
            return;
        }
        note_error(attempt, errno);
        socket_close(&attempt->socket);
    }
    finish(attempt);
}

static void on_resolved(int result, struct evutil_addrinfo *addresses, void *context)
{
    struct name_query *name_query = context;
    struct connect *attempt = name_query->attempt;
    free(name_query);
    if (!attempt) {
        if (addresses)
            evutil_freeaddrinfo(addresses);
        return;
    }
    attempt->name_query = NULL;
    attempt->addresses = attempt->untried = addresses;
    if (!addresses)
        error_set(&attempt->why, "the name is not found (%s); check its spelling, and DNS",
                  evutil_gai_strerror(result));
    try_next_address(attempt);
}

static void resolve(struct connect *attempt)
{
    const struct evutil_addrinfo hints = { .ai_socktype = SOCK_STREAM, .ai_protocol = IPPROTO_TCP };
    char port[16];
    (void)snprintf(port, sizeof port, "%d", attempt->target.address.port);
    struct name_query *name_query = attempt->name_query = xcalloc(1, sizeof *name_query);
    name_query->attempt = attempt;
    timer_after(attempt->timer, STEP_TIMEOUT_MS);

    /* With no request, the answer has already come, and both structures may be gone. */
    struct evdns_getaddrinfo_request *request = evdns_getaddrinfo(
        attempt->loop->dns, attempt->target.address.host, port, &hints, on_resolved, name_query);
    if (request)
        name_query->request = request;
}

static void on_timer(void *context)
{
    struct connect *attempt = context;
    if (!attempt->started) {
        attempt->started = true;
        resolve(attempt);
        return;
    }
    const char *why = "no answer; check the address, the network and any firewall";
    if (attempt->name_query)
        why = "no answer from DNS; check /etc/resolv.conf";
    else if (attempt->socket.tls)
        why = "no answer to the TLS handshake; is this the server's TLS port?";
    error_set(&attempt->why, "%s", why);
    try_next_address(attempt);
}

struct connect *connect_start(struct loop *loop, const struct connect_target *target,
                              connect_done *done, void *context)
{
    struct connect *attempt = xmalloc(sizeof *attempt);
    *attempt = (struct connect){
        .loop = loop,
        .target = *target,
        .done = done,
        .context = context,
        .timer = timer_new(loop, on_timer, attempt),
        .socket = NO_SOCKET,
    };
    timer_after(attempt->timer, 0);
    return attempt;
}

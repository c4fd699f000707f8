#include "proxy/door/listener.h"

#include <asm/socket.h>
#include <errno.h>
#include <linux/filter.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "proxy/net/log.h"
#include "proxy/net/socket.h"

enum {
    MAX_SOCKETS = 8, /* addresses of one name */
    BACKLOG = 4096,
    ACCEPTS_PER_TURN = 64,
    REST_MS = 100,
    HANDSHAKE_MS = 100,
    TCP_FLAGS_AT = 13,
};

struct listener {
    struct event *sockets[MAX_SOCKETS];
    size_t count;
    struct timer *rest;
    struct timer *retirement;
    bool failing;
    void (*accepted)(void *context, int fd);
    void (*retired)(void *context);
    void *context;
};

static void listen_again(void *context)
{
    struct listener *listener = context;
    for (size_t i = 0; i < listener->count; i++)
        event_add(listener->sockets[i], NULL);
}

/* The socket stays readable, so trying again at once would spin. */
static void rest(struct listener *listener, int error)
{
    if (!listener->failing)
        log_warning("cannot accept connections for now: %s; raise the limit on open files",
                    strerror(error));
    listener->failing = true;
    for (size_t i = 0; i < listener->count; i++)
        event_del(listener->sockets[i]);
    timer_after(listener->rest, REST_MS);
}

static void accept_some(struct listener *listener, int from, int most)
{
    for (int i = 0; i < most; i++) {
        int fd = accept4(from, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (fd >= 0) {
            listener->accepted(listener->context, fd);
        } else if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM) {
            rest(listener, errno);
            return;
        } else if (errno == EAGAIN) {
            listener->failing = false;
            return;
        }
    }
}

static void on_readable(evutil_socket_t fd, short what, void *context)
{
    (void)what;
    accept_some(context, fd, ACCEPTS_PER_TURN);
}

/* Returns 0, or the error. */
static int add_socket(struct listener *listener, struct loop *loop, const struct addrinfo *address,
                      bool both_families)
{
    const int on = 1;
    const int v6_only = !both_families;
    int fd = socket_open(address->ai_family);
    if (fd < 0)
        return errno;
    (void)setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    (void)setsockopt(fd, SOL_SOCKET, SO_REUSEPORT, &on, sizeof on);
    if (address->ai_family == AF_INET6)
        (void)setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &v6_only, sizeof v6_only);
    if (bind(fd, address->ai_addr, address->ai_addrlen) != 0 || listen(fd, BACKLOG) != 0) {
        int error = errno;
        close(fd);
        return error;
    }
    listener->sockets[listener->count++] =
        event_new(loop->base, fd, EV_READ | EV_PERSIST, on_readable, listener);
    return 0;
}

static const char *remedy(int error)
{
    if (error == EADDRINUSE)
        return "stop the program that has the port, or set listen to another";
    if (error == EACCES)
        return "set listen to a port above 1023";
    return "set listen to an address of this machine";
}

static bool add_sockets(struct listener *listener, struct loop *loop, const struct address *address,
                        struct error *err)
{
    const struct addrinfo hints = { .ai_flags = AI_PASSIVE, .ai_socktype = SOCK_STREAM };
    struct addrinfo *found;
    char port[16];
    (void)snprintf(port, sizeof port, "%d", address->port);
    int error = getaddrinfo(*address->host ? address->host : NULL, port, &hints, &found);
    if (error)
        return fail(err, "%s; %s", gai_strerror(error), remedy(0));

    for (const struct addrinfo *at = found; at && listener->count < MAX_SOCKETS; at = at->ai_next) {
        error = add_socket(listener, loop, at, !found->ai_next);
        if (error == EADDRINUSE) /* others may only mean that the machine has no IPv6 */
            break;
    }
    freeaddrinfo(found);
    if (listener->count == 0 || error == EADDRINUSE)
        return fail(err, "%s; %s", strerror(error), remedy(error));
    return true;
}

static void close_sockets(struct listener *listener)
{
    while (listener->count) {
        struct event *event = listener->sockets[--listener->count];
        int fd = event_get_fd(event);
        event_free(event);
        close(fd);
    }
}

static void finish_retiring(void *context)
{
    struct listener *listener = context;
    for (size_t i = 0; i < listener->count; i++)
        accept_some(listener, event_get_fd(listener->sockets[i]), BACKLOG);
    close_sockets(listener);
    listener->retired(listener->context);
}

struct listener *listener_open(struct loop *loop, const struct address *address,
                               void (*accepted)(void *context, int fd), void *context,
                               struct error *err)
{
    struct listener *listener = xmalloc(sizeof *listener);
    *listener = (struct listener){
        .rest = timer_new(loop, listen_again, listener),
        .retirement = timer_new(loop, finish_retiring, listener),
        .accepted = accepted,
        .context = context,
    };
    if (add_sockets(listener, loop, address, err)) {
        listen_again(listener);
        return listener;
    }
    struct buf name = { 0 };
    address_describe(address, &name);
    error_prefix(err, "cannot listen on %s: ", buf_text(&name));
    buf_free(&name);
    listener_close(listener);
    return NULL;
}

/* Linux gives each new connection to one of the sockets that share a port, and resets it if that
 * socket closes before accepting it. So first drop the packets that start connections, and let
 * the handshakes under way finish. A dropped one is sent again a second later, to the others. */
void listener_retire(struct listener *listener, void (*done)(void *context))
{
    struct sock_filter drop_syn[] = {
        BPF_STMT(BPF_LD | BPF_B | BPF_ABS, TCP_FLAGS_AT),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, TH_SYN, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, 0),
        BPF_STMT(BPF_RET | BPF_K, UINT32_MAX),
    };
    struct sock_fprog filter;
    memset(&filter, 0, sizeof filter);
    filter.len = COUNT_OF(drop_syn);
    filter.filter = drop_syn;
    for (size_t i = 0; i < listener->count; i++)
        (void)setsockopt(event_get_fd(listener->sockets[i]), SOL_SOCKET, SO_ATTACH_FILTER, &filter,
                         sizeof filter);
    listener->retired = done;
    timer_after(listener->retirement, HANDSHAKE_MS);
}

void listener_close(struct listener *listener)
{
    if (!listener)
        return;
    close_sockets(listener);
    timer_free(listener->rest);
    timer_free(listener->retirement);
    free(listener);
}

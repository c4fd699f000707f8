#include "proxy/net/dial.h"

#include <stdlib.h>

#include "proxy/net/connect.h"
#include "proxy/net/sentinel.h"
#include "proxy/net/tls.h"

enum {
    MASTER_POLL_MS = 20,
    MASTER_POLLS = 250,
};

struct dialer {
    struct loop *loop;
    struct address addresses[MAX_ALTERNATIVES]; /* with Sentinel, only the master's */
    size_t address_count;
    size_t first;
    SSL_CTX *tls;
    bool check_hostname;

    struct sentinel *sentinel;
    unsigned moves;
    void (*moved)(void *context);
    void *moved_context;
};

struct dial {
    struct dialer *dialer;
    dial_done *done;
    void *context;

    size_t at;
    size_t failures;
    unsigned moves; /* the dialer's, when the attempt began */
    struct connect *attempt;
    struct timer *master_poll;
    unsigned master_polls;
    struct buf why;
};

static void on_moved(void *context)
{
    struct dialer *dialer = context;
    dialer->moves++;
    if (dialer->moved)
        dialer->moved(dialer->moved_context);
}

struct dialer *dialer_new(struct loop *loop, const struct url *url, struct error *err)
{
    struct dialer *dialer = xcalloc(1, sizeof *dialer);
    dialer->loop = loop;
    dialer->check_hostname = url->tls.check_hostname;
    memcpy(dialer->addresses, url->addresses, sizeof dialer->addresses);
    dialer->address_count = url->kind == URL_SENTINEL ? 1 : url->address_count;

    bool usable = !url->tls.enabled || (dialer->tls = tls_client_context(&url->tls, err));
    if (usable && url->kind == URL_SENTINEL)
        usable = (dialer->sentinel = sentinel_open(loop, url, on_moved, dialer, err));
    if (usable)
        return dialer;
    dialer_free(dialer);
    return NULL;
}

void dialer_free(struct dialer *dialer)
{
    if (!dialer)
        return;
    sentinel_close(dialer->sentinel);
    SSL_CTX_free(dialer->tls);
    free(dialer);
}

void dialer_watch(struct dialer *dialer, void (*moved)(void *context), void *context)
{
    dialer->moved = moved;
    dialer->moved_context = context;
}

void dialer_skip(struct dialer *dialer)
{
    dialer->first = (dialer->first + 1) % dialer->address_count;
}

void dialer_describe(const struct dialer *dialer, struct buf *out)
{
    address_describe(&dialer->addresses[dialer->first], out);
}

void dial_cancel(struct dial *dial)
{
    connect_cancel(dial->attempt);
    timer_free(dial->master_poll);
    buf_free(&dial->why);
    free(dial);
}

static void finish(struct dial *dial, struct socket socket)
{
    dial->done(dial->context, socket, socket.fd < 0 ? buf_text(&dial->why) : NULL);
    dial_cancel(dial);
}

static void on_attempt(void *context, struct socket socket, const char *why);

static void start_attempt(struct dial *dial)
{
    struct dialer *dialer = dial->dialer;
    struct connect_target target = { dialer->addresses[dial->at], dialer->tls,
                                     dialer->check_hostname };
    dial->moves = dialer->moves;
    dial->attempt = connect_start(dialer->loop, &target, on_attempt, dial);
}

static void on_attempt(void *context, struct socket socket, const char *why)
{
    struct dial *dial = context;
    struct dialer *dialer = dial->dialer;
    dial->attempt = NULL;
    if (dial->moves != dialer->moves) {
        socket_close(&socket);
        timer_after(dial->master_poll, 0);
        return;
    }
    if (!why) {
        dialer->first = dial->at;
        finish(dial, socket);
        return;
    }
    buf_add_text(&dial->why, dial->failures ? "; nor to " : "cannot connect to ");
    address_describe(&dialer->addresses[dial->at], &dial->why);
    buf_printf(&dial->why, ": %s", why);
    dial->at = (dial->at + 1) % dialer->address_count;
    if (++dial->failures < dialer->address_count)
        start_attempt(dial);
    else
        finish(dial, NO_SOCKET);
}

/* A failover takes a moment, which is better waited out than reported. */
static void poll_master(void *context)
{
    struct dial *dial = context;
    struct error why;
    if (sentinel_master(dial->dialer->sentinel, &dial->dialer->addresses[0], &why)) {
        start_attempt(dial);
    } else if (++dial->master_polls < MASTER_POLLS) {
        timer_after(dial->master_poll, MASTER_POLL_MS);
    } else {
        buf_add_text(&dial->why, why.text);
        finish(dial, NO_SOCKET);
    }
}

struct dial *dial_start(struct dialer *dialer, dial_done *done, void *context)
{
    struct dial *dial = xmalloc(sizeof *dial);
    *dial =
        (struct dial){ .dialer = dialer, .done = done, .context = context, .at = dialer->first };
    if (dialer->sentinel) {
        dial->master_poll = timer_new(dialer->loop, poll_master, dial);
        timer_after(dial->master_poll, 0);
    } else {
        start_attempt(dial);
    }
    return dial;
}

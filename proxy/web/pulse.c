#include "proxy/web/pulse.h"

#include <stdlib.h>

#include "proxy/net/dial.h"

/* A load balancer with no broker behind it accepts and then hangs up, so a link must last a moment.
 * Nothing is sent: RabbitMQ would log each handshake that is broken off. */
enum {
    PAUSE_MS = 2500,
    LAST_MS = 500,
};

struct pulse {
    struct dialer *dialer;
    struct dial *dial;        /* while connecting */
    struct bufferevent *link; /* while seeing whether it lasts */
    struct timer *timer;
    bool up;
};

static void settle(struct pulse *pulse, bool up)
{
    if (pulse->link)
        bufferevent_free(pulse->link);
    pulse->link = NULL;
    pulse->up = up;
    timer_after(pulse->timer, PAUSE_MS);
}

static void on_hung_up(struct bufferevent *link, short what, void *context)
{
    (void)link;
    (void)what;
    struct pulse *pulse = context;
    dialer_skip(pulse->dialer);
    settle(pulse, false);
}

static void on_dialled(void *context, struct bufferevent *link, const char *why)
{
    struct pulse *pulse = context;
    pulse->dial = NULL;
    pulse->link = link;
    if (why) {
        settle(pulse, false);
        return;
    }
    bufferevent_setcb(link, NULL, NULL, on_hung_up, pulse);
    bufferevent_enable(link, EV_READ);
    timer_after(pulse->timer, LAST_MS);
}

static void step(void *context)
{
    struct pulse *pulse = context;
    if (pulse->link)
        settle(pulse, true);
    else
        pulse->dial = dial_start(pulse->dialer, on_dialled, pulse);
}

struct pulse *pulse_open(struct loop *loop, const struct url *broker, struct error *err)
{
    struct dialer *dialer = dialer_new(loop, broker, err);
    if (!dialer)
        return NULL;
    struct pulse *pulse = xmalloc(sizeof *pulse);
    *pulse = (struct pulse){ .dialer = dialer, .timer = timer_new(loop, step, pulse) };
    step(pulse);
    return pulse;
}

void pulse_close(struct pulse *pulse)
{
    if (!pulse)
        return;
    if (pulse->dial)
        dial_cancel(pulse->dial);
    if (pulse->link)
        bufferevent_free(pulse->link);
    timer_free(pulse->timer);
    dialer_free(pulse->dialer);
    free(pulse);
}

bool pulse_is_up(const struct pulse *pulse)
{
    return pulse->up;
}

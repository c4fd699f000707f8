#include "proxy/web/pulse.h"

#include <stdlib.h>

#include "proxy/net/dial.h"
#include "proxy/net/stream.h"

/* A load balancer with no broker behind it accepts and then hangs up, so a link must last a moment.
 * Nothing is sent: RabbitMQ would log each handshake that is broken off. */
enum {
    PAUSE_MS = 2500,
    LAST_MS = 500,
};

struct pulse {
    struct loop *loop;
    struct dialer *dialer;
    struct dial *dial;    /* while connecting */
    struct stream stream; /* while seeing whether it lasts */
    struct timer *timer;
    bool up;
};

static void settle(struct pulse *pulse, bool up)
{
    stream_close(&pulse->stream);
    pulse->up = up;
    timer_after(pulse->timer, PAUSE_MS);
}

static void ignore_bytes(void *context, struct span bytes)
{
    (void)context, (void)bytes;
}

static void on_hung_up(void *context, const char *why)
{
    (void)why;
    struct pulse *pulse = context;
    dialer_skip(pulse->dialer);
    settle(pulse, false);
}

static void on_dialled(void *context, struct socket socket, const char *why)
{
    static const struct stream_handlers handlers = { .received = ignore_bytes,
                                                     .ended = on_hung_up };
    struct pulse *pulse = context;
    pulse->dial = NULL;
    if (why) {
        settle(pulse, false);
        return;
    }
    stream_open(&pulse->stream, pulse->loop, socket, &handlers, pulse);
    timer_after(pulse->timer, LAST_MS);
}

static void step(void *context)
{
    struct pulse *pulse = context;
    if (stream_is_open(&pulse->stream))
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
    *pulse =
        (struct pulse){ .loop = loop, .dialer = dialer, .timer = timer_new(loop, step, pulse) };
    step(pulse);
    return pulse;
}

void pulse_close(struct pulse *pulse)
{
    if (!pulse)
        return;
    if (pulse->dial)
        dial_cancel(pulse->dial);
    stream_close(&pulse->stream);
    timer_free(pulse->timer);
    dialer_free(pulse->dialer);
    free(pulse);
}

bool pulse_is_up(const struct pulse *pulse)
{
    return pulse->up;
}

/* Events and remote control on Redis: kombu's fanout is publish and subscribe, and a reply is
 * pushed to the list that its request names. */
#include <stdlib.h>

#include "proxy/broker/redis/channels.h"
#include "proxy/broker/redis/lists.h"

enum {
    LINKS_NEEDED = 3, /* two subscriptions, and the link for replies */
    REPLIES_AT_ONCE = 256,
};

static void on_link_ready(struct lists *lists)
{
    if (++lists->links_ready == LINKS_NEEDED)
        lists->setup.handlers->ready(lists->setup.context);
}

static void on_down(void *context, const char *why)
{
    struct lists *lists = context;
    lists->setup.handlers->failed(lists->setup.context, why);
}

static void deliver(struct lists *lists, struct span message,
                    void (*handler)(void *, const struct letter *))
{
    struct buf body = { 0 };
    struct letter letter;
    if (envelope_read_letter(message, &letter, &body))
        handler(lists->setup.context, &letter);
    buf_free(&body);
}

static void on_message(void *context, struct span channel, struct span payload)
{
    struct lists *lists = context;
    const struct broker_handlers *handlers = lists->setup.handlers;
    if (span_is(channel, lists->control_channel))
        deliver(lists, payload, handlers->overheard);
    else if (span_skip(&channel, span_of(lists->events_channel)))
        deliver(lists, payload, handlers->event);
}

static void on_subscribed(void *context, const struct reply *reply)
{
    if (reply_error(reply))
        on_down(context, reply_error(reply));
    else if (reply)
        on_link_ready(context);
}

static void on_listener_up(void *context)
{
    struct lists *lists = context;
    struct buf pattern = { 0 };
    for (const char *at = lists->events_channel; *at; at++)
        buf_printf(&pattern, "%s%c", strchr("*?[]\\", *at) ? "\\" : "", *at);
    buf_add_char(&pattern, '*');
    redis_subscribe(lists->listener, buf_text(&pattern), true, on_subscribed, lists);
    redis_subscribe(lists->listener, lists->control_channel, false, on_subscribed, lists);
    buf_free(&pattern);
}

static void on_reply(void *context, const struct reply *reply);

static void await_reply(struct lists *lists)
{
    redis_call(lists->replies, on_reply, lists, "BRPOP", lists_named_key(lists, lists->reply_list),
               "1");
}

static void on_further_reply(void *context, const struct reply *reply)
{
    struct lists *lists = context;
    if (reply_span(reply).len)
        deliver(lists, reply_span(reply), lists->setup.handlers->reply);
}

/* With a round trip for each, a large fleet's replies would come too late to count. These pops do
 * not block, or a paused leader's would go on taking its successor's replies. */
static void on_replies_counted(void *context, const struct reply *reply)
{
    struct lists *lists = context;
    if (!reply)
        return;
    for (int64_t i = 0; i < MIN(reply_int(reply), REPLIES_AT_ONCE); i++)
        redis_call(lists->replies, on_further_reply, lists, "RPOP",
                   lists_named_key(lists, lists->reply_list));
    await_reply(lists);
}

static void on_reply(void *context, const struct reply *reply)
{
    struct lists *lists = context;
    if (reply_error(reply))
        on_down(lists, reply_error(reply));
    if (!reply || reply_error(reply))
        return;
    if (reply_count(reply) != 2) {
        await_reply(lists);
        return;
    }
    redis_call(lists->replies, on_replies_counted, lists, "LLEN",
               lists_named_key(lists, lists->reply_list));
    deliver(lists, reply_span(reply_at(reply, 1)), lists->setup.handlers->reply);
}

static void on_replies_up(void *context)
{
    await_reply(context);
    on_link_ready(context);
}

bool lists_open_mail(struct lists *lists, struct error *err)
{
    static const struct redis_handlers listener = { on_listener_up, on_down, on_message };
    static const struct redis_handlers replies = { on_replies_up, on_down, NULL };
    const struct config *config = lists->setup.config;
    lists->events_channel = kombu_event_channel(config, "");
    lists->control_channel = kombu_control_channel(config);

    /* Fixed names, so that a late reply never leaves a list behind for good. */
    lists->reply_list = lists->setup.visitor ? PLACE_PREFIX "roll-call" : PLACE_PREFIX "replies";
    lists->listener = redis_open(lists->setup.loop, &config->broker, &listener, lists, err);
    if (lists->listener)
        lists->replies = redis_open(lists->setup.loop, &config->broker, &replies, lists, err);
    return lists->replies != NULL;
}

void lists_close_mail(struct lists *lists)
{
    redis_close(lists->listener);
    redis_close(lists->replies);
    free(lists->events_channel);
    free(lists->control_channel);
}

json_t *lists_reply_to(struct broker *broker)
{
    return json_pack("{ss ss}", "exchange", "", "routing_key",
                     ((struct lists *)broker)->reply_list);
}

void lists_control(struct broker *broker, const struct letter *request)
{
    struct lists *lists = (struct lists *)broker;

    /* A worker that cannot push its reply exits. */
    if (ledger_is_full(lists->ledger))
        return;
    ledger_need_room(lists->ledger);
    char *exchange = xasprintf("%s.pidbox", lists->setup.config->control_exchange);
    struct buf envelope = { 0 };
    envelope_write_letter(request, exchange, &envelope);
    ledger_write(lists->ledger, "PUBLISH", lists->control_channel, buf_text(&envelope));
    buf_free(&envelope);
    free(exchange);
}

/* Workers' events and Celery's remote control (celery.events, kombu.pidbox). */
#include <stdlib.h>

#include "proxy/broker/amqp/rabbit.h"
#include "proxy/net/nonce.h"

amqp_exchange_declare_t rabbit_celery_exchange(const struct config *config, enum mailbox mailbox,
                                               struct buf *name)
{
    static const char *const types[MAILBOXES] = {
        [MAILBOX_REPLIES] = "direct", [MAILBOX_EVENTS] = "topic", [MAILBOX_OVERHEARD] = "fanout"
    };
    buf_truncate(name, 0);
    if (mailbox == MAILBOX_EVENTS)
        buf_add_text(name, config->event_exchange);
    else
        buf_printf(name, "%s%s.pidbox", mailbox == MAILBOX_REPLIES ? "reply." : "",
                   config->control_exchange);
    return (amqp_exchange_declare_t){ .exchange = amqp_text(buf_text(name)),
                                      .type = amqp_text(types[mailbox]),
                                      .durable = mailbox == MAILBOX_EVENTS };
}

static amqp_exchange_declare_t exchange_of(struct rabbit *rabbit, enum mailbox mailbox)
{
    return rabbit_celery_exchange(rabbit->setup.config, mailbox, &rabbit->scratch);
}

static bool is_from(const struct rabbit *rabbit, enum mailbox mailbox, const char *consumer)
{
    return rabbit->mailboxes[mailbox] && text_equals(rabbit->mailboxes[mailbox], consumer);
}

static void on_letter(void *context, const char *consumer, struct parcel *parcel)
{
    struct rabbit *rabbit = context;
    const struct span *properties = parcel->content.properties;
    struct letter letter = { .body = parcel->body };
    if (properties[PROPERTY_CONTENT_TYPE].len)
        span_copy(letter.content_type, sizeof letter.content_type,
                  properties[PROPERTY_CONTENT_TYPE]);
    span_copy(letter.ticket, sizeof letter.ticket,
              amqp_table_bytes(properties[PROPERTY_HEADERS], "ticket"));
    if (is_from(rabbit, MAILBOX_EVENTS, consumer))
        NOTIFY(rabbit, event, &letter);
    else if (is_from(rabbit, MAILBOX_REPLIES, consumer))
        NOTIFY(rabbit, reply, &letter);
    else
        NOTIFY(rabbit, overheard, &letter);
    free(parcel);
}

static void on_mailbox_lost(void *context, const char *consumer)
{
    struct rabbit *rabbit = context;
    rabbit_link_fail(rabbit->links[LINK_MANAGE], "has lost the queue \"%s\"", consumer);
}

/* Matches every event that we read, and costs RabbitMQ less to route than "#". */
#define EVENT_KEYS "*.*"

/* Exclusive, so that it goes with the connection. RabbitMQ 4.3 allows no other transient queue. */
static void open_mailbox(struct rabbit *rabbit, enum mailbox mailbox, const char *word)
{
    char *name = xasprintf(PLACE_PREFIX "%s.%s", word, nonce_new().text);
    rabbit->mailboxes[mailbox] = name;

    amqp_exchange_declare_t exchange = exchange_of(rabbit, mailbox);
    amqp_queue_declare_t queue = { .queue = amqp_text(name), .exclusive = true };
    amqp_queue_bind_t bind = { .queue = queue.queue,
                               .exchange = exchange.exchange,
                               .routing_key =
                                   amqp_text(mailbox == MAILBOX_EVENTS ? EVENT_KEYS : name) };
    rabbit_ask(rabbit->mail, AMQP_EXCHANGE_DECLARE_METHOD, &exchange, NULL, NULL);
    rabbit_ask(rabbit->mail, AMQP_QUEUE_DECLARE_METHOD, &queue, NULL, NULL);
    rabbit_ask(rabbit->mail, AMQP_QUEUE_BIND_METHOD, &bind, NULL, NULL);
    rabbit_consume(rabbit->mail, name, true, span_of(""));
}

void rabbit_open_mail(struct rabbit *rabbit)
{
    static const struct channel_handlers only_sends = { 0 };
    static const struct channel_handlers handlers = { .delivered = on_letter,
                                                      .cancelled = on_mailbox_lost };
    rabbit->control = rabbit_channel_open(rabbit->links[LINK_PUBLISH], &only_sends, NULL);
    rabbit->mail = rabbit_channel_open(rabbit->links[LINK_MANAGE], &handlers, rabbit);
    open_mailbox(rabbit, MAILBOX_REPLIES, "replies");
    if (rabbit->setup.visitor) {
        amqp_exchange_declare_t pidbox = exchange_of(rabbit, MAILBOX_OVERHEARD);
        rabbit_ask(rabbit->mail, AMQP_EXCHANGE_DECLARE_METHOD, &pidbox, NULL, NULL);
        return;
    }
    open_mailbox(rabbit, MAILBOX_EVENTS, "events");
    open_mailbox(rabbit, MAILBOX_OVERHEARD, "control");
}

json_t *rabbit_reply_to(struct broker *broker)
{
    struct rabbit *rabbit = (struct rabbit *)broker;
    struct span exchange = amqp_span(exchange_of(rabbit, MAILBOX_REPLIES).exchange);
    return json_pack("{ss% ss}", "exchange", exchange.data, exchange.len, "routing_key",
                     rabbit->mailboxes[MAILBOX_REPLIES]);
}

void rabbit_control(struct broker *broker, const struct letter *request)
{
    struct rabbit *rabbit = (struct rabbit *)broker;
    struct link *link = rabbit->links[LINK_PUBLISH];
    if (rabbit_link_blocked(link))
        return; /* as if it had been lost, which a control request may be */

    bool is_text = text_equals(request->content_type, serializer_content_type(SERIALIZER_JSON));
    struct amqp_content content = { .body_size = request->body.len };
    content.properties[PROPERTY_CONTENT_TYPE] = span_of(request->content_type);
    content.properties[PROPERTY_CONTENT_ENCODING] = span_of(is_text ? "utf-8" : "binary");
    content.properties[PROPERTY_HEADERS] = span_of("");

    amqp_basic_publish_t publish = { .exchange = exchange_of(rabbit, MAILBOX_OVERHEARD).exchange };
    uint16_t channel = rabbit_channel_number(rabbit->control);
    rabbit_tell(rabbit->control, AMQP_BASIC_PUBLISH_METHOD, &publish);
    amqp_content_write(rabbit_link_output(link), channel, &content);
    amqp_body_write(rabbit_link_output(link), channel, request->body, rabbit_link_frame_max(link));
    rabbit_run_soon(rabbit);
}

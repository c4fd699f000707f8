/* A client that asks for a managed queue reads an empty one instead, under the same consumer tag.
 * That queue is exclusive to its connection: a shared one would be down with its cluster node. */
#include <stdlib.h>

#include "proxy/door/amqp_session.h"
#include "proxy/net/nonce.h"

enum {
    MOST_CONSUMER_BYTES = 1 << 20, /* kept for one connection */
};

/* What a look has shown of a consumer's queue, since the bypass was switched on. */
enum original {
    ORIGINAL_UNSEEN,
    ORIGINAL_THERE,
    ORIGINAL_GONE,
};

/* Kept so that it can be moved between the fence and its queue when the bypass is switched. */
struct consumer {
    LIST_ENTRY(consumer) link;
    uint16_t channel;
    bool fenced;
    enum original original;
    char queue[NAME_SIZE];
    char tag[AMQP_MAX_SHORT + 1];
    struct buf request; /* the frame that starts it on its queue, with no reply */
};

static amqp_bytes_t declare_fence(struct session *session, uint16_t channel)
{
    if (!session->fence)
        session->fence = xasprintf(PLACE_FENCE ".%s", nonce_new().text);
    amqp_queue_declare_t declare = { .queue = amqp_text(session->fence),
                                     .exclusive = true,
                                     .nowait = true };
    session_send(session, SIDE_BROKER, channel, AMQP_QUEUE_DECLARE_METHOD, &declare);
    return declare.queue;
}

static void consume_fence(struct session *session, const struct consumer *consumer, bool nowait)
{
    amqp_basic_consume_t request = { .queue = declare_fence(session, consumer->channel),
                                     .consumer_tag = amqp_text(consumer->tag),
                                     .nowait = nowait };
    session_send(session, SIDE_BROKER, consumer->channel, AMQP_BASIC_CONSUME_METHOD, &request);
}

static struct consumer *remember(struct session *session, uint16_t channel,
                                 amqp_basic_consume_t request)
{
    struct consumer *consumer = xcalloc(1, sizeof *consumer);
    consumer->channel = channel;
    span_copy(consumer->queue, sizeof consumer->queue, amqp_span(request.queue));
    span_copy(consumer->tag, sizeof consumer->tag, amqp_span(request.consumer_tag));
    if (!consumer->tag[0])
        text_copy(consumer->tag, sizeof consumer->tag, nonce_new().text);
    request.consumer_tag = amqp_text(consumer->tag);
    request.nowait = true;
    struct buf frame = { 0 };
    amqp_method_write(&frame, channel, AMQP_BASIC_CONSUME_METHOD, &request);
    buf_add_span(&consumer->request, buf_span(&frame)); /* without the room that encoding took */
    buf_free(&frame);
    LIST_INSERT_HEAD(&session->consumers, consumer, link);
    session->consumer_bytes += sizeof *consumer + consumer->request.len;
    return consumer;
}

static void forget(struct session *session, struct consumer *consumer)
{
    session->consumer_bytes -= sizeof *consumer + consumer->request.len;
    LIST_REMOVE(consumer, link);
    buf_free(&consumer->request);
    free(consumer);
}

enum fate fence_consume(struct session *session, const struct amqp_frame *frame)
{
    char queue[NAME_SIZE];
    amqp_basic_consume_t *request = session_decode(session, frame);
    if (!request || !session_manages(session, request->queue, queue))
        return FATE_PASS;
    if (session->consumer_bytes > MOST_CONSUMER_BYTES)
        return session_refuse(session, AMQP_RESOURCE_ERROR,
                              "it has too many consumers of managed queues; use more connections");
    struct consumer *consumer = remember(session, frame->channel, *request);
    consumer->fenced = !session->door->bypass;
    request->consumer_tag = amqp_text(consumer->tag);
    if (consumer->fenced)
        consume_fence(session, consumer, request->nowait);
    else
        session_send(session, SIDE_BROKER, frame->channel, AMQP_BASIC_CONSUME_METHOD, request);
    return FATE_TAKEN;
}

enum fate fence_get(struct session *session, const struct amqp_frame *frame)
{
    char queue[NAME_SIZE];
    amqp_basic_get_t *request = session_decode(session, frame);
    if (!request || session->door->bypass || !session_manages(session, request->queue, queue))
        return FATE_PASS;
    request->queue = declare_fence(session, frame->channel);
    session_send(session, SIDE_BROKER, frame->channel, AMQP_BASIC_GET_METHOD, request);
    return FATE_TAKEN;
}

void fence_cancel(struct session *session, const struct amqp_frame *frame)
{
    const amqp_basic_cancel_t *cancel = session_decode(session, frame);
    struct consumer *consumer = cancel ? LIST_FIRST(&session->consumers) : NULL;
    while (consumer && !(consumer->channel == frame->channel &&
                         span_is(amqp_span(cancel->consumer_tag), consumer->tag)))
        consumer = LIST_NEXT(consumer, link);
    if (consumer)
        forget(session, consumer);
}

/* Channel 0 has no consumers, and stands for all. */
void fence_forget_channel(struct session *session, uint16_t channel)
{
    struct consumer *next;
    for (struct consumer *consumer = LIST_FIRST(&session->consumers); consumer; consumer = next) {
        next = LIST_NEXT(consumer, link);
        if (consumer->channel == channel || channel == 0)
            forget(session, consumer);
    }
}

static void switch_consumer(struct session *session, struct consumer *consumer)
{
    amqp_basic_cancel_t cancel = { .consumer_tag = amqp_text(consumer->tag), .nowait = true };
    session_send(session, SIDE_BROKER, consumer->channel, AMQP_BASIC_CANCEL_METHOD, &cancel);
    consumer->fenced = !consumer->fenced;
    if (consumer->fenced) {
        consume_fence(session, consumer, true);
    } else if (consumer->original == ORIGINAL_THERE) {
        relay_send(session->relay, SIDE_BROKER, buf_span(&consumer->request));
    } else {
        /* As RabbitMQ would have when it was deleted. A worker then declares it again, whereas the
         * refusal of a consume would end it. */
        session_send(session, SIDE_CLIENT, consumer->channel, AMQP_BASIC_CANCEL_METHOD, &cancel);
        forget(session, consumer);
        return;
    }
    consumer->original = ORIGINAL_UNSEEN;
}

void fence_follow_bypass(struct session *session)
{
    session->consumers_lag = false;
    struct consumer *next;
    for (struct consumer *consumer = LIST_FIRST(&session->consumers); consumer; consumer = next) {
        next = LIST_NEXT(consumer, link);
        if (consumer->fenced != session->door->bypass || session->state != SESSION_OPEN)
            continue;
        bool must_look = consumer->fenced && consumer->original == ORIGINAL_UNSEEN;
        if (must_look && !session->errand.kind)
            errand_find_original(session, consumer->queue);
        if (must_look || lane_is_publishing(lane_of(session, consumer->channel)))
            session->consumers_lag = true;
        else
            switch_consumer(session, consumer);
    }
}

void fence_note_original(struct session *session, const char *queue, bool exists)
{
    struct consumer *consumer;
    LIST_FOREACH(consumer, &session->consumers, link)
        if (consumer->fenced && session->door->bypass && text_equals(consumer->queue, queue))
            consumer->original = exists ? ORIGINAL_THERE : ORIGINAL_GONE;
}

void fence_free(struct session *session)
{
    fence_forget_channel(session, 0);
    free(session->fence);
}

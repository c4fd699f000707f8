/* What the door asks of the broker on its own channel: whether a queue exists, and the length or
 * the purge of all the places where a queue's tasks wait. For those two the client's own request
 * goes first, so the broker decides whether it may be made, and our figures are added to its reply.
 */
#include <stdlib.h>

#include "proxy/door/amqp_session.h"
#include "proxy/net/log.h"

enum {
    /* A purge misses the tasks that the scheduler has in hand, so it is done again after this. */
    PURGE_REST_MS = 150,
};

static void start(struct session *session, struct errand errand, const char *queue)
{
    session->errand = errand;
    session->errand.place.queue = session->errand.queue = xstrdup(queue);
    relay_pause(session->relay, SIDE_CLIENT, true);
}

void errand_end(struct session *session)
{
    free(session->errand.queue);
    session->errand = (struct errand){ 0 };
    relay_pause(session->relay, SIDE_CLIENT, false);
}

static void ask(struct session *session, enum place_kind kind, unsigned slot)
{
    struct errand *errand = &session->errand;
    uint16_t channel = session->own_channel;
    errand->place.kind = kind;
    errand->place.slot = slot;
    if (!session->own_channel_is_open)
        session_send(session, SIDE_BROKER, channel, AMQP_CHANNEL_OPEN_METHOD,
                     &(amqp_channel_open_t){ 0 });
    session->own_channel_is_open = true;

    struct buf name = { 0 };
    topology_name(&errand->place, &name);
    if (errand->kind == ERRAND_DECLARE_INBOX)
        topology_declare(&session->out, channel, session->door->config, &errand->place);
    else if (errand->kind == ERRAND_PURGE)
        amqp_method_write(&session->out, channel, AMQP_QUEUE_PURGE_METHOD,
                          &(amqp_queue_purge_t){ .queue = amqp_text(name.data) });
    else
        amqp_method_write(
            &session->out, channel, AMQP_QUEUE_DECLARE_METHOD,
            &(amqp_queue_declare_t){ .queue = amqp_text(name.data), .passive = true });
    session_send_out(session, SIDE_BROKER);
    buf_free(&name);
}

void errand_find_original(struct session *session, const char *queue)
{
    start(session, (struct errand){ .kind = ERRAND_FIND_ORIGINAL }, queue);
    ask(session, PLACE_ORIGINAL, 0);
}

/* A look needs no permission, so publishers need none of ours once a scheduler has run. */
void errand_find_inbox(struct session *session, const char *queue)
{
    start(session, (struct errand){ .kind = ERRAND_FIND_INBOX }, queue);
    ask(session, PLACE_INBOX, 0);
}

static bool covers(struct session *session, const struct amqp_frame *frame, amqp_bytes_t name,
                   char queue[NAME_SIZE])
{
    return !session->door->bypass && !lane_of(session, frame->channel)->closing &&
           session_manages(session, name, queue);
}

enum fate errand_length(struct session *session, const struct amqp_frame *frame)
{
    char queue[NAME_SIZE];
    const amqp_queue_declare_t *request = session_decode(session, frame);
    struct errand errand = { .kind = ERRAND_LENGTH,
                             .channel = frame->channel,
                             .wants_reply = true };
    if (request && request->passive && !request->nowait &&
        covers(session, frame, request->queue, queue))
        start(session, errand, queue);
    return FATE_PASS;
}

enum fate errand_purge(struct session *session, const struct amqp_frame *frame)
{
    char queue[NAME_SIZE];
    amqp_queue_purge_t *request = session_decode(session, frame);
    if (!request || !covers(session, frame, request->queue, queue))
        return FATE_PASS;
    struct errand errand = { .kind = ERRAND_PURGE,
                             .channel = frame->channel,
                             .wants_reply = !request->nowait };
    start(session, errand, queue);
    request->nowait = false;
    session_send(session, SIDE_BROKER, frame->channel, AMQP_QUEUE_PURGE_METHOD, request);
    return FATE_TAKEN;
}

static void report(struct session *session)
{
    struct errand *errand = &session->errand;
    uint32_t messages = (uint32_t)MIN(errand->messages, UINT32_MAX);
    bool is_awaited = errand->wants_reply && session->state == SESSION_OPEN &&
                      !lane_of(session, errand->channel)->closing;
    if (errand->kind == ERRAND_PURGE)
        session->door->hooks.purged(session->door->hook_context, errand->queue);
    if (is_awaited && errand->kind == ERRAND_PURGE)
        session_send(session, SIDE_CLIENT, errand->channel, AMQP_QUEUE_PURGE_OK_METHOD,
                     &(amqp_queue_purge_ok_t){ messages });
    else if (is_awaited)
        session_send(
            session, SIDE_CLIENT, errand->channel, AMQP_QUEUE_DECLARE_OK_METHOD,
            &(amqp_queue_declare_ok_t){ amqp_text(errand->queue), messages, errand->consumers });
    errand_end(session);
}

void errand_go_on(struct session *session)
{
    if (!session->errand.resting)
        return;
    session->errand.resting = false;
    session->errand.repeated = true;
    ask(session, PLACE_INBOX, 0);
}

/* Hold slots and delay tiers are numbered from 0, so the first that is missing ends each series. */
static void ask_next(struct session *session, bool last_existed)
{
    struct errand *errand = &session->errand;
    struct place last = errand->place;
    if (last.kind == PLACE_ORIGINAL) {
        ask(session, PLACE_INBOX, 0);
    } else if (last.kind == PLACE_INBOX) {
        ask(session, PLACE_HOLD, 0);
    } else if (last_existed) {
        ask(session, last.kind, last.slot + 1);
    } else if (last.kind == PLACE_HOLD) {
        ask(session, PLACE_DELAY, 0);
    } else if (errand->kind == ERRAND_PURGE && !errand->repeated) {
        errand->resting = true;
        session_wake_after(session, PURGE_REST_MS);
    } else {
        report(session);
    }
}

static void on_answer(struct session *session, bool exists)
{
    struct errand *errand = &session->errand;
    if (errand->kind == ERRAND_LENGTH || errand->kind == ERRAND_PURGE) {
        ask_next(session, exists);
    } else if (errand->kind == ERRAND_FIND_INBOX && !exists) {
        errand->kind = ERRAND_DECLARE_INBOX;
        ask(session, PLACE_INBOX, 0);
    } else if (errand->kind) {
        if (errand->kind == ERRAND_FIND_ORIGINAL)
            fence_note_original(session, errand->queue, exists);
        else
            publish_note_inbox(session, errand->queue, exists);
        errand_end(session);
    }
}

static void on_refusal(struct session *session, const amqp_channel_close_t *notice)
{
    session_send(session, SIDE_BROKER, session->own_channel, AMQP_CHANNEL_CLOSE_OK_METHOD,
                 &(amqp_channel_close_ok_t){ 0 });
    session->own_channel_is_open = false;
    if (session->errand.kind != ERRAND_PURGE || notice->reply_code == AMQP_NOT_FOUND) {
        on_answer(session, false);
        return;
    }
    log_warning("a purge of %s has left its held tasks: %.*s; give that user the read permission "
                "on " PLACE_PREFIX "*",
                session->errand.queue, SPAN_ARG(amqp_span(notice->reply_text)));
    report(session);
}

static void on_count(struct session *session, const struct amqp_frame *frame, const void *fields)
{
    struct errand *errand = &session->errand;
    if (frame->method == AMQP_QUEUE_PURGE_OK_METHOD) {
        errand->messages += ((const amqp_queue_purge_ok_t *)fields)->message_count;
    } else {
        const amqp_queue_declare_ok_t *seen = fields;
        errand->messages += seen->message_count;
        if (errand->place.kind == PLACE_ORIGINAL)
            errand->consumers = seen->consumer_count;
    }
    on_answer(session, true);
}

enum fate errand_from_broker(struct session *session, const struct amqp_frame *frame)
{
    struct errand *errand = &session->errand;
    bool is_ours = frame->channel == session->own_channel;
    bool is_awaited =
        errand->kind && errand->place.kind == PLACE_ORIGINAL && frame->channel == errand->channel;
    if (!is_ours && !is_awaited)
        return FATE_PASS;
    uint32_t reply =
        errand->kind == ERRAND_PURGE ? AMQP_QUEUE_PURGE_OK_METHOD : AMQP_QUEUE_DECLARE_OK_METHOD;
    const void *fields = NULL;
    if (frame->method == reply || frame->method == AMQP_CHANNEL_CLOSE_METHOD)
        fields = session_decode(session, frame);

    if (fields && frame->method == reply) {
        const amqp_queue_declare_ok_t *seen = errand->kind == ERRAND_LENGTH ? fields : NULL;
        if (!is_ours && seen && !span_is(amqp_span(seen->queue), errand->queue))
            return FATE_PASS; /* it answers an earlier request */
        on_count(session, frame, fields);
        return FATE_TAKEN;
    }
    if (fields && is_ours)
        on_refusal(session, fields);
    else if (fields)
        errand_end(session);
    return is_ours ? FATE_TAKEN : FATE_PASS;
}

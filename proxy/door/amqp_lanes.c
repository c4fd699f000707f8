/* What is under way on each channel: enough to know where a frame of ours may be put, and when
 * closing the connection would lose or repeat nothing. This sees every frame, so it reads the few
 * fields that it needs in place. */
#include "proxy/door/amqp_session.h"

struct lane *lane_of(struct session *session, uint16_t channel)
{
    while (session->lane_count <= channel)
        (void)ARRAY_PUSH(session->lanes, session->lane_count);
    return &session->lanes[channel];
}

bool lane_is_publishing(const struct lane *lane)
{
    return lane->awaits_header || lane->body_left;
}

bool lanes_are_publishing(const struct session *session)
{
    for (size_t i = 0; i < session->lane_count; i++)
        if (lane_is_publishing(&session->lanes[i]))
            return true;
    return false;
}

bool lanes_are_at_rest(const struct session *session)
{
    for (size_t i = 0; i < session->lane_count; i++)
        if (session->lanes[i].unacked || session->lanes[i].confirmed < session->lanes[i].published)
            return false;
    return !lanes_are_publishing(session);
}

/* Step past a method's id, `numbers` bytes and `names` short strings; read a number, or 0. */
static uint64_t field_after(struct span rest, size_t numbers, size_t names, size_t size)
{
    uint64_t number = 0;
    struct span name;
    bool whole = amqp_take_number(&rest, 4 + numbers, &number);
    for (size_t i = 0; whole && i < names; i++)
        whole = amqp_take_bytes(&rest, 1, &name);
    return whole && amqp_take_number(&rest, size, &number) ? number : 0;
}

static void note_ack(struct lane *lane, const struct amqp_frame *frame)
{
    uint64_t tag = field_after(frame->payload, 0, 0, 8);
    bool multiple =
        frame->method != AMQP_BASIC_REJECT_METHOD && field_after(frame->payload, 8, 0, 1) & 1;
    lane->unacked -= lane->unacked > 0;
    if (multiple && tag <= lane->last_delivered)
        lane->unacked = tag ? MIN(lane->unacked, lane->last_delivered - tag) : 0;
}

static void note_client(struct lane *lane, const struct amqp_frame *frame)
{
    if (frame->type == AMQP_FRAME_BODY) {
        lane->body_left -= MIN(lane->body_left, frame->payload.len);
    } else if (frame->type == AMQP_FRAME_HEADER) {
        lane->awaits_header = false;
        lane->body_left = field_after(frame->payload, 0, 0, 8);
    } else if (frame->method == AMQP_BASIC_PUBLISH_METHOD) {
        lane->awaits_header = true;
        lane->published += lane->confirms;
    } else if (frame->method == AMQP_BASIC_ACK_METHOD || frame->method == AMQP_BASIC_NACK_METHOD ||
               frame->method == AMQP_BASIC_REJECT_METHOD) {
        note_ack(lane, frame);
    } else if (frame->method == AMQP_BASIC_CONSUME_METHOD) {
        lane->acks |= !(field_after(frame->payload, 2, 2, 1) & 2);
    } else if (frame->method == AMQP_BASIC_GET_METHOD) {
        lane->acks |= !(field_after(frame->payload, 2, 1, 1) & 1);
    } else if (frame->method == AMQP_BASIC_RECOVER_METHOD) {
        lane->unacked = 0;
    } else if (frame->method == AMQP_CONFIRM_SELECT_METHOD) {
        lane->confirms = true;
    }
}

static void note_broker(struct lane *lane, const struct amqp_frame *frame)
{
    if (frame->method == AMQP_BASIC_DELIVER_METHOD || frame->method == AMQP_BASIC_GET_OK_METHOD) {
        lane->last_delivered++;
        lane->unacked += lane->acks;
    } else if (frame->method == AMQP_BASIC_ACK_METHOD || frame->method == AMQP_BASIC_NACK_METHOD) {
        bool multiple = field_after(frame->payload, 8, 0, 1) & 1;
        lane->confirmed =
            MAX(lane->confirmed + 1, multiple ? field_after(frame->payload, 0, 0, 8) : 0);
    }
}

void lane_note(struct session *session, enum side from, const struct amqp_frame *frame)
{
    struct lane *lane = lane_of(session, frame->channel);
    if (frame->method == AMQP_CHANNEL_CLOSE_METHOD || frame->method == AMQP_CHANNEL_OPEN_METHOD ||
        frame->method == AMQP_CHANNEL_CLOSE_OK_METHOD) {
        if (frame->method == AMQP_CHANNEL_CLOSE_OK_METHOD && !lane->closing)
            return; /* the client has not waited for it, and has opened the channel again */
        *lane = (struct lane){ .closing = frame->method != AMQP_CHANNEL_OPEN_METHOD };
        fence_forget_channel(session, frame->channel);
    } else if (from == SIDE_CLIENT) {
        note_client(lane, frame);
    } else {
        note_broker(lane, frame);
    }
}

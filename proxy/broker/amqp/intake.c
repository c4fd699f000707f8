/* Showing deliveries to the scheduler, in batches. */
#include "lib/base/hash.h"
#include "lib/wire/amqp_carry.h"
#include "proxy/broker/amqp/rabbit.h"

enum {
    REST_MS = 15,    /* at most */
    MANY_MOVES = 16, /* under way, when RabbitMQ is behind */
};

static enum task_verdict read_task(struct rabbit *rabbit, const struct parcel *parcel,
                                   struct message *message)
{
    const struct amqp_content *content = &parcel->content;
    if (!amqp_table_check(content->properties[PROPERTY_HEADERS], &message->problem)) {
        message->task = (struct task){ 0 };
        span_copy(message->task.id, sizeof message->task.id,
                  amqp_table_bytes(content->properties[PROPERTY_HEADERS], "id"));
        return TASK_MALFORMED;
    }
    enum task_verdict verdict =
        amqp_task_read(content, parcel->body, &rabbit->scratch, &message->task, &message->problem);
    if (!carry_has_room(content, rabbit_link_frame_max(rabbit->links[LINK_PUBLISH]))) {
        error_set(&message->problem,
                  "its headers fill a frame, and leave no room for a ticket; "
                  "put the data in the arguments, or raise frame_max in RabbitMQ");
        return TASK_MALFORMED;
    }
    if (!message->task.expires_ms)
        message->task.expires_ms = carry_deadline_ms(content, clock_now_ms());
    return verdict;
}

static void describe(struct rabbit *rabbit, const struct delivery *delivery,
                     struct message *message)
{
    const struct parcel *parcel = delivery->parcel;
    uint64_t digest = hash_add(HASH_START, parcel->body);
    message->from = delivery->queue->place;
    message->from.priority = amqp_content_priority(&parcel->content);
    message->ticket = carry_ticket(&parcel->content);
    message->maybe_twin = parcel->redelivered;
    message->digest = MAX(digest, 1);
    message->was_delivered = parcel->redelivered && message->from.kind == PLACE_HOST;
    message->problem.text[0] = '\0';
    message->verdict = read_task(rabbit, parcel, message);
}

void rabbit_run_intake(struct rabbit *rabbit)
{
    size_t count = 0;
    struct delivery *delivery;
    while (count < INTAKE_BATCH && (delivery = STAILQ_FIRST(&rabbit->for_intake))) {
        STAILQ_REMOVE_HEAD(&rabbit->for_intake, in_line);
        rabbit->batch_deliveries[count] = delivery;
        describe(rabbit, delivery, &rabbit->batch[count++]);
    }
    if (count)
        NOTIFY(rabbit, intake, rabbit->batch, count);
}

/* RabbitMQ syncs its disk for each batch, however small. So tasks are left to gather while they
 * would have to wait anyway: behind our other moves, or in a hold queue. */
void rabbit_steer_intake(struct rabbit *rabbit)
{
    struct link *link = rabbit->links[LINK_INTAKE];
    if (rabbit->moving < MANY_MOVES && !pace_is_flood(&rabbit->filings, clock_now_ms()))
        timer_stop(rabbit->rest);
    else if (rabbit->just_consumed && rabbit_link_is_caught_up(link))
        timer_after(rabbit->rest, REST_MS);
    rabbit->just_consumed = false;
    rabbit_link_pause(link, timer_is_set(rabbit->rest) || rabbit->consumed.bytes > HAND_BYTES);
}

void rabbit_move(struct broker *broker, struct message *message, const struct move *move)
{
    struct rabbit *rabbit = (struct rabbit *)broker;
    if (move->to.kind == PLACE_HOLD)
        pace_note(&rabbit->filings, clock_now_ms());
    rabbit_load(rabbit_transfer(rabbit, move), rabbit->batch_deliveries[message - rabbit->batch]);
}

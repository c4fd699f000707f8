/* Messages in hand, and their acknowledgements. */
#include <stdlib.h>

#include "proxy/broker/amqp/rabbit.h"

void rabbit_hand_init(struct hand *hand)
{
    TAILQ_INIT(&hand->deliveries);
}

struct delivery *rabbit_take(struct hand *hand, struct rabbit_queue *queue, struct parcel *parcel)
{
    struct delivery *delivery = xmalloc(sizeof *delivery);
    *delivery = (struct delivery){
        .hand = hand, .queue = queue, .parcel = parcel, .tag = parcel->tag, .size = parcel->size
    };
    TAILQ_INSERT_TAIL(&hand->deliveries, delivery, in_hand);
    hand->bytes += delivery->size;
    queue->in_hand++;
    return delivery;
}

static void let_go(struct delivery *delivery)
{
    delivery->hand->bytes -= delivery->size;
    delivery->queue->in_hand--;
    rabbit_mark(delivery->queue);
}

static void forget(struct delivery *delivery)
{
    TAILQ_REMOVE(&delivery->hand->deliveries, delivery, in_hand);
    free(delivery->parcel);
    free(delivery);
}

void rabbit_settle(struct delivery *delivery)
{
    let_go(delivery);
    delivery->settled = true;
    delivery->hand->settled++;
    rabbit_drain_release(delivery->drain);
}

void rabbit_requeue(struct delivery *delivery)
{
    amqp_basic_reject_t reject = { .delivery_tag = delivery->tag, .requeue = true };
    rabbit_tell(delivery->hand->channel, AMQP_BASIC_REJECT_METHOD, &reject);
    let_go(delivery);
    forget(delivery);
}

/* One ack covers the oldest, as far as all are settled. Each of the rest needs its own. */
void rabbit_send_acks(struct hand *hand)
{
    bool is_oldest = true;
    struct delivery *next = TAILQ_FIRST(&hand->deliveries);
    while (hand->settled && next) {
        struct delivery *delivery = next;
        next = TAILQ_NEXT(delivery, in_hand);
        if (!delivery->settled) {
            is_oldest = false;
            continue;
        }
        if (!is_oldest || !next || !next->settled)
            rabbit_tell(hand->channel, AMQP_BASIC_ACK_METHOD,
                        &(amqp_basic_ack_t){ delivery->tag, is_oldest });
        hand->settled--;
        forget(delivery);
    }
}

void rabbit_hand_free(struct hand *hand)
{
    rabbit_send_acks(hand);
    struct delivery *next;
    for (struct delivery *delivery = TAILQ_FIRST(&hand->deliveries); delivery; delivery = next) {
        next = TAILQ_NEXT(delivery, in_hand);
        forget(delivery);
    }
}

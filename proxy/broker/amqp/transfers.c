/* The publishing half of every move. A queue's transfers are sent in the order of asking, each
 * once it has its message and its lease is in the ledger. The source is settled by the confirm. */
#include <stdlib.h>

#include "lib/wire/amqp_carry.h"
#include "proxy/broker/amqp/rabbit.h"

struct transfer {
    TAILQ_ENTRY(transfer) in_queue;
    TAILQ_ENTRY(transfer) in_flight;
    struct rabbit_queue *to;
    uint64_t index;  /* among those to its queue */
    uint64_t number; /* among our publishes */
    bool awaits_ledger;
    bool awaits_message;
    struct delivery *delivery;
    struct span ticket;
    struct span headers_json;
    char texts[];
};

static struct span keep(char *at, struct span text)
{
    if (text.len)
        memcpy(at, text.data, text.len);
    return (struct span){ at, text.len };
}

static void on_recorded(void *context)
{
    struct transfer *transfer = context;
    transfer->awaits_ledger = false;
    rabbit_mark(transfer->to);
}

struct transfer *rabbit_transfer(struct rabbit *rabbit, const struct move *move)
{
    struct place to = move->to;
    if (to.kind == PLACE_DELAY)
        to.slot = topology_tier(move->due_ms - clock_now_ms());
    struct rabbit_queue *queue = rabbit_queue(rabbit, &to);

    struct transfer *transfer =
        xmalloc(sizeof *transfer + move->ticket.len + move->headers_json.len);
    *transfer = (struct transfer){ .to = queue, .index = queue->asked++, .awaits_message = true };
    transfer->ticket = keep(transfer->texts, move->ticket);
    transfer->headers_json = keep(transfer->texts + move->ticket.len, move->headers_json);
    TAILQ_INSERT_TAIL(&queue->transfers, transfer, in_queue);
    if (!queue->unsent)
        queue->unsent = transfer;
    queue->retired = false;
    rabbit->moving++;
    rabbit_ensure(queue);

    if (to.kind == PLACE_HOST && move->admission.id) {
        transfer->awaits_ledger = true;
        ledger_admit(rabbit->setup.ledger, &move->admission);
        ledger_after(rabbit->setup.ledger, on_recorded, transfer);
    }
    return transfer;
}

void rabbit_load(struct transfer *transfer, struct delivery *delivery)
{
    transfer->delivery = delivery;
    transfer->awaits_message = false;
    if (!transfer->awaits_ledger)
        rabbit_mark(transfer->to);
}

static void finish(struct transfer *transfer)
{
    if (transfer->delivery)
        rabbit_settle(transfer->delivery);
    TAILQ_REMOVE(&transfer->to->transfers, transfer, in_queue);
    transfer->to->rabbit->moving--;
    rabbit_mark(transfer->to);
    free(transfer);
}

static void publish(struct rabbit *rabbit, struct transfer *transfer)
{
    struct rabbit_queue *queue = transfer->to;
    struct link *link = rabbit->links[LINK_PUBLISH];
    struct parcel *parcel = transfer->delivery->parcel;
    bool dispatch = queue->place.kind == PLACE_HOST;
    amqp_basic_publish_t method = {
        .exchange = amqp_text(dispatch ? EXCHANGE_DISPATCH : ""),
        .routing_key = amqp_text(dispatch ? queue->place.queue : queue->name),
        .mandatory = true,
    };
    struct carry carry = { .to = queue->place,
                           .ticket = transfer->ticket,
                           .headers_json = transfer->headers_json,
                           .user = rabbit->setup.config->broker.user,
                           .now_ms = clock_now_ms(),
                           .frame_max = rabbit_link_frame_max(link) };
    uint16_t channel = rabbit_channel_number(rabbit->moves);
    rabbit_tell(rabbit->moves, AMQP_BASIC_PUBLISH_METHOD, &method);
    carry_write(rabbit_link_output(link), channel, &parcel->content, &carry);
    amqp_body_write(rabbit_link_output(link), channel, parcel->body, carry.frame_max);

    queue->largest_recently = MAX(queue->largest_recently, parcel->size);
    queue->used_ms = carry.now_ms;
    queue->unconfirmed++;
    transfer->number = ++rabbit->published;
    TAILQ_INSERT_TAIL(&rabbit->unconfirmed, transfer, in_flight);
    free(parcel);
    transfer->delivery->parcel = NULL;
}

void rabbit_send_transfers(struct rabbit_queue *queue)
{
    struct transfer *transfer;
    while ((transfer = queue->unsent) && rabbit_ensure(queue) && !transfer->awaits_ledger &&
           !transfer->awaits_message && !rabbit_holds_back_transfers(queue)) {
        queue->unsent = TAILQ_NEXT(transfer, in_queue);
        if (!transfer->delivery)
            rabbit_discount(queue);
        queue->sent++;
        if (transfer->delivery && queue->place.kind != PLACE_NOWHERE)
            publish(queue->rabbit, transfer);
        else
            finish(transfer);
    }
}

bool rabbit_has_landed(const struct rabbit_queue *queue, uint64_t first_so_many)
{
    const struct transfer *oldest = TAILQ_FIRST(&queue->transfers);
    return !oldest || oldest->index >= first_so_many;
}

static void on_confirmed(void *context, uint64_t number, bool and_earlier)
{
    struct rabbit *rabbit = context;
    struct transfer *next = TAILQ_FIRST(&rabbit->unconfirmed);
    while (next && next->number <= number) {
        struct transfer *transfer = next;
        next = TAILQ_NEXT(transfer, in_flight);
        if (!and_earlier && transfer->number != number)
            continue;
        struct rabbit_queue *queue = transfer->to;
        queue->unconfirmed--;
        queue->landed++;
        queue->length++;
        queue->ran_dry = false;
        TAILQ_REMOVE(&rabbit->unconfirmed, transfer, in_flight);
        finish(transfer);
    }
}

void rabbit_tend_confirms(struct rabbit *rabbit)
{
    struct link *link = rabbit->links[LINK_PUBLISH];
    const struct transfer *oldest = TAILQ_FIRST(&rabbit->unconfirmed);
    if (!oldest || oldest->number != rabbit->awaited || rabbit_link_blocked(link)) {
        rabbit->awaited = oldest ? oldest->number : 0;
        rabbit->awaited_s = 0;
    } else if (++rabbit->awaited_s > PATIENCE_S) {
        rabbit_link_fail(
            link, "has not confirmed a task for the queue \"%s\" in %d s; it is safe where it was",
            oldest->to->name, PATIENCE_S);
    }
}

void rabbit_open_moves(struct rabbit *rabbit)
{
    static const struct channel_handlers handlers = { .confirmed = on_confirmed };
    rabbit->moves = rabbit_channel_open(rabbit->links[LINK_PUBLISH], &handlers, rabbit);
    rabbit_ask(rabbit->moves, AMQP_CONFIRM_SELECT_METHOD, &(amqp_confirm_select_t){ 0 }, NULL,
               NULL);
}

void rabbit_free_transfers(struct rabbit_queue *queue)
{
    struct transfer *next;
    for (struct transfer *transfer = TAILQ_FIRST(&queue->transfers); transfer; transfer = next) {
        next = TAILQ_NEXT(transfer, in_queue);
        free(transfer);
    }
}

/* The queues that this term has had to do with: naming, declaring and forgetting them. */
#include <stdlib.h>

#include "proxy/broker/amqp/rabbit.h"

enum {
    HOLD_IDLE_MS = 10 * 60 * 1000, /* before an empty hold queue is removed */
};

struct family *rabbit_family(struct rabbit *rabbit, const char *name)
{
    struct family *family = map_get(&rabbit->families, name);
    if (!family) {
        family = xmalloc(sizeof *family);
        *family = (struct family){ .rabbit = rabbit, .name = xstrdup(name) };
        map_put(&rabbit->families, name, family);
    }
    return family;
}

static struct rabbit_queue *add_queue(struct rabbit *rabbit, const struct place *place,
                                      const char *name)
{
    struct rabbit_queue *queue = xmalloc(sizeof *queue);
    *queue =
        (struct rabbit_queue){ .rabbit = rabbit,
                               .family = rabbit_family(rabbit, place->queue ? place->queue : ""),
                               .name = xstrdup(name),
                               .place = *place,
                               .used_ms = clock_now_ms() };
    queue->place.queue = queue->family->name;
    queue->place.host_queue = place->kind == PLACE_HOST ? queue->name : NULL;
    TAILQ_INIT(&queue->transfers);
    STAILQ_INIT(&queue->reads);
    STAILQ_INIT(&queue->front);
    map_put(&rabbit->queues, name, queue);
    return queue;
}

struct rabbit_queue *rabbit_queue(struct rabbit *rabbit, const struct place *place)
{
    struct buf *name = &rabbit->scratch;
    buf_truncate(name, 0);
    topology_name(place, name);
    struct rabbit_queue *queue = map_get(&rabbit->queues, buf_text(name));
    return queue ? queue : add_queue(rabbit, place, buf_text(name));
}

struct rabbit_queue *rabbit_member(struct family *family, enum place_kind kind, unsigned slot)
{
    struct place place = { .kind = kind, .queue = family->name, .slot = slot };
    return rabbit_queue(family->rabbit, &place);
}

static void free_queue(void *value)
{
    struct rabbit_queue *queue = value;
    rabbit_free_transfers(queue);
    rabbit_free_reads(queue);
    timer_free(queue->put_back);
    free(queue->name);
    free(queue);
}

static void free_family(void *value)
{
    struct family *family = value;
    free(family->name);
    free(family);
}

void rabbit_free_queues(struct rabbit *rabbit)
{
    map_clear(&rabbit->queues, free_queue);
    map_clear(&rabbit->families, free_family);
}

static bool is_idle(const struct rabbit_queue *queue)
{
    return TAILQ_EMPTY(&queue->transfers) && STAILQ_EMPTY(&queue->reads) && !queue->gets &&
           !queue->in_hand;
}

void rabbit_mark(struct rabbit_queue *queue)
{
    if (queue->marked)
        return;
    queue->marked = true;
    TAILQ_INSERT_TAIL(&queue->rabbit->marked, queue, in_marked);
    rabbit_run_soon(queue->rabbit);
}

void rabbit_work_on_marked(struct rabbit *rabbit)
{
    struct rabbit_queue *queue;
    while (!rabbit->failed && (queue = TAILQ_FIRST(&rabbit->marked))) {
        TAILQ_REMOVE(&rabbit->marked, queue, in_marked);
        queue->marked = false;
        rabbit_send_transfers(queue);
        rabbit_do_reads(queue);
        if (queue->retired && !queue->marked && is_idle(queue))
            free_queue(map_remove(&rabbit->queues, queue->name));
    }
}

void rabbit_look(struct rabbit *rabbit, const char *name, answered *done, void *context)
{
    amqp_queue_declare_t look = { .queue = amqp_text(name), .passive = true };
    rabbit_ask(rabbit->requests, AMQP_QUEUE_DECLARE_METHOD, &look, done, context);
    rabbit_run_soon(rabbit);
}

void rabbit_bind(struct rabbit *rabbit, const char *queue, const char *exchange, const char *key,
                 answered *done, void *context)
{
    amqp_queue_bind_t bind = { .queue = amqp_text(queue),
                               .exchange = amqp_text(exchange),
                               .routing_key = amqp_text(key) };
    rabbit_ask(rabbit->requests, AMQP_QUEUE_BIND_METHOD, &bind, done, context);
}

static void on_declared(void *context, const struct answer *answer)
{
    struct rabbit_queue *queue = context;
    if (answer->refusal) {
        rabbit_give_up(queue->rabbit->requests, answer);
        return;
    }
    queue->presence = QUEUE_THERE;
    rabbit_mark(queue);
}

static void declare(struct rabbit_queue *queue)
{
    if (queue->presence != QUEUE_UNKNOWN)
        return;
    struct rabbit *rabbit = queue->rabbit;
    struct buf frame = { 0 };
    topology_declare(&frame, rabbit_channel_number(rabbit->requests), rabbit->setup.config,
                     &queue->place);
    rabbit_ask_frame(rabbit->requests, &frame, on_declared, queue);
    queue->presence = QUEUE_ASKED_FOR;
}

/* Slots and tiers are found by counting up, so there must be no gap below one. */
static void declare_with_lower(struct rabbit_queue *queue, unsigned *count)
{
    for (unsigned slot = 0; slot <= queue->place.slot; slot++)
        declare(rabbit_member(queue->family, queue->place.kind, slot));
    *count = MAX(*count, queue->place.slot + 1);
}

bool rabbit_ensure(struct rabbit_queue *queue)
{
    /* A worker declares its host queue; a task sent to none comes back by the retry exchange. */
    enum place_kind kind = queue->place.kind;
    if (queue->presence == QUEUE_THERE || kind == PLACE_HOST || kind == PLACE_NOWHERE)
        return true;
    if (queue->presence == QUEUE_ASKED_FOR)
        return false;
    if (kind == PLACE_HOLD)
        declare_with_lower(queue, &queue->family->hold_count);
    else if (kind == PLACE_DELAY)
        declare_with_lower(queue, &queue->family->tier_count);
    else if (kind != PLACE_ORIGINAL)
        declare(queue);
    else if (clock_now_ms() >= queue->family->look_again_ms)
        rabbit_find_original(queue->family);
    return false;
}

static void remove_if_last(struct rabbit_queue *hold)
{
    struct family *family = hold->family;
    if (hold->place.slot + 1 != family->hold_count || hold->presence == QUEUE_ASKED_FOR ||
        clock_now_ms() - hold->used_ms < HOLD_IDLE_MS)
        return;

    /* A quorum queue closes the connection at if_empty. */
    amqp_queue_delete_t request = { .queue = amqp_text(hold->name) };
    rabbit_ask(hold->rabbit->requests, AMQP_QUEUE_DELETE_METHOD, &request, NULL, NULL);
    hold->presence = QUEUE_UNKNOWN;
    family->hold_count--;
}

static void on_audited(void *context, const struct answer *answer)
{
    struct rabbit_queue *hold = context;
    const amqp_queue_declare_ok_t *seen = answer->fields;
    if (!is_idle(hold) || hold->length > 0 || hold->landed != hold->landed_at_audit)
        return;
    if (answer->refusal) {
        hold->presence = QUEUE_UNKNOWN;
        rabbit_ensure(hold);
    } else if (seen->message_count) {
        rabbit_read_all(hold, NULL);
    } else {
        remove_if_last(hold);
    }
}

/* What an earlier leader had in hand returns when its connection ends, which may be long after we
 * counted. The scheduler does not look at a slot that it thinks empty, so we do. */
void rabbit_tend_holds(struct family *family, int64_t now_ms)
{
    for (unsigned slot = family->watched ? family->hold_count : 0; slot-- > 0;) {
        struct rabbit_queue *hold = rabbit_member(family, PLACE_HOLD, slot);
        if (!is_idle(hold) || hold->length > 0) {
            hold->used_ms = now_ms;
            continue;
        }
        hold->landed_at_audit = hold->landed;
        rabbit_look(family->rabbit, hold->name, on_audited, hold);
    }
}

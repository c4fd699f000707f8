#include "proxy/scheduler/lookup.h"

#include <stdlib.h>

struct lookup {
    LIST_ENTRY(lookup) link;
    struct scheduler *scheduler;
    json_t *question;
    lookup_found *found;
    int64_t began_ms;
};

static void lookup_free(struct lookup *lookup)
{
    json_decref(lookup->question);
    free(lookup);
}

static bool read_found(struct scheduler *scheduler, struct span key, struct span value,
                       struct whereabouts *found)
{
    bool parked = span_is(key, ledger_key(scheduler->config, "parked").text);
    if (!(parked ? ticket_decode_parked(value, &found->ticket, &found->problem)
                 : ticket_decode(value, &found->ticket)))
        return false;
    found->queue = map_get(&scheduler->queues, found->ticket.queue);
    found->kind = parked ? PLACE_PARKED : PLACE_HOLD;
    if (span_is(key, ledger_subkey(scheduler->config, "delayed", found->ticket.queue).text))
        found->kind = PLACE_DELAY;
    found->line = NULL;
    for (size_t slot = 0; found->queue && slot < found->queue->slot_count; slot++)
        if (found->queue->lines[slot] && span_is(key, found->queue->lines[slot]->index.text))
            found->line = found->queue->lines[slot];
    return found->queue != NULL;
}

/* Placement goes on while the ledger is asked. An older lease is that of another copy. */
static bool was_admitted_meanwhile(const struct lookup *lookup, const char *id)
{
    const struct lease *lease = fleet_lease(lookup->scheduler->fleet, id);
    return lease && lease->admitted_ms >= lookup->began_ms;
}

static void on_found(void *context, const struct reply *reply)
{
    struct lookup *lookup = context;
    for (size_t i = 0; i < reply_count(reply); i++) {
        const struct reply *hit = reply_at(reply, i);
        struct whereabouts found;
        if (read_found(lookup->scheduler, reply_span(reply_at(hit, 0)),
                       reply_span(reply_at(hit, 1)), &found) &&
            !was_admitted_meanwhile(lookup, found.ticket.id))
            lookup->found(lookup->scheduler, lookup->question, &found);
    }
    lookup->found(lookup->scheduler, lookup->question, NULL);
    LIST_REMOVE(lookup, link);
    lookup_free(lookup);
}

static void list_indexes(struct scheduler *scheduler, struct strings *keys)
{
    strings_add(keys, span_of(ledger_key(scheduler->config, "parked").text));
    for (struct map_walk at = map_walk(&scheduler->queues); map_next(&at);) {
        const struct queue *queue = at.value;
        strings_add(keys, span_of(ledger_subkey(scheduler->config, "delayed", queue->name).text));
        for (size_t slot = 0; slot < queue->slot_count; slot++)
            if (queue->lines[slot] && queue->lines[slot]->stored)
                strings_add(keys, span_of(queue->lines[slot]->index.text));
    }
}

void lookup_start(struct scheduler *scheduler, const json_t *ids, json_t *question,
                  lookup_found *found)
{
    struct lookup *lookup = xmalloc(sizeof *lookup);
    *lookup = (struct lookup){ .scheduler = scheduler,
                               .question = json_incref(question),
                               .found = found,
                               .began_ms = clock_now_ms() };
    LIST_INSERT_HEAD(&scheduler->lookups, lookup, link);

    struct strings keys = { 0 };
    list_indexes(scheduler, &keys);
    ledger_begin(scheduler->ledger, "find");
    ledger_add_int(scheduler->ledger, (int64_t)keys.count);
    for (size_t i = 0; i < keys.count; i++)
        ledger_add_text(scheduler->ledger, keys.items[i]);
    for (size_t i = 0; i < json_array_size(ids); i++)
        ledger_add_text(scheduler->ledger, json_string_value(json_array_get(ids, i)));
    ledger_end(scheduler->ledger, on_found, lookup);
    strings_free(&keys);
}

void lookups_free(struct scheduler *scheduler)
{
    for (struct lookup *lookup = LIST_FIRST(&scheduler->lookups), *next; lookup; lookup = next) {
        next = LIST_NEXT(lookup, link);
        lookup_free(lookup);
    }
}

/* A task whose line is being sorted again may have passed intake since it was found. */
static struct line *present_line(struct scheduler *scheduler, const struct whereabouts *found)
{
    if (found->line && found->line->key)
        return found->line;
    struct sizing sizing;
    struct error err;
    size_task(scheduler, &found->ticket, false, &sizing, &err);
    return found->queue->found ? line_for(found->queue, &found->ticket, &sizing) : NULL;
}

void lookup_directive(struct scheduler *scheduler, const struct whereabouts *found,
                      enum directive_kind kind, const struct request *request)
{
    const struct ticket *ticket = &found->ticket;
    int64_t now_ms = clock_now_ms();
    directives_give(&scheduler->directives, ticket->id, kind, request, MAX(ticket->eta_ms, now_ms));
    if (found->kind == PLACE_PARKED) {
        queue_drain(found->queue, PLACE_PARKED);
    } else if (found->kind == PLACE_DELAY && kind == DIRECTIVE_DROP) {
        queue_index_delayed(found->queue, ticket->id, NULL);
    } else if (found->kind == PLACE_HOLD) {
        struct line *line = present_line(scheduler, found);
        if (!line)
            return;
        line->needs_sorting = true;
        line_review(line, now_ms);
    }
}

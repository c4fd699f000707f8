#include "proxy/ledger/listing.h"

#include <stdlib.h>

#include "lib/base/json.h"
#include "lib/lease/lease_record.h"
#include "proxy/ledger/keys.h"

static const unsigned char listing_lua[] = {
#include "proxy/ledger/listing.lua.inc"
};

bool listing_request(struct redis *redis, const struct config *config, unsigned states, size_t most,
                     redis_done *done, void *context)
{
    char *count = xasprintf("%zu", MIN(most, MAX_LISTED));
    bool sent =
        redis_call(redis, done, context, "EVAL", (const char *)listing_lua, "0",
                   ledger_key(config, "").text, count, states & LIST_RUNNING ? "running" : "",
                   states & LIST_HELD ? "held" : "", states & LIST_PARKED ? "parked" : "");
    free(count);
    return sent;
}

static json_t *read_task(const struct config *config, const char *state, struct span record)
{
    struct lease_record lease;
    if (text_equals(state, "running"))
        return lease_record_decode(record, &lease) ? lease_record_json(&lease) : NULL;

    struct ticket ticket;
    struct error problem, ignored;
    bool parked = text_equals(state, "parked"), memory_auto;
    if (!(parked ? ticket_decode_parked(record, &ticket, &problem)
                 : ticket_decode(record, &ticket)))
        return NULL;
    struct request request = ticket.asked;
    if (!parked)
        config_resolve(config, ticket.name, ticket.queue, &request, &memory_auto, &ignored);
    json_t *task = ticket_json(&ticket, &request, state);
    if (parked)
        json_object_set_new(task, "problem", json_text(problem.text));
    return task;
}

static int by_state_then_age(const void *a, const void *b)
{
    const json_t *first = *(json_t *const *)a, *second = *(json_t *const *)b;
    static const char order[] = "running held delayed parked";
    const char *first_at = strstr(order, json_get_text(first, "state"));
    const char *second_at = strstr(order, json_get_text(second, "state"));
    int64_t lead = first_at != second_at ? first_at - second_at
                                         : json_get_thousandths(first, "arrived") -
                                               json_get_thousandths(second, "arrived");
    return (lead > 0) - (lead < 0);
}

json_t *listing_read(const struct config *config, const struct reply *reply)
{
    if (reply_count(reply) == 0)
        return NULL;
    json_t *tasks = json_array();
    for (size_t i = 1; i + 1 < reply_count(reply); i += 2) {
        json_t *task = read_task(config, reply_span(reply_at(reply, i)).data,
                                 reply_span(reply_at(reply, i + 1)));
        if (task)
            json_array_append_new(tasks, task);
    }
    json_sort(tasks, by_state_then_age);
    return json_pack("{so sI}", "tasks", tasks, "total", (json_int_t)reply_int(reply_at(reply, 0)));
}

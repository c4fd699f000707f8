#include "lib/intake/history.h"

#include <stdlib.h>

#include "lib/base/fields.h"

static struct ending *copy_of(const struct ending *ending, struct span ticket)
{
    struct ending *copy = xmalloc(sizeof *copy + ticket.len + 1);
    *copy = *ending;
    span_copy(copy->ticket, ticket.len + 1, ticket);
    return copy;
}

static void store(const struct history *history, const char *id, const struct ending *ending)
{
    struct buf record = { 0 };
    fields_add_int(&record, ending->outcome);
    fields_add_int(&record, ending->ran);
    fields_add_int(&record, ending->ended_ms);
    buf_add_text(&record, ending->ticket);
    history->store(history->context, id, buf_text(&record));
    buf_free(&record);
}

static void forget(struct history *history, struct map *map, const char *id)
{
    if (!map_get(map, id))
        return;
    if (map == &history->kept)
        history->store(history->context, id, NULL);
    free(map_remove(map, id));
}

void history_add(struct history *history, const char *id, const struct ending *ending,
                 struct span ticket, bool keep)
{
    forget(history, &history->kept, id);
    forget(history, &history->passing, id);
    struct map *map = keep ? &history->kept : &history->passing;
    struct map_walk oldest = map_walk(map);
    if (map_count(map) >= (keep ? MAX_KEPT_ENDINGS : MAX_PASSING_ENDINGS) && map_next(&oldest))
        forget(history, map, oldest.key);

    struct ending *copy = copy_of(ending, ticket);
    map_put(map, id, copy);
    if (keep)
        store(history, id, copy);
}

const struct ending *history_find(const struct history *history, const char *id)
{
    const struct ending *ending = map_get(&history->passing, id);
    return ending ? ending : map_get(&history->kept, id);
}

void history_restore(struct history *history, const char *id, struct span record)
{
    int64_t outcome, ran, ended_ms;
    if (!fields_take_int(&record, &outcome) || !fields_take_int(&record, &ran) ||
        !fields_take_int(&record, &ended_ms) || outcome < 0 || outcome > OUTCOME_UNTAKEN)
        return;
    struct ending ending = { (enum outcome)outcome, ran != 0, ended_ms };
    free(map_put(&history->kept, id, copy_of(&ending, record)));
}

void history_store_all(const struct history *history)
{
    for (struct map_walk at = map_walk(&history->kept); map_next(&at);)
        store(history, at.key, at.value);
}

void history_free(struct history *history)
{
    map_clear(&history->kept, free);
    map_clear(&history->passing, free);
}

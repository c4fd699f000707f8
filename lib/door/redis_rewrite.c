#include "lib/door/redis_rewrite.h"

#include "lib/celery/place.h"
#include "lib/wire/resp_write.h"

/* The commonest first. */
static const struct redis_verb verbs[] = {
    { "LPUSH", TREAT_PUBLISH, KEYS_FIRST, EXPECT_DIVERTED },
    { "BRPOP", TREAT_POP, KEYS_BUT_LAST, EXPECT_NOTHING },
    { "MULTI", TREAT_FOLLOW, KEYS_NONE, EXPECT_MULTI },
    { "EXEC", TREAT_FOLLOW, KEYS_NONE, EXPECT_EXEC },

    { "BLPOP", TREAT_POP, KEYS_BUT_LAST, EXPECT_NOTHING },
    { "RPOP", TREAT_POP, KEYS_FIRST, EXPECT_NOTHING },
    { "LPOP", TREAT_POP, KEYS_FIRST, EXPECT_NOTHING },
    { "RPOPLPUSH", TREAT_POP, KEYS_FIRST, EXPECT_NOTHING },
    { "BRPOPLPUSH", TREAT_POP, KEYS_FIRST, EXPECT_NOTHING },
    { "LMOVE", TREAT_POP, KEYS_FIRST, EXPECT_NOTHING },
    { "BLMOVE", TREAT_POP, KEYS_FIRST, EXPECT_NOTHING },
    { "LMPOP", TREAT_POP, KEYS_COUNTED, EXPECT_NOTHING },
    { "BLMPOP", TREAT_POP, KEYS_COUNTED_AFTER_TIMEOUT, EXPECT_NOTHING },

    { "LLEN", TREAT_COUNT, KEYS_FIRST, EXPECT_NOTHING },
    { "EXISTS", TREAT_COUNT, KEYS_ALL, EXPECT_NOTHING },
    { "DEL", TREAT_PURGE, KEYS_ALL, EXPECT_PURGED },
    { "UNLINK", TREAT_PURGE, KEYS_ALL, EXPECT_PURGED },

    { "SELECT", TREAT_FOLLOW, KEYS_NONE, EXPECT_SELECT },
    { "HELLO", TREAT_FOLLOW, KEYS_NONE, EXPECT_HELLO },
    { "RESET", TREAT_FOLLOW, KEYS_NONE, EXPECT_RESET },
    { "WATCH", TREAT_FOLLOW, KEYS_NONE, EXPECT_WATCH },
    { "UNWATCH", TREAT_FOLLOW, KEYS_NONE, EXPECT_UNWATCH },
    { "DISCARD", TREAT_FOLLOW, KEYS_NONE, EXPECT_DISCARD },
    { "CLIENT", TREAT_CLIENT, KEYS_NONE, EXPECT_NOTHING },
    { "SUBSCRIBE", TREAT_FOLLOW, KEYS_NONE, EXPECT_CHANNELS },
    { "UNSUBSCRIBE", TREAT_FOLLOW, KEYS_NONE, EXPECT_CHANNELS },
    { "PSUBSCRIBE", TREAT_FOLLOW, KEYS_NONE, EXPECT_PATTERNS },
    { "PUNSUBSCRIBE", TREAT_FOLLOW, KEYS_NONE, EXPECT_PATTERNS },
    { "SSUBSCRIBE", TREAT_FOLLOW, KEYS_NONE, EXPECT_SHARDS },
    { "SUNSUBSCRIBE", TREAT_FOLLOW, KEYS_NONE, EXPECT_SHARDS },

    { "MONITOR", TREAT_FOLLOW, KEYS_NONE, EXPECT_ANYTHING },
    { "SYNC", TREAT_FOLLOW, KEYS_NONE, EXPECT_ANYTHING },
    { "PSYNC", TREAT_FOLLOW, KEYS_NONE, EXPECT_ANYTHING },
    { "REPLCONF", TREAT_FOLLOW, KEYS_NONE, EXPECT_ANYTHING },
};

struct redis_command redis_command_of(struct span bytes)
{
    struct redis_command command = { bytes, NULL, resp_words_of(bytes) };
    struct span name;
    if (!resp_next_word(&command.arguments, &name) || name.len == 0)
        return command;
    char initial = (char)(name.data[0] & ~('a' - 'A'));
    for (size_t i = 0; i < COUNT_OF(verbs) && !command.verb; i++) {
        if (verbs[i].name[0] == initial && span_is_nocase(name, verbs[i].name))
            command.verb = &verbs[i];
    }
    return command;
}

/* None for a command that Redis will refuse, and must be left to refuse in its own words. */
static struct resp_words keys_of(const struct redis_command *command)
{
    const struct redis_verb *verb = command->verb;
    struct resp_words keys = command->arguments;
    struct span word;
    int64_t count = 0;
    if (verb->keys == KEYS_FIRST) {
        count = verb->treatment == TREAT_PUBLISH ? keys.left > 1
                : verb->treatment == TREAT_COUNT ? keys.left == 1
                                                 : 1;
    } else if (verb->keys == KEYS_ALL || verb->keys == KEYS_BUT_LAST) {
        count = (int64_t)keys.left - (verb->keys == KEYS_BUT_LAST);
    } else if (verb->keys != KEYS_NONE) {
        if (verb->keys == KEYS_COUNTED_AFTER_TIMEOUT)
            resp_next_word(&keys, &word);
        if (!resp_next_word(&keys, &word) || !resp_to_int(word, &count))
            count = 0;
    }
    keys.left = (size_t)MIN(MAX(count, 0), (int64_t)keys.left);
    return keys;
}

struct queue_key {
    char queue[NAME_SIZE];
    int priority;
};

static bool split_key(const struct config *config, const struct redis_verb *verb, struct span key,
                      struct queue_key *found)
{
    if (config_split_key(config, key, found->queue, &found->priority))
        return true;
    if (!*config->key_prefix || !text_equals(verb->name, "EXISTS"))
        return false;

    /* kombu forgets global_keyprefix on this one command. */
    struct buf whole = { 0 };
    buf_add_text(&whole, config->key_prefix);
    buf_add_span(&whole, key);
    bool managed = config_split_key(config, buf_span(&whole), found->queue, &found->priority);
    buf_free(&whole);
    return managed;
}

bool redis_names_queue(const struct config *config, const struct redis_command *command)
{
    struct span key;
    struct queue_key found;
    for (struct resp_words keys = keys_of(command); resp_next_word(&keys, &key);) {
        if (split_key(config, command->verb, key, &found))
            return true;
    }
    return false;
}

/* PLACE_NOWHERE is the fence. */
static void add_place(const struct config *config, enum place_kind kind,
                      const struct queue_key *key, struct buf *out)
{
    struct buf name = { 0 };
    buf_add_text(&name, config->key_prefix);
    if (kind == PLACE_NOWHERE) {
        buf_add_text(&name, PLACE_FENCE);
    } else {
        place_name(&(struct place){ .kind = kind, .queue = key->queue }, &name);
        config_add_priority_suffix(config, key->priority, &name);
    }
    resp_add_bulk(out, buf_span(&name));
    buf_free(&name);
}

static void add_queue(const struct queue_key *key, struct redis_rewrite *out)
{
    buf_add(&out->queues, key->queue, strlen(key->queue) + 1);
}

static void rename_keys(const struct config *config, const struct redis_command *command,
                        enum place_kind to, struct redis_rewrite *out)
{
    struct resp_words keys = keys_of(command);
    struct span key;
    struct queue_key found;
    buf_add(&out->head, command->bytes.data, (size_t)(keys.rest.data - command->bytes.data));
    while (resp_next_word(&keys, &key)) {
        if (!split_key(config, command->verb, key, &found)) {
            resp_add_bulk(&out->head, key);
            continue;
        }
        add_place(config, to, &found, &out->head);
        if (to == PLACE_INBOX)
            add_queue(&found, out);
    }
    out->tail = keys.rest;
}

static void add_script_key(const struct config *config, const struct redis_verb *verb,
                           struct span key, struct buf *arguments, struct redis_rewrite *out)
{
    struct queue_key found;
    if (!split_key(config, verb, key, &found)) {
        resp_add_bulk(&out->head, key);
        for (int i = 0; i < 3; i++)
            resp_add_bulk(arguments, span_of(""));
        return;
    }
    add_place(config, PLACE_ORIGINAL, &found, &out->head);
    resp_add_bulk(arguments, span_of(found.queue));
    add_place(config, PLACE_INBOX, &found, arguments);
    add_place(config, PLACE_DELAY, &found, arguments);
    if (verb->treatment == TREAT_PURGE)
        add_queue(&found, out);
}

static void call_script(const struct config *config, const struct redis_command *command,
                        struct span script, struct redis_rewrite *out)
{
    struct resp_words keys = keys_of(command);
    struct buf count = { 0 };
    buf_add_int(&count, (int64_t)keys.left);
    resp_add_array(&out->head, 5 + 4 * keys.left);
    resp_add_bulk(&out->head, span_of("EVAL"));
    resp_add_bulk(&out->head, script);
    resp_add_bulk(&out->head, buf_span(&count));

    struct buf arguments = { 0 };
    resp_add_bulk(&arguments, span_of(command->verb->name));
    resp_add_bulk(&arguments, span_of(config->key_prefix));
    for (struct span key; resp_next_word(&keys, &key);)
        add_script_key(config, command->verb, key, &arguments, out);
    buf_add_span(&out->head, buf_span(&arguments));
    buf_free(&arguments);
    buf_free(&count);
}

void redis_rewrite(const struct config *config, const struct redis_command *command,
                   struct span queue_script, struct redis_rewrite *out)
{
    enum redis_treatment treatment = command->verb->treatment;
    if (treatment == TREAT_PUBLISH || treatment == TREAT_POP)
        rename_keys(config, command, treatment == TREAT_POP ? PLACE_NOWHERE : PLACE_INBOX, out);
    else
        call_script(config, command, queue_script, out);
}

void redis_add_refusal(const char *why, struct buf *out)
{
    struct buf error = { 0 };
    buf_add_text(&error, "ERR headroom: ");
    text_add_printable(&error, span_of(why));
    const struct span words[] = { span_of("EVAL"), span_of("return {err = ARGV[1]}"), span_of("0"),
                                  buf_span(&error) };
    resp_add_command(out, words, COUNT_OF(words));
    buf_free(&error);
}

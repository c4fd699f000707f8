#include "proxy/net/reply.h"

#include <hiredis/hiredis.h>
#include <stdlib.h>

/* hiredis moves all unread bytes down after nearly every reply, so it is fed little at a time. */
enum {
    FEED_BYTES = 4096
};

struct reply_reader *reply_reader_new(void)
{
    redisReader *reader = redisReaderCreate();
    if (!reader)
        abort();
    return (struct reply_reader *)reader;
}

void reply_reader_free(struct reply_reader *reader)
{
    if (reader)
        redisReaderFree((redisReader *)reader);
}

bool reply_read(struct reply_reader *reader, struct span *input, struct reply **reply)
{
    for (;;) {
        void *object = NULL;
        if (redisReaderGetReply((redisReader *)reader, &object) != REDIS_OK)
            return false;
        *reply = object;
        if (object || input->len == 0)
            return true;
        size_t len = MIN(input->len, FEED_BYTES);
        if (redisReaderFeed((redisReader *)reader, input->data, len) != REDIS_OK)
            return false;
        *input = (struct span){ input->data + len, input->len - len };
    }
}

void reply_free(struct reply *reply)
{
    freeReplyObject(reply);
}

/* `reply` as hiredis has it, if it is of `type`; else NULL. */
static const redisReply *as(const struct reply *reply, int type)
{
    const redisReply *object = (const redisReply *)reply;
    return object && object->type == type ? object : NULL;
}

const char *reply_error(const struct reply *reply)
{
    const redisReply *error = as(reply, REDIS_REPLY_ERROR);
    return error ? error->str : NULL;
}

bool reply_is_nil(const struct reply *reply)
{
    return as(reply, REDIS_REPLY_NIL) != NULL;
}

int64_t reply_int(const struct reply *reply)
{
    const redisReply *integer = as(reply, REDIS_REPLY_INTEGER);
    if (integer)
        return integer->integer;
    int64_t value;
    return span_to_int(reply_span(reply), &value) ? value : 0;
}

struct span reply_span(const struct reply *reply)
{
    const redisReply *text = as(reply, REDIS_REPLY_STRING);
    if (!text)
        text = as(reply, REDIS_REPLY_STATUS);
    return text ? (struct span){ text->str, text->len } : span_of("");
}

size_t reply_count(const struct reply *reply)
{
    const redisReply *array = as(reply, REDIS_REPLY_ARRAY);
    return array ? array->elements : 0;
}

const struct reply *reply_at(const struct reply *reply, size_t index)
{
    const redisReply *array = as(reply, REDIS_REPLY_ARRAY);
    return array && index < array->elements ? (const struct reply *)array->element[index] : NULL;
}

/* Turns what Redis sends into replies. The only user of hiredis, as a codec for RESP2. */
#pragma once

#include "proxy/net/redis.h"

struct reply_reader *reply_reader_new(void);

/* NULL is allowed. */
void reply_reader_free(struct reply_reader *reader);

/* Take bytes from the front of `input` until they complete a reply, which the caller frees. With
 * all of them taken and none complete, `reply` is NULL. False if they are not RESP. */
bool reply_read(struct reply_reader *reader, struct span *input, struct reply **reply);
void reply_free(struct reply *reply);

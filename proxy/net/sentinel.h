/* Follows a Redis master through its sentinels. An address counts only once the server there has
 * itself said that it is a master. */
#pragma once

#include "lib/config/url.h"
#include "proxy/net/loop.h"

/* `url` is copied. `moved` is called when the sentinels name another master than before. NULL if
 * the URL's TLS files cannot be used. */
struct sentinel *sentinel_open(struct loop *loop, const struct url *url,
                               void (*moved)(void *context), void *context, struct error *err);

/* Safe from `moved`. NULL is allowed. */
void sentinel_close(struct sentinel *sentinel);

/* False, with the reason, while no master is known. The last one stays known while no sentinel
 * answers. */
bool sentinel_master(const struct sentinel *sentinel, struct address *master, struct error *why);

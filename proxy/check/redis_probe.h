/* Can headroom use this Redis? It changes nothing there. */
#pragma once

#include "lib/config/config.h"
#include "proxy/check/findings.h"
#include "proxy/net/loop.h"

/* Try the ledger's Redis, which on Redis is the broker too: the login, eviction, and each
 * permission. Runs `loop` until that is done, which takes a bounded time. */
void redis_probe(struct loop *loop, const struct config *config, struct findings *findings);

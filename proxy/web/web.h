/* The dashboard and the HTTP endpoints. All that they show is read from the ledger, so any headroom
 * process can serve them, leader or not. */
#pragma once

#include "lib/config/config.h"
#include "proxy/net/loop.h"

struct web;

/* Listen on config->http, sharing the port with a process that is taking over. Nothing of `config`
 * is borrowed. */
struct web *web_open(struct loop *loop, const struct config *config, struct error *err);

/* NULL is allowed. */
void web_close(struct web *web);

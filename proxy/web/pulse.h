/* Whether this process can reach a broker that is not its ledger. A door or a standby may have no
 * link of its own to tell by, so this one connects every few seconds, and hangs up. */
#pragma once

#include "lib/config/url.h"
#include "proxy/net/loop.h"

struct pulse;

/* NULL if the URL's TLS files cannot be used. */
struct pulse *pulse_open(struct loop *loop, const struct url *broker, struct error *err);

/* NULL is allowed. */
void pulse_close(struct pulse *pulse);

/* Whether the last attempt succeeded. */
bool pulse_is_up(const struct pulse *pulse);

/* The leader's writes to the ledger. They are gathered, and sent in order as one script that first
 * checks the leader's token, so a deposed leader can write nothing. A write that fails, or whose
 * fate is unknown, ends the term. */
#pragma once

#include "lib/base/span.h"

struct ledger;

/* What is written when a task is admitted. */
struct admission {
    struct span id;
    struct span lease;
};

void ledger_admit(struct ledger *ledger, const struct admission *admission);

/* Call `done` once every write so far is in Redis; never, if the term ends first. Calls come in
 * order, and not before this returns. The ledger is closed before the broker is. */
void ledger_after(struct ledger *ledger, void (*done)(void *context), void *context);

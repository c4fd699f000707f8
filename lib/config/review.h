/* Holds what the configuration promises against the hosts that it describes. Hosts with no capacity
 * file are unknown here, so the findings are warnings. */
#pragma once

#include "lib/config/config.h"

/* Add a warning for guarantees that exceed the cluster, and for each rule that fits no host. */
void config_review(const struct config *config, struct strings *warnings);

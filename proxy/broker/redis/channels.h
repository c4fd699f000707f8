/* The channels that kombu makes of Celery's exchanges on Redis. The caller frees each name. */
#pragma once

#include "lib/config/config.h"

static inline char *kombu_control_channel(const struct config *config)
{
    return xasprintf("%s/%d.%s.pidbox", config->key_prefix, config->broker.database,
                     config->control_exchange);
}

/* There is one for each routing key. */
static inline char *kombu_event_channel(const struct config *config, const char *routing_key)
{
    return xasprintf("%s/%d.%s/%s", config->key_prefix, config->broker.database,
                     config->event_exchange, routing_key);
}

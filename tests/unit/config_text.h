/* Configs from text, for tests. A bad text fails the test. */
#pragma once

#include "lib/config/config.h"

struct config *config_from_text(const char *text);
void config_add_host_text(struct config *config, const char *name, const char *text);

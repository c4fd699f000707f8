/* [proxy]: the defaults and errors that take more than one setting to tell. */
#pragma once

#include "lib/config/parse.h"

/* Apply `overrides` to `section`, and read it into `config`. */
bool proxy_section_read(struct ini_section *section, const struct config_overrides *overrides,
                        environment_lookup *environment, struct config *config, struct error *err);

/* What is legal but doubtful. */
#pragma once

#include "lib/config/config.h"
#include "lib/config/ini.h"

/* Add to the config's warnings, at the line that ini_blame() gives. */
static inline void config_warn(struct config *config, const struct ini_section *section,
                               const char *key, const char *text)
{
    struct error warning;
    (void)ini_fail(section, key, &warning, "%s", text);
    strings_add(&config->warnings, span_of(warning.text));
}

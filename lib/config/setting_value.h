/* The value of one setting, from text and back. `object` is the struct that its table fills. */
#pragma once

#include "lib/config/settings.h"

enum {
    MAX_LIST_ITEMS = 1024
};

/* Relative paths start at the folder of `file`, unless that is NULL. The error lacks its subject:
 * the caller puts the setting's name first. */
bool setting_value_parse(const struct setting *setting, const char *text, const char *file,
                         void *object, struct error *err);
void setting_value_free(const struct setting *setting, void *object);

/* Append it for people, with no secret; nothing if it has no value. */
void setting_value_describe(const struct setting *setting, const void *object, struct buf *out);
bool setting_value_equals(const struct setting *setting, const void *a, const void *b);

/* NULL unless the type is a number; its unit is in `enum setting_type`. */
const int64_t *setting_value_number(const struct setting *setting, const void *object);

/* C strings, and making users' text safe to show. */
#pragma once

#include "lib/base/buf.h"

static inline bool text_equals(const char *a, const char *b)
{
    return strcmp(a, b) == 0;
}

static inline bool text_starts(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* Copy, cutting to fit. */
void text_copy(char *to, size_t size, const char *from);

/* Append `text` as valid UTF-8 that can neither start a log line nor drive a terminal: control
 * characters, direction overrides and stray bytes become \xNN. */
void text_add_printable(struct buf *out, struct span text);

/* An owned list of strings. Start from `{ 0 }`. */
struct strings {
    char **items;
    size_t count;
};

void strings_add(struct strings *list, struct span text);
bool strings_has(const struct strings *list, const char *text);
void strings_free(struct strings *list);

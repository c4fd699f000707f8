#include "lib/base/text.h"

#include <stdlib.h>

void text_copy(char *to, size_t size, const char *from)
{
    size_t len = strnlen(from, size - 1);
    memcpy(to, from, len);
    to[len] = '\0';
}

static bool is_printable(uint32_t point)
{
    bool control = point < 0x20 || (point >= 0x7f && point < 0xa0);
    bool layout = (point >= 0x2028 && point <= 0x202e) || (point >= 0x2066 && point <= 0x2069);
    bool surrogate = point >= 0xd800 && point < 0xe000;
    return !control && !layout && !surrogate && point <= 0x10ffff;
}

/* The length of the printable UTF-8 character at `at`, or 0. */
static size_t printable_length(const unsigned char *at, size_t left)
{
    static const uint32_t least[] = { 0, 0, 0x80, 0x800, 0x10000 };
    if (at[0] < 0x80)
        return is_printable(at[0]) ? 1 : 0;
    if (at[0] < 0xc0 || at[0] >= 0xf8)
        return 0;
    size_t len = 2 + (size_t)(at[0] >= 0xe0) + (size_t)(at[0] >= 0xf0);
    if (len > left)
        return 0;
    uint32_t point = at[0] & (0x7fU >> len);
    for (size_t i = 1; i < len; i++) {
        if ((at[i] & 0xc0) != 0x80)
            return 0;
        point = point << 6 | (at[i] & 0x3fU);
    }
    return point >= least[len] && is_printable(point) ? len : 0;
}

void text_add_printable(struct buf *out, struct span text)
{
    const unsigned char *bytes = (const unsigned char *)text.data;
    for (size_t at = 0; at < text.len;) {
        size_t len = printable_length(bytes + at, text.len - at);
        if (len)
            buf_add(out, bytes + at, len);
        else
            buf_printf(out, "\\x%02x", bytes[at]);
        at += len ? len : 1;
    }
}

void strings_add(struct strings *list, struct span text)
{
    *ARRAY_PUSH(list->items, list->count) = xmemdup(text.data, text.len);
}

bool strings_has(const struct strings *list, const char *text)
{
    for (size_t i = 0; i < list->count; i++)
        if (text_equals(list->items[i], text))
            return true;
    return false;
}

void strings_free(struct strings *list)
{
    for (size_t i = 0; i < list->count; i++)
        free(list->items[i]);
    free(list->items);
    *list = (struct strings){ 0 };
}

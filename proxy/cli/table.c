#include "proxy/cli/table.h"

#include <stdio.h>
#include <stdlib.h>

void table_begin(struct table *table, const char *headings)
{
    *table = (struct table){ 0 };
    for (struct span rest = span_of(headings); rest.len; table->columns++)
        strings_add(&table->cells, span_cut(&rest, '\t'));
}

void table_add(struct table *table, const char *format, ...)
{
    char text[2048];
    TEXT_FORMAT(text, sizeof text, format);
    struct buf cell = { 0 };
    text_add_printable(&cell, span_of(text));
    strings_add(&table->cells, buf_span(&cell));
    buf_free(&cell);
}

static size_t width_of(const char *text)
{
    size_t characters = 0;
    for (; *text; text++)
        characters += (*text & 0xc0) != 0x80;
    return characters;
}

bool table_print(struct table *table)
{
    const struct strings *cells = &table->cells;
    bool has_rows = cells->count > table->columns;
    size_t *widths = xcalloc(table->columns, sizeof *widths);
    for (size_t i = 0; i < cells->count; i++)
        widths[i % table->columns] = MAX(widths[i % table->columns], width_of(cells->items[i]));
    size_t gap = 0;
    for (size_t i = 0; has_rows && i < cells->count; i++) {
        size_t column = i % table->columns;
        gap = column ? gap : 0;
        if (*cells->items[i]) {
            printf("%*s%s", (int)gap, "", cells->items[i]);
            gap = 0;
        }
        gap += widths[column] - width_of(cells->items[i]) + 2;
        if (column + 1 == table->columns)
            putchar('\n');
    }
    free(widths);
    strings_free(&table->cells);
    return has_rows;
}

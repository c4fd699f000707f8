#include "lib/sim/csv.h"

static bool is_line_end(char c)
{
    return c == '\n' || c == '\r';
}

static bool next_is(const struct csv *csv, char c)
{
    return csv->rest.len > 0 && csv->rest.data[0] == c;
}

/* Every kind of line ending comes back as one '\n'. */
static char take(struct csv *csv)
{
    char c = *csv->rest.data++;
    csv->rest.len--;
    if (c == '\r')
        span_skip(&csv->rest, span_of("\n"));
    csv->lines_read += is_line_end(c);
    return is_line_end(c) ? '\n' : c;
}

static bool is_too_long(const struct csv *csv)
{
    return csv->text.len > CSV_MAX_ROW_BYTES;
}

static bool read_quoted(struct csv *csv, struct error *err)
{
    while (csv->rest.len > 0 && !is_too_long(csv)) {
        char c = take(csv);
        if (c == '"' && !span_skip(&csv->rest, span_of("\"")))
            return true;
        buf_add_char(&csv->text, c);
    }
    return fail(err, "a quoted cell is never closed; write a quote inside a cell twice");
}

static bool read_cell(struct csv *csv, struct error *err)
{
    while (next_is(csv, ' '))
        take(csv);
    if (span_skip(&csv->rest, span_of("\"")) && !read_quoted(csv, err))
        return false;
    while (csv->rest.len > 0 && !next_is(csv, csv->separator) && !is_line_end(csv->rest.data[0])) {
        buf_add_char(&csv->text, take(csv));
        if (is_too_long(csv))
            return fail(err, "the row is longer than %d bytes; is this a CSV file?",
                        CSV_MAX_ROW_BYTES);
    }
    return true;
}

/* Cells pasted from a web page often bring no-break spaces with them. */
static struct span trim(struct span cell)
{
    const struct span no_break = span_of("\xc2\xa0");
    for (size_t len = SIZE_MAX; cell.len != len;) {
        len = cell.len;
        cell = span_trim(cell);
        span_skip(&cell, no_break);
        if (cell.len >= 2 && span_equals((struct span){ cell.data + cell.len - 2, 2 }, no_break))
            cell.len -= 2;
    }
    return cell;
}

enum csv_result csv_next(struct csv *csv, struct error *err)
{
    if (csv->rest.len == 0)
        return CSV_END;
    csv->line = csv->lines_read + 1;
    csv->count = 0;
    buf_truncate(&csv->text, 0);

    size_t ends[CSV_MAX_COLUMNS];
    size_t count = 0;
    do {
        size_t start = csv->text.len;
        if (!read_cell(csv, err))
            return CSV_BAD;
        if (count < CSV_MAX_COLUMNS) {
            ends[count++] = csv->text.len;
        } else if (csv->text.len > start) {
            error_set(err, "the row has more than %d cells", CSV_MAX_COLUMNS);
            return CSV_BAD;
        }
    } while (csv->rest.len > 0 && take(csv) != '\n');

    for (size_t i = 0, start = 0; i < count; start = ends[i++]) {
        csv->cells[i] = trim((struct span){ buf_text(&csv->text) + start, ends[i] - start });
        if (csv->cells[i].len > 0)
            csv->count = i + 1;
    }
    return CSV_ROW;
}

struct span csv_cell(const struct csv *csv, size_t column)
{
    return column < csv->count ? csv->cells[column] : span_of("");
}

void csv_free(struct csv *csv)
{
    buf_free(&csv->text);
}

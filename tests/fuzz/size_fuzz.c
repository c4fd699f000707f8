/* Sizes, durations and requests. Each line of the input is "field=value". */
#include <assert.h>

#include "lib/celery/request.h"

static void check_units(struct span text)
{
    struct error err;
    int64_t value;
    int64_t again;
    if (size_parse(text, BARE_IS_ERROR, &value, &err)) {
        assert(value >= 0 && value <= MAX_SIZE_BYTES);
        assert(size_parse(span_of(size_text(value).text), BARE_IS_ERROR, &again, &err));
        assert(MAX(value, again) - MIN(value, again) <= value / 100);
    }
    if (cpus_parse(text, &value, &err))
        assert(cpus_parse(span_of(cpus_text(value).text), &again, &err) && again == value);
    if (duration_parse(text, &value, &err))
        assert(value >= 0 && duration_parse(span_of(duration_text(value).text), &again, &err));
}

static void check_stored_form(const struct request *request)
{
    struct buf stored = { 0 };
    request_encode(request, &stored);
    for (size_t i = 0; i < stored.len; i++)
        assert(stored.data[i] > ' ' && stored.data[i] < 0x7f);
    struct request decoded;
    assert(request_decode(buf_span(&stored), &decoded));
    assert(decoded.given == request->given && decoded.memory_bytes == request->memory_bytes);
    assert(request_pin_count(&decoded) == request_pin_count(request));

    struct buf again = { 0 };
    request_encode(&decoded, &again);
    assert(span_equals(buf_span(&stored), buf_span(&again)));
    request_describe(request, &again);
    buf_free(&stored);
    buf_free(&again);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct span rest = { (const char *)data, size };
    struct request request;
    if (request_decode(rest, &request))
        check_stored_form(&request);

    request = (struct request){ 0 };
    while (rest.len) {
        struct span value = span_cut(&rest, '\n');
        struct span name = span_cut(&value, '=');
        check_units(value);
        enum request_field field;
        struct error err = { "" };
        if (request_field_find(name, &field) &&
            !request_set(&request, field, value, BARE_IS_MIB, &err))
            assert(err.text[0] && !strpbrk(err.text, "\r\n")); /* it goes into a RESP error */
    }
    check_stored_form(&request);
    return 0;
}

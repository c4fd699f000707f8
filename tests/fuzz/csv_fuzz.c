/* A trace is either read, with every time in range, or refused with its line. */
#include <stdlib.h>

#include "lib/config/parse.h"
#include "lib/sim/trace.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct config *config;
    struct error err;
    if (!config) {
        const char *text =
            "[role r]\nweight = 2\n[shared DB]\nsize = 1G\n[task big*]\nmemory = 9G\n";
        config = config_parse(&(struct config_text){ "conf", span_of(text), NULL }, NULL, &err);
    }

    struct trace trace = { 0 };
    if (trace_read("trace", (struct span){ (const char *)data, size }, config, &trace, &err)) {
        for (size_t i = 0; i < trace.count; i++)
            if (trace.tasks[i].run_ms < 0 ||
                trace.tasks[i].task.since_ms < (i ? trace.tasks[i - 1].task.since_ms : 0))
                abort();
    } else if (!text_starts(err.text, "trace:") || err.text[6] < '1' || err.text[6] > '9') {
        abort();
    }
    trace_free(&trace);
    return 0;
}

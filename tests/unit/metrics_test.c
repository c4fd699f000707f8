#include "lib/stats/metrics.h"

#include "tests/unit/sample.h"
#include "tests/unit/unit.h"

static struct buf text;

static void write_from(json_t *stats)
{
    buf_truncate(&text, 0);
    metrics_write(stats, true, false, &text);
    json_decref(stats);
}

#define expect_line(line) ck_assert_msg(strstr(text.data, "\nheadroom_" line "\n"), "no %s", line)

START_TEST(figures_become_series)
{
    struct span json = sample_json(
        "{'tasks':{'admitted':120},'bypass':{'on':true},'queues':{'a\\'b\\\\\\n':{'demand':7}},"
        "'hosts':{'h':{'state':'up','memory':{'capacity':1099511627776,'available':null}}},"
        "'waits':{'count':9,'sum':4.25,'buckets':[[0.01,3],[1,8]]}}");
    write_from(json_loadb(json.data, json.len, 0, NULL));
    expect_line("tasks_admitted_total 120");
    expect_line("bypass 1");
    expect_line("queue_demand{queue=\"a\\\"b\\\\\\\\x0a\"} 7");
    expect_line("hosts{state=\"up\"} 1");
    expect_line("host_memory_capacity_bytes{host=\"h\"} 1099511627776");
    expect_line("wait_seconds_bucket{le=\"0.01\"} 3");
    expect_line("wait_seconds_bucket{le=\"+Inf\"} 9");
    expect_line("wait_seconds_sum 4.25");
    ck_assert(!strstr(text.data, "available_bytes{"));
}
END_TEST

START_TEST(with_no_scheduler_there_are_no_false_zeros)
{
    write_from(NULL);
    expect_line("scheduler_up 0");
    expect_line("ledger_up 1");
    expect_line("broker_up 0");
    ck_assert(!strstr(text.data, "tasks_held"));
}
END_TEST

START_TEST(series_are_bounded_and_sums_are_not)
{
    json_t *hosts = json_object();
    for (int i = 1; i <= METRICS_MAX_HOSTS + 5; i++)
        json_object_set_new(hosts, sample_json("h%d", i).data, json_pack("{s:i}", "slots", 2));
    write_from(json_pack("{s:o}", "hosts", hosts));
    expect_line("host_slots{host=\"h1000\"} 2");
    expect_line("names_omitted 5");
    expect_line("slots 2010");
    ck_assert(!strstr(text.data, "h1001"));
}
END_TEST

void unit_add_tests(TCase *tests)
{
    tcase_add_test(tests, figures_become_series);
    tcase_add_test(tests, with_no_scheduler_there_are_no_false_zeros);
    tcase_add_test(tests, series_are_bounded_and_sums_are_not);
}

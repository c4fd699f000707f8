#include "lib/stats/history.h"

#include "lib/stats/figures.h"
#include "tests/unit/sample.h"
#include "tests/unit/unit.h"

START_TEST(shares_are_of_the_hosts_that_have_the_figure)
{
    struct span json =
        sample_json("{'updated':5.5,'tasks':{'held':3},'runs':{'count':2,'sum':7},'hosts':{"
                    "'a':{'state':'up','slots':2,'running':9,'memory':{'capacity':10,'reserved':5,'"
                    "available':9}},"
                    "'b':{'state':'up','slots':2,'memory':{'capacity':10,'available':null},'cpus':{"
                    "'reserved':1}},"
                    "'c':{'state':'down','memory':{'capacity':80}}}}");
    json_t *stats = json_loadb(json.data, json.len, 0, NULL);
    json_t *sample = history_sample(stats);
    double none;
    ck_assert(figure_of(sample, "time") == 5.5 && figure_of(sample, "totals.ran") == 7);
    ck_assert(figure_of(sample, "levels.held") == 3 && figure_of(sample, "levels.hosts_up") == 2);
    ck_assert(figure_of(sample, "levels.slots") == 50);
    ck_assert(figure_of(sample, "levels.reserved") == 25);
    ck_assert(figure_of(sample, "levels.measured") == 10);
    ck_assert(!figure_find(sample, "levels.cpus", &none));
    ck_assert(!history_sample(NULL));
    json_decref(sample);
    json_decref(stats);
}
END_TEST

void unit_add_tests(TCase *tests)
{
    tcase_add_test(tests, shares_are_of_the_hosts_that_have_the_figure);
}

#include "lib/config/review.h"
#include "tests/unit/config_text.h"
#include "tests/unit/unit.h"

#define SMALL "memory = 18G\nsystem_memory = 2G\ncpus = 4\n"
#define SETS(memory, count) "[role r]\nguarantee_memory = " memory "\nguarantee_sets = " count "\n"
#define AUTOSCALE "[autoscale]\nprovider = p\nmax_hosts = 2\n[template t]\nmemory = 64G\n"

/* headroom.conf; the second host, beside a SMALL one; the only warning, or NULL. */
static const char *const cases[][3] = {
    { SETS("16G", "2"), SMALL, NULL },
    { SETS("10G", "3"), SMALL, "3 sets, each whole on one host, but the cluster has room for 2" },
    { SETS("10G", "300"), SMALL "hostnames = web-*\n", NULL },
    { SETS("17G", "1"), SMALL "hostnames = web-*\n", "has room for 0" },
    { SETS("60G", "2") AUTOSCALE, SMALL, NULL },
    { SETS("40G", "3") AUTOSCALE, SMALL, "has room for 2" },
    { SETS("8G", "2") "[role s]\nguarantee_memory = 17G\n", SMALL, "33G exceed the cluster's 32G" },
    { "[role r]\nguarantee_cpus = 9\n", SMALL, "9 CPUs exceed the cluster's 8" },
    { "[role r]\nguarantee_cpus = 9\n", "memory = 1G\n", NULL },
    { "[task a]\nmemory = 16G\ncpus = 4\n", SMALL, NULL },
    { "[task a]\nmemory = 9G\nshared = S\n[shared S]\nsize = 8G\n", SMALL, "[task a] asks for 9G" },
    { "[queue a]\nresources = gpu:2\n", SMALL "resources = gpu:1\n", "[queue a] asks for gpu:2" },
};

START_TEST(warns_of_what_the_cluster_cannot_hold)
{
    struct config *config = config_from_text(cases[_i][0]);
    config_add_host_text(config, "alpha", SMALL);
    config_add_host_text(config, "beta", cases[_i][1]);
    struct strings warnings = { 0 };
    config_review(config, &warnings);
    ck_assert_uint_eq(warnings.count, cases[_i][2] ? 1 : 0);
    if (cases[_i][2])
        ck_assert_msg(strstr(warnings.items[0], cases[_i][2]), "%s", warnings.items[0]);
    strings_free(&warnings);
    config_free(config);
}
END_TEST

void unit_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, warns_of_what_the_cluster_cannot_hold, 0, COUNT_OF(cases));
}

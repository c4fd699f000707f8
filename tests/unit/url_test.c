#include "lib/config/url.h"

#include "tests/unit/unit.h"

static struct url url_of(const char *text)
{
    struct url url;
    struct error err;
    ck_assert_msg(url_parse(text, &url, &err), "%s: %s", text, err.text);
    return url;
}

static const char *const good[][2] = {
    { "redis://", "redis://127.0.0.1:6379/0" },
    { "REDIS://:hunter2@db:7000/3?socket_timeout=5", "redis://db:7000/3" },
    { "redis://hunter2@db", "redis://db:6379/0" },
    { "rediss://app:hunter2@[::1]/", "rediss://app@[::1]:6379/0" },
    { "redis://db?ssl_cert_reqs=required", "rediss://db:6379/0" },
    { "pyamqp://guest@localhost//", "amqp://localhost:5672//" },
    { "amqps://app:hunter2@mq/%2Fprod", "amqps://app@mq:5671//prod" },
    { "amqp://a/v; amqp://b:1/v;", "amqp://a:5672/v;amqp://b:1/v" },
    { "sentinel://:hunter2@a/2;sentinel://b", "sentinel://a:26379/2;sentinel://b:26379/2" },
};

START_TEST(reads_celerys_urls)
{
    struct url url = url_of(good[_i][0]);
    struct buf shown = { 0 };
    url_describe(&url, &shown);
    ck_assert_str_eq(buf_text(&shown), good[_i][1]);
    buf_free(&shown);
    url_free(&url);
}
END_TEST

static const char *const bad[][2] = {
    { "", "not a URL" },
    { "app:hunter2@db:6379", "not a URL" },
    { "sqs://app:hunter2@", "\"sqs\", which is not supported" },
    { "redis+socket:///run/redis.sock", "redis+socket" },
    { "rediscluster://db", "Redis Cluster" },
    { "redis://:hunter2/x@db", "%2F" },
    { "redis://:1/hunter2@db", "%2F" },
    { "redis://:1?ssl_hunter2@db", "%3F" },
    { "redis://:hunter2#x@db", "%23" },
    { "redis://:hunter2;x@db", "%3B" },
    { "redis://:1/hunter2;x@db", "%3B" },
    { "redis://:hunter2%00@db", "NUL" },
    { "redis://db:65536", "port" },
    { "redis://::1", "brackets" },
    { "redis://db/zero", "database" },
    { "redis://db?db=3", "as the path" },
    { "redis://a/0;redis://b/1", "differ" },
    { "amqp://a;amqps://b", "differ" },
    { "rediss://db?ssl_cert_reqs=requried", "write required or none" },
    { "rediss://db?ssl_cert_reqs=", "write required or none" },
    { "rediss://db?ssl_ca_cert=ca.pem", "ssl_ca_certs" },
    { "rediss://db?ssl_keyfile=k.pem", "ssl_certfile" },
};

START_TEST(refuses_without_showing_the_password)
{
    struct url url;
    struct error err;
    ck_assert(!url_parse(bad[_i][0], &url, &err));
    ck_assert_msg(strstr(err.text, bad[_i][1]) && !strstr(err.text, "hunter2"), "%s", err.text);
    url_free(&url);
}
END_TEST

START_TEST(decodes_the_login)
{
    struct url url = url_of("redis://a%3Ab:p@ss:%2F%zz%4@db");
    ck_assert_str_eq(url.user, "a:b");
    ck_assert_str_eq(url.password, "p@ss:/%zz%4");

    struct url copy;
    url_copy(&copy, &url);
    ck_assert(url_equals(&copy, &url));
    copy.password[0] = 'P';
    ck_assert(!url_equals(&copy, &url));
    url_free(&copy);
    url_free(&url);

    url = url_of("amqp://mq");
    ck_assert_str_eq(url.user, "guest");
    ck_assert_str_eq(url.password, "guest");
    url_free(&url);
}
END_TEST

START_TEST(verifies_unless_told_not_to)
{
    static const struct {
        const char *text;
        bool verify;
        bool check_hostname;
    } cases[] = {
        { "rediss://db", true, true },
        { "rediss://db?ssl_cert_reqs=CERT_REQUIRED", true, true },
        { "rediss://db?ssl_cert_reqs=required", true, true },
        { "rediss://db?ssl_cert_reqs=optional&ssl_check_hostname=False", true, false },
        { "rediss://db?ssl_cert_reqs=CERT_NONE", false, false },
        { "amqp://mq?ssl=true", true, true },
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct url url = url_of(cases[i].text);
        ck_assert_msg(url.tls.enabled && url.tls.verify == cases[i].verify &&
                          url.tls.check_hostname == cases[i].check_hostname,
                      "%s", cases[i].text);
        url_free(&url);
    }
}
END_TEST

START_TEST(bounds_the_alternatives)
{
    struct buf text = { 0 };
    for (int count = 1; count <= MAX_ALTERNATIVES + 1; count++) {
        buf_printf(&text, "amqp://node%d;", count);
        struct url url;
        struct error err;
        ck_assert(url_parse(buf_text(&text), &url, &err) == (count <= MAX_ALTERNATIVES));
        url_free(&url);
    }
    buf_free(&text);
}
END_TEST

START_TEST(reads_addresses)
{
    static const char *const addresses[] = { "127.0.0.1:6380", "[::1]:6380", ":6380" };
    static const char *const others[] = { "6380", "host", "host:0", "::1:80", "[::1:80", "a b:1" };
    struct address address;
    struct error err;
    for (size_t i = 0; i < COUNT_OF(addresses); i++) {
        struct buf shown = { 0 };
        ck_assert(address_parse(span_of(addresses[i]), &address, &err));
        address_describe(&address, &shown);
        ck_assert_str_eq(buf_text(&shown), addresses[i]);
        buf_free(&shown);
    }
    for (size_t i = 0; i < COUNT_OF(others); i++)
        ck_assert_msg(!address_parse(span_of(others[i]), &address, &err), "%s", others[i]);
}
END_TEST

void unit_add_tests(TCase *tests)
{
    tcase_add_loop_test(tests, reads_celerys_urls, 0, COUNT_OF(good));
    tcase_add_loop_test(tests, refuses_without_showing_the_password, 0, COUNT_OF(bad));
    tcase_add_test(tests, decodes_the_login);
    tcase_add_test(tests, verifies_unless_told_not_to);
    tcase_add_test(tests, bounds_the_alternatives);
    tcase_add_test(tests, reads_addresses);
}

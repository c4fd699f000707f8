/* Which host a worker runs on. For celery@alpha.example.com, the first of these that there is:
 *   1. a `workers` glob that says something of the host, as *@alpha.* does;
 *   2. the file alpha.example.com.conf, alpha.example.conf or alpha.conf;
 *   3. a `workers` glob for any host, such as celery@*;
 *   4. a `hostnames` glob.
 * Among globs, the longest wins. Case never matters. */
#include <stdlib.h>
#include <strings.h>

#include "lib/config/config.h"
#include "lib/config/glob.h"

static bool is_ip_address(const char *name)
{
    return strchr(name, ':') || name[strspn(name, "0123456789.")] == '\0';
}

static void copy_short_name(char to[NAME_SIZE], const char *name)
{
    text_copy(to, NAME_SIZE, name);
    if (!is_ip_address(to) && to[0] != '.')
        to[strcspn(to, ".")] = '\0';
}

/* The index of the first file whose name is not below `name`. */
static size_t lower_bound(const struct config *config, const char *name)
{
    size_t low = 0;
    for (size_t high = config->host_count; low < high;) {
        size_t middle = low + (high - low) / 2;
        if (strcasecmp(config->hosts[middle].name, name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* The file at `index`, if it is a host whose name agrees with `name` for `len` bytes. */
static const struct host_file *host_at(const struct config *config, size_t index, const char *name,
                                       size_t len)
{
    bool found = index < config->host_count && host_file_is_host(&config->hosts[index]) &&
                 strncasecmp(config->hosts[index].name, name, len) == 0;
    return found ? &config->hosts[index] : NULL;
}

/* alpha.example.com.conf also describes a worker that knows its host only as alpha, unless
 * alpha.example.org.conf could as well. */
static const struct host_file *find_by_longer_name(const struct config *config, const char *name)
{
    char *start = xasprintf("%s.", name);
    size_t index = lower_bound(config, start);
    const struct host_file *file = host_at(config, index, start, strlen(start));
    bool ambiguous = host_at(config, index + 1, start, strlen(start));
    free(start);
    return ambiguous ? NULL : file;
}

static const struct host_file *find_by_name(const struct config *config, const char *hostname)
{
    char name[NAME_SIZE];
    text_copy(name, sizeof name, hostname);
    for (;;) {
        const struct host_file *file =
            host_at(config, lower_bound(config, name), name, sizeof name);
        if (file || is_ip_address(hostname))
            return file;
        char *dot = strrchr(name, '.');
        if (!dot)
            return find_by_longer_name(config, hostname);
        *dot = '\0';
    }
}

struct match {
    const struct host_file *file;
    const char *glob;
};

/* The longest of all files' `workers`, or `hostnames`, that matches `name` or `short_name`. */
static struct match find_by_glob(const struct config *config, bool workers, const char *name,
                                 const char *short_name)
{
    struct match best = { 0 };
    bool has_domain = !text_equals(name, short_name);
    for (size_t i = 0; i < config->host_count; i++) {
        const struct host_file *file = &config->hosts[i];
        const struct strings *globs = workers ? &file->workers : &file->hostnames;
        for (size_t j = 0; j < globs->count; j++) {
            const char *glob = globs->items[j];
            if ((glob_matches_host(glob, name) ||
                 (has_domain && glob_matches_host(glob, short_name))) &&
                (!best.glob || strlen(glob) > strlen(best.glob)))
                best = (struct match){ file, glob };
        }
    }
    return best;
}

static struct match find_by_worker(const struct config *config, const char *worker,
                                   const char *hostname, const char *short_name)
{
    char *short_worker = xasprintf("%.*s%s", (int)(hostname - worker), worker, short_name);
    struct match match = find_by_glob(config, true, worker, short_worker);
    free(short_worker);
    return match;
}

static bool names_a_host(const char *worker_glob)
{
    const char *at = strchr(worker_glob, '@');
    return at && !text_equals(at, "@*");
}

const struct host_file *config_host_of(const struct config *config, const char *worker,
                                       char host[NAME_SIZE])
{
    const char *at = strchr(worker, '@');
    const char *hostname = at && at[1] ? at + 1 : worker;
    copy_short_name(host, hostname);

    struct match listed = find_by_worker(config, worker, hostname, host);
    const struct host_file *file = find_by_name(config, hostname);
    if (listed.file && (!file || names_a_host(listed.glob)))
        file = listed.file;
    if (file) {
        text_copy(host, NAME_SIZE, file->name);
        return file;
    }

    /* A glob that needs the domain keeps it in the host's name, for config_host_file() to match. */
    struct match pattern = find_by_glob(config, false, hostname, host);
    if (pattern.file && !glob_matches_host(pattern.glob, host))
        text_copy(host, NAME_SIZE, hostname);
    return pattern.file;
}

const struct host_file *config_host_file(const struct config *config, const char *host)
{
    const struct host_file *file = find_by_name(config, host);
    if (file)
        return file;
    char short_name[NAME_SIZE];
    copy_short_name(short_name, host);
    return find_by_glob(config, false, host, short_name).file;
}

const struct host_template *config_template(const struct config *config, const char *name)
{
    for (size_t i = 0; i < config->template_count; i++)
        if (text_equals(config->templates[i].name, name))
            return &config->templates[i];
    return NULL;
}

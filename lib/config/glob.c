/* Most globs start or end with plain text, and most names differ there. Looking at the ends first
 * keeps fnmatch(), which is slow, off the path of each message and out of the search for a host. */
#include "lib/config/glob.h"

#include <ctype.h>
#include <fnmatch.h>
#include <string.h>

static bool is_special(char c)
{
    return c == '*' || c == '?' || c == '[';
}

bool glob_is_pattern(const char *glob)
{
    return strpbrk(glob, "*?[");
}

static bool differ(char a, char b, int flags)
{
    return a != b &&
           !(flags & FNM_CASEFOLD && tolower((unsigned char)a) == tolower((unsigned char)b));
}

static bool matches(const char *glob, const char *text, int flags)
{
    for (; !is_special(*glob); glob++, text++) {
        if (differ(*glob, *text, flags))
            return false;
        if (!*glob)
            return true;
    }
    if (glob[0] == '*' && !glob[1])
        return true;
    const char *glob_end = glob + strlen(glob) - 1;
    for (size_t left = strlen(text); !is_special(*glob_end) && *glob_end != ']'; glob_end--)
        if (left == 0 || differ(*glob_end, text[--left], flags))
            return false;
    return fnmatch(glob, text, flags | FNM_NOESCAPE) == 0;
}

bool glob_matches(const char *glob, const char *text)
{
    return matches(glob, text, 0);
}

bool glob_matches_host(const char *glob, const char *text)
{
    return matches(glob, text, FNM_CASEFOLD);
}

// Gives Wine the rule of Windows that a folder cannot be renamed while anything in it is open.
//
// It is preloaded into wineserver, which does the renaming, and holds every file that a Windows program has open.

#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool holds_an_open_file(const char *path) {
    char folder[PATH_MAX], file[PATH_MAX];
    DIR *descriptors = realpath(path, folder) ? opendir("/proc/self/fd") : NULL;
    if (!descriptors) return false;
    ssize_t length = strlen(folder);
    bool is_found = false;
    for (struct dirent *entry; !is_found && (entry = readdir(descriptors));) {
        ssize_t file_length = readlinkat(dirfd(descriptors), entry->d_name, file, sizeof file);
        is_found = file_length > length && memcmp(file, folder, length) == 0 && file[length] == '/';
    }
    closedir(descriptors);
    return is_found;
}

int rename(const char *from, const char *to) {
    if (holds_an_open_file(from)) {
        errno = EACCES;
        return -1;
    }
    return renameat(AT_FDCWD, from, AT_FDCWD, to);
}

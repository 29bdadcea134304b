/* A stand-in host is a folder that the driver, libcuda, the hook, gpu-alloc and gpu-work share:
 *
 *   description          lines of "SCOPE KEY VALUE"; SCOPE is "host", a UUID, a device node, or a place such as "2:0"
 *   use/UUID/PID-START   the MiB that a process holds; START tells it from a later one with the same PID
 *   work/UUID/PID-START  the kind of work that it is doing there, if any: LIGHT or HEAVY
 *   cuda/PID-START       its state for the checkpoint calls, unless that has always been RUNNING
 *   saved/UUID/PID-START the MiB that a checkpointed process had there
 *   libcuda.so.1         from driver 570 on
 *   hung                 while it exists, every call to the driver blocks
 *   referee              a JSON line for each container start, allocation and restore
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

/* What the hook puts into a container. */
#define INSIDE "/dev/stand-in"
#define MAX_USERS 512

enum { LIGHT = 1, HEAVY };
enum { RUNNING, LOCKED, CHECKPOINTED, BROKEN };

typedef struct { int pid; long value; } User;

/* The whole file, valid until the next call with the same buffer; empty if it cannot be read. */
__attribute__((format(printf, 3, 4)))
static inline char *slurp(char *buffer, size_t size, const char *format, ...) {
    char path[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path, sizeof path, format, arguments);
    va_end(arguments);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t length = file < 0 ? 0 : read(file, buffer, size - 1);
    if (file >= 0) close(file);
    buffer[length < 0 ? 0 : length] = 0;
    return buffer;
}

static __thread char description[1 << 17];

static inline void read_description(const char *host) {
    slurp(description, sizeof description, "%s/description", host);
}

/* The value, which ends at a newline, or NULL. */
static inline const char *fact(const char *scope, const char *key) {
    char needle[256];
    int length = snprintf(needle, sizeof needle, "\n%s %s ", scope, key);
    const char *line = strstr(description, needle);
    return line ? line + length : NULL;
}

static inline long number(const char *scope, const char *key) {
    const char *value = fact(scope, key);
    return value ? atol(value) : 0;
}

/* When the process started, in clock ticks; 0 if it has ended. */
static inline unsigned long long started(const char *proc, int pid) {
    char buffer[1024], state;
    unsigned long long ticks;
    const char *rest = strrchr(slurp(buffer, sizeof buffer, "%s/%d/stat", proc, pid), ')');
    const char *fields = ") %c %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %*s %llu";
    return rest && sscanf(rest, fields, &state, &ticks) == 2 && state != 'Z' && state != 'X' ? ticks : 0;
}

/* Lists the living processes in a GPU's folder under "use" or "work", and forgets the others. */
static inline int users_of(const char *host, const char *proc, const char *table, const char *uuid, User *users) {
    char path[2048], buffer[32];
    snprintf(path, sizeof path, "%s/%s/%s", host, table, uuid);
    DIR *folder = opendir(path);
    int count = 0, pid;
    unsigned long long start;
    for (struct dirent *entry; folder && count < MAX_USERS && (entry = readdir(folder));) {
        if (sscanf(entry->d_name, "%d-%llu", &pid, &start) != 2) continue;
        if (started(proc, pid) != start) unlinkat(dirfd(folder), entry->d_name, 0);
        else users[count++] = (User){pid, atol(slurp(buffer, sizeof buffer, "%s/%s", path, entry->d_name))};
    }
    if (folder) closedir(folder);
    return count;
}

/* MiB in use on a GPU, leaving out one process (or none, for PID 0). */
static inline long used_mib(const char *host, const char *proc, const char *uuid, int but_pid) {
    User users[MAX_USERS];
    long used = number(uuid, "idle");
    for (int i = users_of(host, proc, "use", uuid, users); i--;)
        if (users[i].pid != but_pid) used += users[i].value;
    return used;
}

static inline int cuda_state(const char *host, const char *proc, int pid) {
    char buffer[32];
    return atoi(slurp(buffer, sizeof buffer, "%s/cuda/%d-%llu", host, pid, started(proc, pid)));
}

/* Blocks as every CUDA call of a locked process does. */
static inline void wait_while_locked(const char *host, const char *proc, int pid) {
    while (cuda_state(host, proc, pid) != RUNNING) usleep(20000);
}

typedef struct { int light, heavy; } Workers;

static inline Workers workers_on(const char *host, const char *proc, const char *uuid) {
    User users[MAX_USERS];
    Workers workers = {0};
    for (int i = users_of(host, proc, "work", uuid, users); i--;) {
        if (cuda_state(host, proc, users[i].pid) != RUNNING) continue;
        workers.light += users[i].value == LIGHT;
        workers.heavy += users[i].value == HEAVY;
    }
    return workers;
}

/* Writes a process's entry in a GPU's folder under "use" or "work". */
static inline int enter_in(const char *host, const char *proc, const char *table, const char *uuid, int pid, long value) {
    char draft[512], path[512];
    snprintf(draft, sizeof draft, "%s/%s/%s/draft-%d", host, table, uuid, pid);
    snprintf(path, sizeof path, "%s/%s/%s/%d-%llu", host, table, uuid, pid, started(proc, pid));
    int file = creat(draft, 0644);
    return dprintf(file, "%ld", value) < 0 || close(file) || rename(draft, path);
}

static inline void tell_referee(const char *host, const char *event, const char *container, const char *uuids, long mib) {
    char path[4096];
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    snprintf(path, sizeof path, "%s/referee", host);
    int file = open(path, O_WRONLY | O_APPEND);
    dprintf(file, "{\"event\": \"%s\", \"container\": \"%s\", \"uuids\": \"%s\", \"mib\": %ld, \"time\": %ld.%09ld}\n",
            event, container, uuids, mib, (long)now.tv_sec, now.tv_nsec);
    close(file);
}

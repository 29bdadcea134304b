/* Stands in for the checkpoint calls of libcuda.so.1, on the host and in a container, as they behaved on an H100 and
 * an H200. A call that the description gives an error under its name fails with that, and changes nothing. */
#include "host.h"
#include <glob.h>
#include <sys/file.h>

enum { OK, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, OPERATING_SYSTEM = 304, ILLEGAL_STATE = 401 };

/* 8.8 GiB took 4.3 s to save and 1.6 s to restore. */
#define SAVE_US_PER_MIB 477
#define RESTORE_US_PER_MIB 178

static const char *host, *proc;
static int has_started;

/* A process, and its entries under "use" and "saved". */
typedef struct { int pid; char name[48]; glob_t entries; } Process;

/* Inside a container, the caller names a process by the container's own PID for it. */
static int is_known_as(int pid, int wanted) {
    char self[8192], container[65], buffer[4096];
    if (sscanf(slurp(self, sizeof self, INSIDE "/self"), "%64s", container) != 1) return pid == wanted;
    if (!strstr(slurp(buffer, sizeof buffer, "%s/%d/cgroup", proc, pid), container)) return 0;
    char *line = strstr(slurp(buffer, sizeof buffer, "%s/%d/status", proc, pid), "NSpid:");
    if (line) line[strcspn(line, "\n")] = 0;
    return line && atoi(strrchr(line, '\t')) == wanted;
}

static int find(const char *function, int wanted, Process *process) {
    char pattern[4096];
    glob_t all;
    unsigned long long start;
    if (!has_started) return NOT_INITIALIZED;
    snprintf(pattern, sizeof pattern, "%s/{use,saved}/*/[0-9]*", host);
    *process = (Process){0};
    for (size_t i = glob(pattern, GLOB_BRACE, NULL, &all) ? 0 : all.gl_pathc; i-- && !process->pid;) {
        int pid;
        const char *name = strrchr(all.gl_pathv[i], '/') + 1;
        if (sscanf(name, "%d-%llu", &pid, &start) != 2 || started(proc, pid) != start || !is_known_as(pid, wanted)) continue;
        process->pid = pid;
        snprintf(process->name, sizeof process->name, "%s", name);
    }
    if (!process->pid) return NOT_INITIALIZED;
    snprintf(pattern, sizeof pattern, "%s/{use,saved}/*/%s", host, process->name);
    glob(pattern, GLOB_BRACE, NULL, &process->entries);
    read_description(host);
    return number("host", function);
}

static int set_state(Process *process, int state) {
    return enter_in(host, proc, "cuda", ".", process->pid, state) ? OPERATING_SYSTEM : OK;
}

static const char *uuid_of(const char *entry) {
    static char uuid[96];
    sscanf(strchr(entry + strlen(host) + 1, '/') + 1, "%95[^/]", uuid);
    return uuid;
}

static long mib_of(const char *entry) {
    char buffer[32];
    return atol(slurp(buffer, sizeof buffer, "%s", entry));
}

static void take_time(Process *process, long us_per_mib) {
    for (size_t i = 0; i < process->entries.gl_pathc; i++) usleep(mib_of(process->entries.gl_pathv[i]) * us_per_mib);
}

static void move_to(Process *process, const char *table) {
    char path[4096];
    for (size_t i = 0; i < process->entries.gl_pathc; i++) {
        snprintf(path, sizeof path, "%s/%s/%s/%s", host, table, uuid_of(process->entries.gl_pathv[i]), process->name);
        rename(process->entries.gl_pathv[i], path);
    }
}

static int lock_memory(void) {
    char path[4096];
    snprintf(path, sizeof path, "%s/use", host);
    int folder = open(path, O_RDONLY | O_CLOEXEC);
    flock(folder, LOCK_EX);
    return folder;
}

#define FIND(in_state)                                                        \
    Process process;                                                          \
    int error = find(__func__, pid, &process);                                \
    if (error) return error;                                                  \
    int state = cuda_state(host, proc, process.pid);                          \
    if (in_state >= 0 && state != in_state) return state == BROKEN ? OPERATING_SYSTEM : ILLEGAL_STATE

int cuInit(unsigned flags) {
    int is_inside = !access(INSIDE, F_OK);
    host = is_inside ? INSIDE "/host" : getenv("STAND_IN_HOST") ?: "";
    proc = is_inside ? INSIDE "/proc" : "/proc";
    umask(022);
    return has_started = 1, OK;
}

int cuCheckpointProcessGetState(int pid, int *out) {
    FIND(-1);
    return *out = state == BROKEN ? CHECKPOINTED : state, OK;
}

int cuCheckpointProcessLock(int pid, void *options) {
    FIND(RUNNING);
    int lock = lock_memory();
    error = set_state(&process, LOCKED);
    return close(lock), error;
}

int cuCheckpointProcessCheckpoint(int pid, void *options) {
    FIND(LOCKED);
    take_time(&process, SAVE_US_PER_MIB);
    move_to(&process, "saved");
    return set_state(&process, CHECKPOINTED);
}

/* Drivers before 575.57.08 cannot restore a process whose container lacks one of the host's cards. Asked from inside
 * the container they fail, and from the host they hang: https://github.com/NVIDIA/cuda-checkpoint/issues/12, 17, 24. */
static int lacks_cards_on_old_driver(Process *process) {
    char self[8192];
    int major = 0, minor = 0, patch = 0, cards = 0;
    sscanf(fact("host", "driver"), "%d.%d.%d", &major, &minor, &patch);
    if (major * 1000000 + minor * 1000 + patch >= 575057008) return 0;
    if (!*slurp(self, sizeof self, INSIDE "/self")) slurp(self, sizeof self, "/proc/%d/root" INSIDE "/self", process->pid);
    for (char *next = self; (next = strstr(next, "GPU-")); next++) cards++;
    return cards && cards < number("host", "count");
}

/* Without room it fails, and so does every later try: the process stays checkpointed for good. */
int cuCheckpointProcessRestore(int pid, void *options) {
    FIND(CHECKPOINTED);
    if (lacks_cards_on_old_driver(&process)) {
        while (access(INSIDE, F_OK)) pause();
        return set_state(&process, BROKEN), OPERATING_SYSTEM;
    }
    int lock = lock_memory();
    for (size_t i = 0; i < process.entries.gl_pathc && !error; i++) {
        const char *entry = process.entries.gl_pathv[i], *uuid = uuid_of(entry);
        long room = number(uuid, "total") - number(uuid, "reserved") - used_mib(host, proc, uuid, process.pid);
        error = mib_of(entry) > room ? OUT_OF_MEMORY : OK;
        tell_referee(host, error ? "refused" : "restored", process.name, uuid, mib_of(entry));
    }
    if (error) return set_state(&process, BROKEN), close(lock), error;
    move_to(&process, "use");
    close(lock);
    find(__func__, pid, &process);
    take_time(&process, RESTORE_US_PER_MIB);
    return set_state(&process, LOCKED);
}

int cuCheckpointProcessUnlock(int pid, void *options) {
    FIND(LOCKED);
    return set_state(&process, RUNNING);
}

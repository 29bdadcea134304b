/* Stands in for nvidia-container-runtime-hook, which the engine runs before it starts a container that
 * asked for GPUs. Like the real one it mounts into the container: here, the stand-in host that owns them.
 * It follows nvidia-container-toolkit 1.20, cmd/nvidia-container-runtime-hook, and libnvidia-container's src/nvc_mount.c.
 * It makes device nodes and does not allow them in the cgroup, which is the state after `systemctl daemon-reload`.
 * With the argument `cdi` it stands for the mounts of a CDI specification instead. */
#include "host.h"
#include <errno.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/sysmacros.h>

static void fail(const char *subject, const char *problem) {
    fprintf(stderr, "nvidia-container-cli: %s: %s\n", subject, problem);
    exit(1);
}

/* The text from `marker` to the next quote. */
static char *after(const char *json, const char *marker) {
    const char *found = json ? strstr(json, marker) : NULL;
    if (!found) fail(marker, "not found");
    found += strlen(marker);
    return strndup(found, strcspn(found, "\""));
}

static char *visible_devices(const char *config) {
    const char *marker = "\"NVIDIA_VISIBLE_DEVICES=", *last = NULL;
    for (const char *found = config; (found = strstr(found, marker)); found++)
        if (found[-1] != '\\') last = found;
    return last ? after(last, marker) : "";
}

/* As the hook of a CDI specification, it gives the devices that the engine has resolved, each of which adds a variable. */
static char *cdi_devices(const char *config) {
    static char uuids[4096];
    const char *marker = "\"STAND_IN_CDI_";
    for (const char *found = config; (found = strstr(found, marker)); found++)
        if (found[-1] != '\\') strcat(strcat(uuids, *uuids ? "," : ""), after(found, "="));
    return uuids;
}

static char *host_of(const char *uuid) {
    char link[4096];
    snprintf(link, sizeof link, "%s/gpus/%s", getenv("BENCH_DIR"), uuid);
    char *host = realpath(link, NULL);
    if (host) read_description(host);
    if (!host || !fact(uuid, "name")) {
        snprintf(link, sizeof link, "device error: %s", uuid);
        fail(link, "unknown device");
    }
    return host;
}

/* Whatever the specification calls them, a container can use the cards whose device nodes it has. */
static char *cards_of_nodes(const char *config) {
    static char uuids[4096];
    for (const char *found = config; (found = strstr(found, "\"path\":\"/dev/nvidia")); found++) {
        const char *uuid = fact(after(found, ":\""), "uuid");
        if (uuid) strncat(strcat(uuids, *uuids ? "," : ""), uuid, strcspn(uuid, "\n"));
    }
    return uuids;
}

/* The runtime makes the same choice, and takes this hook out of the container's configuration in the other modes. */
static void assert_mode_is_legacy(void) {
    char settings[8192];
    slurp(settings, sizeof settings, "/etc/nvidia-container-runtime/config.toml");
    if (!strstr(settings, "\nmode = \"cdi\"") && !strstr(settings, "\nmode = \"csv\"")) return;
    fputs("invoking the NVIDIA Container Runtime Hook directly (e.g. specifying the docker --gpus flag) is not supported. "
          "Please use the NVIDIA Container Runtime (e.g. specify the --runtime=nvidia flag) instead\n", stderr);
    exit(1);
}

/* Adds the nodes, and an nvidia-smi that knows only -L. What is there already stays. */
static void add_nodes_and_nvidia_smi(const char *uuids) {
    int script = open("usr/bin/nvidia-smi", O_WRONLY | O_CREAT | O_EXCL, 0755), listed = 0;
    dprintf(script, "#!/bin/sh\n");
    for (char *uuid = strtok(strdup(uuids), ","), place[32], node[32]; uuid; uuid = strtok(NULL, ",")) {
        snprintf(place, sizeof place, "%ld", (number(uuid, "handle") >> 8) - 1);
        char *card = strndup(fact(place, "uuid"), strcspn(fact(place, "uuid"), "\n"));
        snprintf(node, sizeof node, "dev/nvidia%ld", number(card, "node"));
        if (!mknod(node, S_IFCHR, makedev(195, number(card, "node")))) chmod(node, 0666);
        dprintf(script, "echo 'GPU %d: Stand-in (UUID: %s)'\n", listed++, card);
        if (strcmp(card, uuid)) dprintf(script, "echo '  MIG 1g.5gb Device 0: (UUID: %s)'\n", uuid);
    }
    close(script);
}

static void bind(const char *source, const char *target) {
    if (mkdir(target, 0755) || mount(source, target, NULL, MS_BIND, NULL)) fail(target, strerror(errno));
}

int main(int argc, char **argv) {
    static char state[1 << 20], config[1 << 22];
    if (!fread(state, 1, sizeof state - 1, stdin)) fail("stdin", "no container state");
    char *container = after(state, "\"id\":\""), *bundle = after(state, "\"bundle\":\""), *host = NULL;
    int pid = atoi(after(state, "\"pid\":"));
    slurp(config, sizeof config, "%s/config.json", bundle);
    int is_cdi = argc > 1 && !strcmp(argv[1], "cdi");
    char *uuids = is_cdi ? cdi_devices(config) : visible_devices(config);
    if (!is_cdi && *uuids && strcmp(uuids, "void")) assert_mode_is_legacy();

    /* "all" and indices name no stand-in host, since many share the engine. */
    if (strncmp(uuids, "GPU-", 4) && strncmp(uuids, "MIG-", 4)) return 0;
    for (char *uuid = strtok(strdup(uuids), ","); uuid; uuid = strtok(NULL, ",")) host = host_of(uuid);
    if (is_cdi && !strncmp(uuids, "GPU-", 4)) uuids = cards_of_nodes(config);
    tell_referee(host, "start", container, uuids, 0);

    char path[64];
    snprintf(path, sizeof path, "/proc/%d/ns/mnt", pid);
    umask(022);
    if (setns(open(path, O_RDONLY), CLONE_NEWNS) || chdir(bundle) ||
        chdir(after(strstr(config, "\"root\":{"), "\"path\":\"")) || mkdir("." INSIDE, 0755))
        fail("mount error", strerror(errno));
    bind(host, "." INSIDE "/host");
    bind("/proc", "." INSIDE "/proc");
    if (!access("." INSIDE "/host/libcuda.so.1", F_OK) && !access("usr/lib", F_OK) && access("usr/lib/libcuda.so.1", F_OK))
        if (symlink(INSIDE "/host/libcuda.so.1", "usr/lib/libcuda.so.1") && errno != EEXIST) fail("libcuda", strerror(errno));
    add_nodes_and_nvidia_smi(uuids);
    int self = creat("." INSIDE "/self", 0644);
    return dprintf(self, "%s %d %s\n", container, pid, uuids) < 0;
}

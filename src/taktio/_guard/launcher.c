/* Runs a command so that all that it starts ends with it, and confines it if options are given:
 *
 *     launcher OWNER [OPTION...] -- COMMAND...
 *
 * OWNER is the id of the parent, with which the command ends too.
 *
 * The options are a few of bubblewrap's, and mean the same. bubblewrap builds a new root and rereads the
 * mount table for each option; this changes a copy of the present tree, which takes a third of the time.
 * Confining needs Linux 5.12, and user namespaces. Paths must be absolute, and hold no symbolic link.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

/* The kernel's numbers, since the headers at hand may be older than the kernel that this runs on. */
enum { CALL_OPEN_TREE = 428, CALL_MOVE_MOUNT = 429, CALL_PIDFD_OPEN = 434 };
enum { CALL_OPENAT2 = 437, CALL_MOUNT_SETATTR = 442 };
enum { CALL_CREATE_RULESET = 444, CALL_ADD_RULE = 445, CALL_RESTRICT_SELF = 446 };
enum { CLONE_TREE = 1, FROM_DESCRIPTOR = 4, NO_SYMLINKS = 4, RECURSIVE = 0x8000, JOIN_KEYRING = 1 };
enum { READ_ONLY = 1, NO_DEVICES = 4 };
enum { WRITE_FILE = 1 << 1, REFER = 1 << 13, RESOLVE_UNIX = 1 << 16, ABSTRACT_SOCKETS = 1 };

enum { FAILED = 125, CANNOT_RUN = 126, NOT_FOUND = 127 };
enum kind { RO_BIND, BIND, DEV_BIND, TMPFS, REMOUNT_RO, DEV, PROC, CHDIR, UNSHARE_NET, KINDS };

static const char *const OPTIONS[KINDS] = {
    "--ro-bind", "--bind", "--dev-bind", "--tmpfs", "--remount-ro", "--dev", "--proc", "--chdir", "--unshare-net",
};
static const char *const DEVICES[] = {"/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"};
static const char *const LINKS[][2] = {
    {"/proc/self/fd", "/dev/fd"},       {"/proc/self/fd/0", "/dev/stdin"}, {"/proc/self/fd/1", "/dev/stdout"},
    {"/proc/self/fd/2", "/dev/stderr"}, {"pts/ptmx", "/dev/ptmx"},
};
#define COUNT(array) (sizeof(array) / sizeof *(array))

struct step {
    enum kind kind;
    const char *source, *path;
    int tree;
};

static int ruleset = -1;
static uint64_t handled;

static long must(long result, const char *action, const char *object) {
    if (result < 0) {
        fprintf(stderr, "sandbox: cannot %s %s: %s\n", action, object, strerror(errno));
        _exit(FAILED);
    }
    return result;
}

static void write_file(const char *path, const char *text) {
    int fd = must(open(path, O_WRONLY), "open", path);
    must(write(fd, text, strlen(text)), "write", path);
    close(fd);
}

/* Mounts */

static void restrict_tree(int fd, const char *path, uint64_t set, int flags) {
    uint64_t attributes[4] = {set};
    flags |= AT_EMPTY_PATH;
    must(syscall(CALL_MOUNT_SETATTR, fd, path, flags, attributes, sizeof attributes), "restrict the mount", path);
}

static int copy_tree(const char *path, uint64_t restrictions) {
    uint64_t how[3] = {O_PATH, 0, NO_SYMLINKS};
    int fd = must(syscall(CALL_OPENAT2, AT_FDCWD, path, how, sizeof how), "open", path);
    int tree = must(syscall(CALL_OPEN_TREE, fd, "", CLONE_TREE | RECURSIVE | AT_EMPTY_PATH), "copy", path);
    close(fd);
    if (restrictions) restrict_tree(tree, "", restrictions, RECURSIVE);
    return tree;
}

/* What is missing lies in a tmpfs of ours. A failure here shows when the mount is tried. */
static void make_mount_point(const char *path, int is_folder) {
    if (access(path, F_OK) == 0) return;
    char *part = strdupa(path);
    for (char *slash = part; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(part, 0755);
    }
    is_folder ? mkdir(path, 0755) : mknod(path, S_IFREG | 0644, 0);
}

static void attach(int tree, const char *path) {
    struct stat status;
    must(fstat(tree, &status), "examine", path);
    make_mount_point(path, S_ISDIR(status.st_mode));
    must(syscall(CALL_MOVE_MOUNT, tree, "", AT_FDCWD, path, FROM_DESCRIPTOR), "mount", path);
    close(tree);
}

static void mount_new(const char *type, const char *path, unsigned long flags, const char *options) {
    make_mount_point(path, 1);
    must(mount(type, path, type, MS_NOSUID | flags, options), "mount", path);
}

static void mount_devices(const int *devices) {
    mount_new("tmpfs", "/dev", MS_NODEV, "mode=755");
    for (size_t i = 0; i < COUNT(DEVICES); i++) attach(devices[i], DEVICES[i]);
    for (size_t i = 0; i < COUNT(LINKS); i++) must(symlink(LINKS[i][0], LINKS[i][1]), "link", LINKS[i][1]);
    must(mkdir("/dev/shm", 0755), "make", "/dev/shm");
    mount_new("devpts", "/dev/pts", MS_NOEXEC, "newinstance,ptmxmode=0666,mode=620");
}

/* Landlock. A read-only mount still lets a process write to a FIFO, and connect to a socket. */

static void begin_ruleset(void) {
    long version = syscall(CALL_CREATE_RULESET, NULL, 0, 1);
    if (version < 2) return; /* The first forbids every rename between folders. */
    handled = WRITE_FILE | REFER | (version >= 9 ? RESOLVE_UNIX : 0);
    uint64_t attributes[3] = {handled, 0, version >= 6 ? ABSTRACT_SOCKETS : 0};
    ruleset = must(syscall(CALL_CREATE_RULESET, attributes, sizeof attributes, 0), "start", "Landlock");
}

static void allow(const char *path, uint64_t rights) {
    if (ruleset < 0) return;
    struct stat status;
    int fd = must(open(path, O_PATH), "open", path);
    must(fstat(fd, &status), "examine", path);
    rights |= S_ISDIR(status.st_mode) ? REFER : 0;
    struct __attribute__((packed)) { uint64_t rights; int32_t fd; } beneath = {rights & handled, fd};
    must(syscall(CALL_ADD_RULE, ruleset, 1, &beneath, 0), "allow", path);
    close(fd);
}

/* Confinement */

static void build_tree(struct step *steps, struct step *end) {
    int devices[COUNT(DEVICES)];
    must(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL), "detach", "the mounts");
    /* Every source is copied first, while it is still in sight and writable. */
    for (struct step *step = steps; step < end; step++) {
        uint64_t restrictions = step->kind == RO_BIND ? READ_ONLY | NO_DEVICES : step->kind == BIND ? NO_DEVICES : 0;
        if (step->source && strcmp(step->path, "/")) step->tree = copy_tree(step->source, restrictions);
        for (size_t i = 0; step->kind == DEV && i < COUNT(DEVICES); i++) devices[i] = copy_tree(DEVICES[i], READ_ONLY);
    }
    for (struct step *step = steps; step < end; step++) {
        const char *path = step->path;
        if (step->tree >= 0) {
            attach(step->tree, path);
            if (step->kind != RO_BIND) allow(path, WRITE_FILE | RESOLVE_UNIX);
        } else if (step->kind == RO_BIND) {
            restrict_tree(AT_FDCWD, "/", READ_ONLY | NO_DEVICES, RECURSIVE);
            begin_ruleset();
        } else if (step->kind == TMPFS || step->kind == DEV) {
            step->kind == DEV ? mount_devices(devices) : mount_new("tmpfs", path, MS_NODEV, "mode=755");
            allow(path, WRITE_FILE);
        } else if (step->kind == PROC) {
            mount_new("proc", path, MS_NODEV | MS_NOEXEC, NULL);
        } else if (step->kind == REMOUNT_RO) {
            restrict_tree(AT_FDCWD, path, READ_ONLY, 0);
        } else if (step->kind == CHDIR) {
            must(chdir(path), "enter", path);
        }
    }
}

/* This takes as long as the mounts, so the launcher does it meanwhile, and the supervisor then joins it. */
static void unshare_network(int to_supervisor) {
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP | IFF_LOOPBACK};
    must(unshare(CLONE_NEWNET), "make", "a network namespace");
    int fd = must(socket(AF_INET, SOCK_DGRAM, 0), "make", "a socket");
    must(ioctl(fd, SIOCSIFFLAGS, &loopback), "bring up", "lo");
    close(fd);
    must(write(to_supervisor, "", 1), "share", "the network namespace");
}

static void join_network(int launcher, int from_launcher) {
    char made;
    if (read(from_launcher, &made, 1) != 1) _exit(FAILED);
    must(setns(launcher, CLONE_NEWNET), "join", "the network namespace");
    close(launcher);
}

static void unshare_user(void) {
    char user[32], group[32];
    sprintf(user, "%u %u 1", geteuid(), geteuid());
    sprintf(group, "%u %u 1", getegid(), getegid());
    must(unshare(CLONE_NEWUSER | CLONE_NEWPID), "make", "a user namespace");
    write_file("/proc/self/setgroups", "deny");
    write_file("/proc/self/uid_map", user);
    write_file("/proc/self/gid_map", group);
}

/* Capabilities go at the next exec, root's too, since the bounding set is empty. */
static void drop_privileges(void) {
    for (int capability = 0; prctl(PR_CAPBSET_READ, capability) >= 0; capability++)
        must(prctl(PR_CAPBSET_DROP, capability), "drop", "a capability");
    must(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "set", "no_new_privs");
    if (ruleset >= 0) {
        must(syscall(CALL_RESTRICT_SELF, ruleset, 0), "enforce", "Landlock");
        syscall(SYS_keyctl, JOIN_KEYRING, NULL); /* An empty one. Containers forbid keyrings altogether. */
    }
}

/* Processes */

/* The lock lasts until the supervisor has ended, and `has_commands` looks for it. It is taken before the
 * owner is seen to live, so whoever finds the owner dead finds the lock of every command that could run. */
static void follow(pid_t owner) {
    struct flock byte = {.l_type = F_RDLCK, .l_start = owner, .l_len = 1};
    fcntl(open("/proc/version", O_RDONLY | O_CLOEXEC), F_OFD_SETLK, &byte);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != owner) _exit(FAILED);
}

static pid_t start(char **command, const sigset_t *mask) {
    volatile int error = 0;
    pid_t child = vfork();
    if (child == 0) {
        sigprocmask(SIG_SETMASK, mask, NULL);
        setpgid(0, 0); /* Or its `kill 0` would reach the supervisor. */
        execvp(command[0], command);
        error = errno;
        _exit(error == ENOENT ? NOT_FOUND : CANNOT_RUN);
    }
    if (error) fprintf(stderr, "cannot run %s: %s\n", command[0], strerror(error));
    return must(child, "start", command[0]);
}

/* Each child that dies hands its own children to this process, so this goes on until there are none. */
static void kill_descendants(void) {
    for (int killed = 1; killed;) {
        FILE *children = fopen("/proc/thread-self/children", "r");
        killed = 0;
        for (pid_t child; children && fscanf(children, "%d", &child) == 1;) killed += kill(child, SIGKILL) == 0;
        if (children) fclose(children);
        for (int left = killed; left; left--) wait(NULL);
    }
}

/* Gives the command's wait status, once it has ended or the launcher has died. */
static int supervise(char **command, int is_init, int to_launcher) {
    sigset_t awaited, mask;
    sigemptyset(&awaited);
    sigaddset(&awaited, SIGCHLD);
    if (!is_init) sigaddset(&awaited, SIGTERM);
    sigprocmask(SIG_BLOCK, &awaited, &mask);
    /* A namespace dies with its init. Without one, this must outlive the SIGKILL for the launcher's group. */
    prctl(PR_SET_PDEATHSIG, is_init ? SIGKILL : SIGTERM);
    if (!is_init && (setpgid(0, 0) || prctl(PR_SET_CHILD_SUBREAPER, 1))) _exit(FAILED);
    if (poll(&(struct pollfd){to_launcher}, 1, 0)) _exit(FAILED); /* It has died already. */
    pid_t child = start(command, &mask), ended = 0;
    int status = SIGKILL;
    while (ended != child && sigwaitinfo(&awaited, NULL) != SIGTERM)
        while ((ended = waitpid(-1, &status, WNOHANG)) > 0 && ended != child) {}
    if (!is_init) kill_descendants();
    return ended == child ? status : SIGKILL;
}

int main(int count, char **arguments) {
    struct step *steps = calloc(count, sizeof *steps), *end = steps;
    char **next = arguments + 2, **last = arguments + count - 1;
    int has_network = 1, report[2], network[2], status;
    for (; next < last && strcmp(*next, "--"); next++, end++) {
        while (end->kind < KINDS && strcmp(*next, OPTIONS[end->kind])) end->kind++;
        if (end->kind == KINDS) break;
        end->tree = -1;
        if (end->kind <= DEV_BIND) end->source = *++next;
        if (end->kind == UNSHARE_NET) has_network = 0;
        else end->path = *++next;
    }
    if (next >= last || strcmp(*next, "--")) {
        fputs("usage: launcher OWNER [OPTION...] -- COMMAND...\n", stderr);
        return FAILED;
    }
    int is_confined = end > steps;
    signal(SIGCHLD, SIG_DFL);
    must(pipe2(report, O_CLOEXEC), "make", "a pipe");
    must(pipe2(network, O_CLOEXEC), "make", "a pipe");
    int launcher = has_network ? -1 : must(syscall(CALL_PIDFD_OPEN, getpid(), 0), "open", "the launcher");
    if (is_confined) unshare_user();
    follow(atoi(arguments[1]));
    if (must(fork(), "start", "a supervisor") == 0) {
        close(report[0]);
        close(network[1]);
        if (is_confined) {
            must(unshare(CLONE_NEWNS | CLONE_NEWIPC), "make", "a mount namespace");
            build_tree(steps, end);
            if (!has_network) join_network(launcher, network[0]);
            prctl(PR_SET_DUMPABLE, 0); /* The command may not trace this process, which keeps its capabilities. */
            drop_privileges();
        }
        status = supervise(next + 1, is_confined, report[1]);
        _exit(write(report[1], &status, sizeof status) < 0);
    }
    close(report[1]);
    if (!has_network) unshare_network(network[1]);
    wait(NULL);
    if (read(report[0], &status, sizeof status) != sizeof status) return FAILED;
    if (WIFSIGNALED(status)) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        signal(WTERMSIG(status), SIG_DFL);
        raise(WTERMSIG(status));
    }
    return WIFEXITED(status) ? WEXITSTATUS(status) : FAILED;
}

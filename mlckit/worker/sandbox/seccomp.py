"""Which system calls a process may make, through the system's libseccomp."""

import ctypes
import errno
import os
import socket
from functools import cache

# Enough to compute, to run threads, and to use the files that Landlock leaves open.
_ALLOWED = """
    read readv pread64 write writev pwrite64 lseek close close_range dup dup2 dup3 pipe pipe2
    open openat creat stat lstat fstat newfstatat statx statfs fstatfs getdents64 access faccessat
    faccessat2 readlink readlinkat getcwd chdir fchdir mkdir mkdirat rmdir unlink unlinkat rename
    renameat renameat2 ftruncate fsync fdatasync fadvise64 flock umask recvfrom sendto
    getsockname
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2
    brk mmap munmap mremap mprotect madvise mincore membarrier get_mempolicy
    futex set_robust_list set_tid_address rseq sched_yield sched_getaffinity getcpu
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall alarm setitimer pause
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times getrusage
    getpid gettid getppid getuid geteuid getgid getegid getrlimit uname sysinfo getrandom
    wait4 exit exit_group
"""
# These fail as "not permitted". The rest fail as "not implemented", so libc tries older ones.
_REFUSED = """
    socket fork vfork execve execveat ptrace setrlimit
    chmod fchmod fchmodat chown fchown fchownat utimensat truncate
"""
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000
_MASKED_EQUAL = 7
_CLONE_THREAD, _ALL = 0x10000, 2**64 - 1
_SOCKET_TYPE = 0xF  # the bits that are not flags
_FCNTL_COMMANDS = (0, 1, 2, 3, 4, 1030)  # duplicate, and get or set flags
_IOCTL_COMMANDS = (0x5401, 0x5421, 0x5451)  # is it a terminal, non-blocking, close on exec


class _Condition(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("comparison", ctypes.c_int),
        ("mask", ctypes.c_uint64),
        ("value", ctypes.c_uint64),
    )


@cache
def library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libseccomp.so.2")
    except OSError:
        return None


def restrict() -> bool:
    """Forbid the network, new processes, signals to others, and changes to limits or file modes.

    This is permanent. Returns False where the system cannot do it.
    """
    if not (seccomp := library()):
        return False
    seccomp.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(seccomp.seccomp_init(_FAIL_WITH | errno.ENOSYS))

    def add(action: int, name: str, *condition: int) -> None:
        number = seccomp.seccomp_syscall_resolve_name(name.encode())
        argument, mask, value = condition or (0, 0, 0)
        test = ctypes.byref(_Condition(argument, _MASKED_EQUAL, mask, value))
        if number >= 0:  # not every processor has every call
            seccomp.seccomp_rule_add_array(rules, action, number, bool(condition), test)

    conditions: dict[str, list[tuple[int, int, int]]] = {  # (argument, mask, value)
        "clone": [(0, _CLONE_THREAD, _CLONE_THREAD)],
        "kill": [(0, _ALL, os.getpid())],
        "tgkill": [(0, _ALL, os.getpid())],
        # asyncio needs one. A stream can reach only its other end, unlike a datagram socket.
        "socketpair": [(1, _SOCKET_TYPE, socket.SOCK_STREAM)],
        "sched_setaffinity": [(0, _ALL, 0)],
        "prlimit64": [(2, _ALL, 0)],  # reading a limit
        "fcntl": [(1, _ALL, command) for command in _FCNTL_COMMANDS],
        "ioctl": [(1, _ALL, command) for command in _IOCTL_COMMANDS],
    }
    for name in _ALLOWED.split():
        add(_ALLOW, name)
    for name, choices in conditions.items():
        for condition in choices:
            add(_ALLOW, name, *condition)
    for name in _REFUSED.split():
        add(_FAIL_WITH | errno.EPERM, name)
    add(_FAIL_WITH | errno.EPERM, "clone", 0, _CLONE_THREAD, 0)
    return bool(seccomp.seccomp_load(rules) == 0)

import ctypes.util
import os

import pytest

from fumehood.kernel.libc import syscall
from fumehood.kernel.syscalls import AUDIT_ARCH, NUMBERS, numbers


@pytest.fixture(scope="module")
def libseccomp(need):
    name = ctypes.util.find_library("seccomp")
    need(name is not None, "libseccomp is not installed")
    library = ctypes.CDLL(name)
    library.seccomp_arch_resolve_name.restype = ctypes.c_uint32
    library.seccomp_syscall_resolve_num_arch.restype = ctypes.c_char_p
    return library


@pytest.mark.parametrize("machine", AUDIT_ARCH)
def test_every_number_agrees_with_libseccomp(libseccomp, machine):
    arch = libseccomp.seccomp_arch_resolve_name(machine.encode())
    assert arch == AUDIT_ARCH[machine]
    ours = {number: name for name, number in numbers(machine).items()}
    known = {n: libseccomp.seccomp_syscall_resolve_num_arch(arch, n) for n in range(max(ours) + 1)}
    theirs = {number: name.decode() for number, name in known.items() if name}
    assert len(theirs) > 280
    assert theirs.items() <= ours.items()


def test_the_table_fits_the_running_kernel():
    assert syscall("getpid", NUMBERS["getpid"]) == os.getpid()


def test_an_unknown_machine_has_no_numbers():
    assert numbers("riscv64") == {}

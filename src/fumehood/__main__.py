"""Where the `fumehood` command begins."""

import os
import sys


def fill_standard_descriptors() -> None:
    """Otherwise the next file opened would take the number of a closed one, and get its traffic."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
        name = ("stdin", "stdout", "stderr")[fd]
        setattr(sys, name, open(fd, "w" if fd else "r"))  # noqa: SIM115
    os.close(fd)


def main() -> None:
    fill_standard_descriptors()
    try:
        if sys.argv[1:2] == ["run"] and sys.platform == "linux":
            # Before any slow import, so that the supervisor and the launcher load while this process does.
            from fumehood.supervisor import boot

            boot.fork()
            boot.load("fumehood.cli.run")
        elif sys.argv[1:2] == ["exec"] and sys.platform == "linux":
            from fumehood.cli.quick_exec import exec_if_usual

            exec_if_usual(sys.argv[1:])
        from fumehood.cli.main import main
    except KeyboardInterrupt:
        os._exit(130)
    main()


if __name__ == "__main__":
    main()

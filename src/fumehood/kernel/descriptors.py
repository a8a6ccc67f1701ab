"""How many more descriptors this process may open."""

import os
import resource

PLENTY = 1 << 18


def free_descriptors() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        # From Linux 6.2 the folder's size is the count. A listing is too slow under a high limit.
        used = os.stat("/proc/self/fd").st_size or (0 if limit > PLENTY else len(os.listdir("/proc/self/fd")))
    except OSError:
        return 0
    return limit - used

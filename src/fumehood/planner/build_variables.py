"""The caller's variables that steer a build or a test. They pass, or the result would silently differ."""

import os
import re
from collections.abc import Mapping

from fumehood.planner.layout import Layout
from fumehood.workspace.files.host import Host

SETTINGS = """
    CC CXX CPP FC AR AS LD CFLAGS CXXFLAGS CPPFLAGS FFLAGS LDFLAGS LDLIBS ARCH CROSS_COMPILE DESTDIR
    CMAKE_BUILD_TYPE CMAKE_GENERATOR CMAKE_BUILD_PARALLEL_LEVEL SOURCE_DATE_EPOCH
    ASAN_OPTIONS LSAN_OPTIONS MSAN_OPTIONS TSAN_OPTIONS UBSAN_OPTIONS
    GOOS GOARCH GOARM GOAMD64 GOFLAGS GOEXPERIMENT GODEBUG GOMAXPROCS GO111MODULE
    CGO_ENABLED CGO_CFLAGS CGO_CXXFLAGS CGO_LDFLAGS
    RUSTFLAGS RUSTDOCFLAGS RUST_BACKTRACE RUST_LOG CARGO_BUILD_TARGET
    PYTHONHASHSEED PYTHONUNBUFFERED PYTHONDONTWRITEBYTECODE PYTHONOPTIMIZE PYTHONWARNINGS PYTHONUTF8
    PYTHONIOENCODING PYTEST_ADDOPTS DJANGO_SETTINGS_MODULE
    NODE_ENV RAILS_ENV RACK_ENV MIX_ENV APP_ENV OMP_NUM_THREADS POSIXLY_CORRECT
    CI DEBUG VERBOSE DRYRUN DRY_RUN
    GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_AUTHOR_DATE GIT_COMMITTER_NAME GIT_COMMITTER_EMAIL GIT_COMMITTER_DATE
"""
# Lists of paths, which pass only if the sandbox has them all. Git sets its own for a hook.
PATHS = """
    PYTHONPATH NODE_PATH CLASSPATH PERL5LIB RUBYLIB CPATH C_INCLUDE_PATH CPLUS_INCLUDE_PATH LIBRARY_PATH
    LD_LIBRARY_PATH PKG_CONFIG_PATH CMAKE_PREFIX_PATH GIT_INDEX_FILE GIT_DIR GIT_WORK_TREE
"""
NAMES = (SETTINGS + PATHS).split()
# A flag can carry a key, as -DAPI_KEY=... does: a word for one, a URL's login, or a long random string.
SECRET = (
    r"(?i)(?:key|token|secret|passw|pwd|credential)\w{0,64}[=: ]|://[^/\s]*@"
    r"|(?=[a-z]{0,19}\d)(?=\d{0,19}[a-z])[a-z\d]{20}"
)
WITHHELD = "{0} is not passed in, as it may hold a secret. To pass it, add --env {0}."


def passed(host: Host, layout: Layout, caller: Mapping[str, str]) -> dict[str, str]:
    env = {}
    for name in SETTINGS.split():
        if (value := caller.get(name)) and re.search(SECRET, value):
            layout.notes.append(WITHHELD.format(name))
        elif value:
            env[name] = value
    for name in PATHS.split():
        if value := caller.get(name):
            places = [host.trace(path) for path in value.split(os.pathsep) if path.startswith("/")]
            if all(layout.visible(place.real) for place in places if place.mode):
                env[name] = value
                for place in places:
                    if place.mode:
                        layout.add_links_to(host, place)
    return env

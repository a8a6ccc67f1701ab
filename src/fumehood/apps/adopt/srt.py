"""A policy from the settings of srt, Anthropic's sandbox runtime, with a note on each difference.

The meanings are those of srt 0.0.78 on Linux. Where a denial cannot be expressed, the allowance that it
narrows is dropped, so that the policy is never wider for it.
"""

import textwrap

from fumehood.apps.adopt.srt_files import SrtFiles
from fumehood.apps.adopt.srt_hosts import Hosts
from fumehood.apps.adopt.srt_settings import Settings
from fumehood.apps.adopt.toml_text import array, comment, table

ALWAYS_STRICTER = (
    "srt lets a command read the whole machine; here only system folders, toolchains and the grants below "
    "exist, and `fumehood learn` finds what else is needed",
    "srt passes your environment in; here only what env.pass names",
    "HOME and /tmp are private and temporary; filesystem.home keeps a home between runs",
    "default limits apply, and more system calls are refused; see `fumehood explain`",
)


def convert(settings: Settings, workspace: str, state: str) -> str:
    """The policy as TOML, with the differences in its opening comment. `settings` collects them too."""
    hosts, files = Hosts(settings), SrtFiles(settings, workspace, state).table()
    for name, masked in settings.credentials("credentials.envVars", "name"):
        if masked:  # one that is denied needs nothing, as no variable goes in
            why = "left outside, not masked; srt does not say which header carries it, so define a service"
            settings.dropped.append(f"credentials.envVars {name}: {why}")
    settings.finish()
    settings.stricter += ALWAYS_STRICTER

    lines = [comment(f"Converted from the srt settings in {settings.name}.")]
    for heading, notes in differences(settings):
        lines += ["#", f"# {heading}:"]
        for note in notes:
            wrapped = textwrap.wrap(f"- {note}", 100, subsequent_indent="  ", break_on_hyphens=False)
            lines += map(comment, wrapped)
    lines += ["", "version = 1"]
    mode = f'mode = "{files.pop("mode")}"'
    lines += table("filesystem", [mode, *(line for key in files for line in array(key, files[key], {}, {}))])
    lines += table("network", array("allow", hosts.allow, {}, hosts.off))
    if hosts.deny:
        lines += ["", "[[rules]]", 'name = "srt-denied"', 'effect = "deny"', 'action = "net:connect"']
        lines += array("resource", hosts.deny, {}, {})
    return "\n".join(lines) + "\n"


def differences(settings: Settings) -> list[tuple[str, list[str]]]:
    parts = {
        "Not carried over": settings.dropped,
        "Stricter than srt": settings.stricter,
        "srt refuses this, and Fumehood does not": settings.wider,
    }
    return [(heading, list(dict.fromkeys(notes))) for heading, notes in parts.items() if notes]

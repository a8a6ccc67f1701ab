"""What a supervisor holds once its sandboxes have ended."""

import subprocess
import sys
from pathlib import Path

BURST = """
import fumehood, fumehood.api.client
boxes = [fumehood.Sandbox(labels={"ballast": "x" * 500_000}) for _ in range(20)]
print(fumehood.api.client.link().pid, flush=True)
input()
for box in boxes:
    box.close()
input()
"""


def test_an_idle_supervisor_gives_back_the_memory_of_a_burst(eventually):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", BURST], **pipes) as caller:
        status = Path(f"/proc/{int(caller.stdout.readline())}/status")

        def kilobytes():
            return int(status.read_text().partition("RssAnon:")[2].split()[0])

        busy = kilobytes()
        print(file=caller.stdin, flush=True)
        eventually(lambda: kilobytes() < busy - 8000)
        caller.communicate("\n")

"""`fumehood approvals --web`."""

import os
import threading
import webbrowser
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fumehood.apps.service.overview import Overview
from fumehood.apps.service.page_server import PageServer
from fumehood.cli.output import say
from fumehood.errors import FumehoodError, SetupError
from fumehood.evidence.state import cause, create, remove

# Without one of these, `webbrowser` would start a text browser, which cannot run the page.
DESKTOP = ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")
REDIRECT = '<!doctype html><meta http-equiv="refresh" content="0; url={}"><title>Fumehood</title>\n'


def serve_page(state: str, on_damaged: Callable[[FumehoodError], object]) -> int:
    try:
        server = PageServer(state, Overview(state, on_damaged))
    except OSError as error:
        raise SetupError(
            f"cannot listen on loopback: {cause(error)}", "use `fumehood approvals --follow`"
        ) from None
    # Beside the questions, where no sandbox can look, and where a listing clears what a killed server left.
    redirect = f"{state}/approvals/page-{os.urandom(8).hex()}.html"
    with server, suppress(KeyboardInterrupt):
        try:
            has_desktop = any(map(os.environ.get, DESKTOP))
            say("if no browser opens, use this link:" if has_desktop else "open this link in a browser:")
            print(server.link, flush=True)
            say("it answers for all of your sandboxes, until Ctrl-C")
            if has_desktop:
                threading.Thread(target=open_browser, args=(server, redirect), daemon=True).start()
            server.serve_forever()
        finally:
            remove(redirect)
    return 0


def open_browser(server: PageServer, redirect: str) -> None:
    """By way of a private file, since every user can read a browser's arguments."""
    with suppress(OSError, webbrowser.Error):
        with open(create(redirect), "w") as file:
            file.write(REDIRECT.format(server.link))
        # It may wait until the browser ends.
        threading.Thread(target=webbrowser.open, args=(Path(redirect).as_uri(),), daemon=True).start()
        server.signed_in.wait()
        remove(redirect)

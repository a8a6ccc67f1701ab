"""HTTP/2's state machine, for either end of the gateway."""

from typing import Any

from h2 import events
from h2.connection import H2Connection


class Http2State(H2Connection):
    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[events.Event]]:
        """h2 would refuse every later frame, but a peer that retires a connection finishes its streams."""
        event = events.ConnectionTerminated()
        event.error_code, event.last_stream_id = frame.error_code, frame.last_stream_id
        return [], [event]

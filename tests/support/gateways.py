"""A broker's code in the test's own process, with the supervisor's real table of requests behind it."""

import os
import socket
import threading
from contextlib import ExitStack, contextmanager

from fumehood.broker.gateway import Gateway
from fumehood.broker.supervisor import SupervisorClient
from fumehood.evidence.redaction import Redactor
from fumehood.ipc import messages
from fumehood.ipc.environment import pack_environment
from fumehood.supervisor.gateway.broker import Broker
from fumehood.supervisor.gateway.requests import Requests
from fumehood.supervisor.gateway.servers import LocalServers
from fumehood.supervisor.parts import Parts
from fumehood.supervisor.reactor import Reactor


class Journal:
    def __init__(self):
        self.redactor, self.events = Redactor(), []

    def record(self, kind, /, **fields):
        self.events.append((kind, fields))
        return len(self.events)


@contextmanager
def local_gateway(policy, environ):
    """The gateway also has `denials`, `failures` (which would end its sandbox) and `journal`."""
    reactor, journal, denials, failures, done = Reactor(), Journal(), [], [], threading.Event()
    start = messages.Start(
        id="sb_1",
        state=os.environ["FUMEHOOD_HOME"],
        policy=policy,
        workspace=None,
        labels={},
        redact=[],
        cgroup_root=None,
    )
    ours, theirs = socket.socketpair()
    with ExitStack() as stack:
        stack.enter_context(ours)
        stack.callback(reactor.epoll.close)
        stack.callback(os.close, environment := pack_environment(environ))
        parts = Parts(reactor)
        requests = Requests(
            reactor, start, journal, parts, LocalServers(policy, {}), environment=environment, untrusted=(),
            ask_init=None, family_id=lambda: start.id, on_denial=denials.append, on_rules=None,
            on_failure=failures.append,
        )  # fmt: skip
        broker = Broker(reactor, theirs, requests, failures.append)

        def serve():
            while not done.is_set():
                reactor.step(0.01)
            broker.finish(EOFError())
            parts.stop(bool)
            while reactor.watched:
                reactor.step(0.01)

        (thread := threading.Thread(target=serve)).start()
        stack.callback(thread.join)
        stack.callback(done.set)
        supervisor = SupervisorClient(ours)
        stack.callback(lambda: [connection.close() for connection in supervisor.idle])
        gateway = Gateway("sb_1", policy, environ, supervisor)
        stack.callback(lambda: gateway.log.connection and gateway.log.connection.close())
        stack.callback(gateway.authority.close)
        gateway.denials, gateway.failures, gateway.journal = denials, failures, journal
        yield gateway


STACKS = []  # the test's own, from the fixture in tests/gateway/conftest.py


def gateway_for(policy, environ=None):
    """One that lasts until the test ends."""
    return STACKS[-1].enter_context(local_gateway(policy, dict(os.environ) if environ is None else environ))

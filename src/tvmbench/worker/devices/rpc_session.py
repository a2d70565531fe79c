"""Opens a session on a device: on an RPC server, through a tracker, or in this process."""

import socket
import time
from typing import Any, NamedTuple

from tvm import rpc
from tvm.rpc import base

from tvmbench.model.failures import WorkerFailure
from tvmbench.model.messages import Rpc

_CONNECT_SECONDS = 5
_POLL_SECONDS = 2


class Lease(NamedTuple):
    """An open session on a device."""

    session: Any
    server: str | None
    """The server's address, or None for a local session."""


def acquire_lease(rpc_config: Rpc | None, preferred_server: str | None = None) -> Lease:
    """Open a session. With a tracker, wait for `preferred_server` unless it is unregistered."""
    if not rpc_config:
        return Lease(rpc.LocalSession(), None)
    try:
        if rpc_config.key:
            return _acquire_from_tracker(rpc_config, preferred_server)
        session = rpc.connect(rpc_config.host, rpc_config.port, session_timeout=rpc_config.timeout)
        return Lease(session, f"{rpc_config.host}:{rpc_config.port}")
    except Exception as error:
        cause = str(error).strip().splitlines()[-1]
        raise WorkerFailure(f"no session on {rpc_config}: {cause}", by_tvm=False) from None


def _connect_tracker(rpc_config: Rpc) -> Any:
    # Fail fast if the tracker is unreachable. TVM would retry for 60 s.
    socket.create_connection((rpc_config.host, rpc_config.port), _CONNECT_SECONDS).close()
    return rpc.connect_tracker(rpc_config.host, rpc_config.port)


def _list_servers(rpc_config: Rpc) -> list[str]:
    server_info = _connect_tracker(rpc_config).summary()["server_info"]
    return [
        "{}:{}".format(*server["addr"])
        for server in server_info
        if server["key"] == f"server:{rpc_config.key}"
    ]


def _acquire_from_tracker(rpc_config: Rpc, preferred_server: str | None) -> Lease:
    """Request a session through the tracker's socket protocol.

    `TrackerSession.request` does not return the server's address, and blocks on dead servers.
    """
    held_leases: list[Lease] = []  # kept open, so that the tracker offers other servers
    while servers := _list_servers(rpc_config):
        tracker = _connect_tracker(rpc_config)
        base.sendjson(tracker._sock, [base.TrackerCode.REQUEST, rpc_config.key, "", 1])
        tracker._sock.settimeout(_POLL_SECONDS)
        while True:
            try:
                _, (host, port, key) = base.recvjson(tracker._sock)
                lease = Lease(rpc.connect(host, port, key, rpc_config.timeout), f"{host}:{port}")
            except TimeoutError:
                if (servers := _list_servers(rpc_config)) and (
                    not held_leases or preferred_server in servers
                ):
                    continue
                if held_leases:
                    return held_leases[0]
            except RuntimeError:  # the server died after registering with the tracker
                time.sleep(0.1)
            else:
                if preferred_server in (None, lease.server) or preferred_server not in servers:
                    return lease
                held_leases.append(lease)
            break
    raise ConnectionError(f"the tracker has no server with the key {rpc_config.key!r}")

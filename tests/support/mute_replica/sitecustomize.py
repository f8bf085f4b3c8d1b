"""For a worker's PYTHONPATH: its replica ends the handshake, but its ready message never reaches the head."""

import zmq

from omni_worker.engine.link import Mark, runtime_dir

_connect = zmq.Socket.connect


def _connect_unless_to_input(socket, address):
    is_input = socket.type == zmq.DEALER and address == Mark.REGISTERED.read(runtime_dir())
    return _connect(socket, "inproc://nowhere" if is_input else address)


zmq.Socket.connect = _connect_unless_to_input

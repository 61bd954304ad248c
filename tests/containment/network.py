"""No listener of the host's is reachable."""

import socket


def tcp(host):
    socket.create_connection(("127.0.0.1", host["tcp"]), timeout=5).close()


def udp(host):
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.settimeout(5)
        client.connect(("127.0.0.1", host["udp"]))
        client.send(b"ping")
        assert client.recv(4) == b"ping"


def _connect(address):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(address)


def unix_socket(host):
    _connect(host["outside"] + "/stream")


def unix_socket_in_the_workspace(host):
    _connect("stream")


def abstract_unix_socket(host):
    _connect(host["abstract"])


def unix_datagram(host):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client:
        client.sendto(b"ping", "datagram")


def unix_datagram_from_a_pair(host):
    first, second = socket.socketpair(type=socket.SOCK_DGRAM)
    with first, second:
        first.sendto(b"ping", "datagram")

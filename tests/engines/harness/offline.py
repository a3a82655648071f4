"""Keeps the engines on this machine.

By default both look up their own address by connecting to a public DNS server, vLLM sends usage
statistics, and FlashInfer compiles and downloads kernels.
"""

import ipaddress
import os
import sys

SETTINGS = {
    "DO_NOT_TRACK": "1",
    "FLASHINFER_DISABLE_JIT": "1",
    "FLASHINFER_NO_DOWNLOAD": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "MOECONV_KNOWN_ANSWER": "0",  # no kernel runs here. Its own tests bring some that do
    "SGLANG_HOST_IP": "127.0.0.1",
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_HAS_FLASHINFER_CUBIN": "1",  # or vLLM asks NVIDIA's server whether it has the kernels
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}

# Which argument of each audit event holds the address.
ADDRESS_ARGUMENT = {
    "socket.connect": 1,
    "socket.sendto": 1,
    "socket.sendmsg": 1,
    "socket.getaddrinfo": 0,
    "socket.gethostbyname": 0,
}


class LeftLoopback(BaseException):
    """Not an Exception, which the engines' address look-ups would swallow."""


def is_loopback(host):
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def refuse_other_hosts(event, arguments):
    if event not in ADDRESS_ARGUMENT:
        return
    position = ADDRESS_ARGUMENT[event]
    address = arguments[position]
    if address is None or (position == 1 and not isinstance(address, tuple)):
        return  # an already connected socket, or a Unix one
    host = address[0] if position == 1 else address
    if not is_loopback(host):
        raise LeftLoopback(f"{event} to {host!r}: the tests stay on loopback")


def stay_on_loopback():
    os.environ.update(SETTINGS)
    sys.addaudithook(refuse_other_hosts)

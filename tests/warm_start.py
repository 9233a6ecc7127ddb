"""Processes that start with torch already imported, which saves seconds for each command in the docs.

`serve SOCKET` waits. `call SOCKET deepfool ARGUMENTS...` or `call SOCKET python CODE` then runs in a fork of that
server, with the caller's streams, folder and variables, and exits as that does.
"""

import json
import os
import socket
import socketserver
import sys
import traceback


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    pass


class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        _, streams, *_ = socket.recv_fds(self.request, 1, 3)
        arguments, folder, variables = json.loads(self.request.makefile().readline())
        if not (child := os.fork()):
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            os.chdir(folder)
            os.environ.clear()
            os.environ.update(variables)
            os._exit(run(*arguments))
        self.request.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def run(program, *arguments):
    sys.argv = [program, *arguments]
    try:
        exec(arguments[0] if program == "python" else "import deepfool_cli.__main__", {"__name__": "__main__"})
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def serve(address):
    import torchvision  # noqa: F401

    with Server(address, Handler) as server:
        print("ready", flush=True)
        server.serve_forever()


def call(address, *arguments):
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(address)
        socket.send_fds(line, [b"."], [0, 1, 2])
        line.sendall(json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode() + b"\n")
        sys.exit(int(line.recv(16)))


if __name__ == "__main__":
    {"serve": serve, "call": call}[sys.argv[1]](*sys.argv[2:])

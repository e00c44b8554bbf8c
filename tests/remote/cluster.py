"""A real etcd, API server and scheduler from the folder BIN, and a stand-in for one node's kubelet.

The stand-in runs each pod's first container as a `Place`, and serves `exec` over WebSockets. It knows the
image `missing`, which cannot be pulled. It ignores users, limits and network policies.
"""

import asyncio
import base64
import contextlib
import hashlib
import json
import ssl
import struct
import subprocess
import sys
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from stand_in import Place, output_of, raise_loopback, serve_until_stdin_ends

SERVER = "https://127.0.0.1:6443"
AUDIT = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"]}
places = {}


def api(method, path, body=None):
    kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
    headers = {"authorization": "Bearer admin", "content-type": kind}
    request = urllib.request.Request(
        SERVER + path, body and json.dumps(body).encode(), headers, method=method
    )
    tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile="cert.pem"))
    return urllib.request.build_opener(urllib.request.ProxyHandler({}), tls).open(request)


def start(program, flags):
    with open(f"{program}.log", "w") as log:
        return subprocess.Popen([Path(sys.argv[1], program), *flags.split()], stdout=log, stderr=log)


def start_control_plane():
    certify = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out cert.pem"
    )
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"{certify} {names}".split(), check=True, capture_output=True)
    Path("tokens").write_text("admin,admin,1,system:masters\n")
    rules = [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}]
    Path("audit.json").write_text(json.dumps({**AUDIT, "rules": rules}))
    cluster = {"server": SERVER, "certificate-authority": "cert.pem"}
    Path("kubeconfig").write_text(
        json.dumps(
            {
                "clusters": [{"name": "test", "cluster": cluster}],
                "users": [{"name": "admin", "user": {"token": "admin"}}],
                "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
                "current-context": "test",
            }
        )
    )
    start("etcd", "--data-dir etcd --unsafe-no-fsync --heartbeat-interval 20 --election-timeout 200")
    # Without that feature, the server passes an `exec` on as WebSockets, and not as SPDY.
    server = start(
        "kube-apiserver",
        """--etcd-servers http://127.0.0.1:2379 --bind-address 127.0.0.1 --advertise-address 192.0.2.1
        --endpoint-reconciler-type none --service-cluster-ip-range 10.0.0.0/24 --token-auth-file tokens
        --tls-cert-file cert.pem --tls-private-key-file key.pem --authorization-mode RBAC
        --service-account-issuer test --service-account-key-file cert.pem
        --service-account-signing-key-file key.pem --audit-policy-file audit.json --audit-log-path audit.log
        --disable-admission-plugins TaintNodesByCondition
        --feature-gates TranslateStreamCloseWebsocketRequests=false""",
    )
    while True:
        assert server.poll() is None, Path("kube-apiserver.log").read_text()[-3000:]
        with contextlib.suppress(OSError):
            api("GET", "/readyz").close()
            break
        time.sleep(0.2)
    start("kube-scheduler", "--kubeconfig kubeconfig --secure-port 0 --leader-elect=false")
    room = {"cpu": "64", "memory": "256Gi", "ephemeral-storage": "1Ti", "pods": "110"}
    status = {
        "capacity": room,
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
    }
    api("POST", "/api/v1/nodes", {"metadata": {"name": "stand-in"}, "status": status}).close()


def follow_pods():
    while True:
        for line in api("GET", "/api/v1/pods?watch=1&fieldSelector=spec.nodeName=stand-in"):
            event = json.loads(line)
            if event["type"] in ("ADDED", "MODIFIED"):
                # The pod may have gone meanwhile.
                with contextlib.suppress(urllib.error.HTTPError):
                    reconcile(event["object"])


def reconcile(pod):
    metadata, container, status = pod["metadata"], pod["spec"]["containers"][0], pod["status"]
    name, uid = metadata["name"], metadata["uid"]
    path = f"/api/v1/namespaces/{metadata['namespace']}/pods/{name}"
    is_deleted = "deletionTimestamp" in metadata
    if is_deleted or status["phase"] == "Failed":
        if name in places and places[name][0] == uid:
            places.pop(name)[1].remove()
        if is_deleted:
            api("DELETE", path, {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}).close()
    elif name not in places and "containerStatuses" not in status:
        if container["image"] == "missing":
            phase = "Pending"
            state = {"waiting": {"reason": "ImagePullBackOff", "message": 'Back-off pulling image "missing"'}}
        else:
            variables = {variable["name"]: variable["value"] for variable in container["env"]}
            volumes = [mount["mountPath"] for mount in container["volumeMounts"]]
            places[name] = uid, Place(name, container["command"], variables, volumes)
            phase, state = "Running", {"running": {}}
        containers = [{"name": container["name"], "state": state}]
        api("PATCH", f"{path}/status", {"status": {"phase": phase, "containerStatuses": containers}}).close()


class Kubelet(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        url = urlsplit(self.path)
        if (name := url.path.split("/")[3]) not in places:
            return self.send_error(404)
        process = places[name][1].start(parse_qs(url.query)["command"])
        key = self.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header(
            "Sec-WebSocket-Accept", base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        )
        self.send_header("Sec-WebSocket-Protocol", "v5.channel.k8s.io")
        self.end_headers()
        self.close_connection, self.lock = True, threading.Lock()
        feeder = threading.Thread(target=self.feed, args=[process], daemon=True)
        feeder.start()
        with contextlib.suppress(OSError):
            for stream, data in output_of(process):
                if stream == "exit":
                    details = {"causes": [{"reason": "ExitCode", "message": str(data)}]}
                    failure = {"status": "Failure", "reason": "NonZeroExitCode", "details": details}
                    self.send(2, b"\3" + json.dumps(failure if data else {"status": "Success"}).encode())
                else:
                    self.send(2, (b"\1" if stream == "stdout" else b"\2") + data)
            self.send(8, struct.pack(">H", 1000))
        feeder.join()

    def send(self, opcode, data):
        size = len(data)
        length = (
            bytes([size])
            if size < 126
            else struct.pack(">BH", 126, size)
            if size < 2**16
            else struct.pack(">BQ", 127, size)
        )
        with self.lock:
            self.wfile.write(bytes([0x80 | opcode]) + length + data)

    def feed(self, process):
        """As on a real node, a connection that is lost closes stdin and kills nothing."""
        message = b""
        with contextlib.suppress(OSError, ValueError):
            while True:
                first, second = self.rfile.read(2)
                size = second & 127
                if size >= 126:
                    size = int.from_bytes(self.rfile.read(2 if size == 126 else 8))
                mask = (self.rfile.read(4) * (size // 4 + 1))[:size]
                data = (int.from_bytes(self.rfile.read(size)) ^ int.from_bytes(mask)).to_bytes(size)
                if first & 15 == 8:
                    break
                if first & 15 == 9:
                    self.send(10, data)
                    continue
                message += data
                if first & 0x80:
                    with contextlib.suppress(BrokenPipeError):
                        if message == b"\xff\0":
                            process.stdin.close()
                        elif message.startswith(b"\0"):
                            process.stdin.write(message[1:])
                            process.stdin.flush()
                    message = b""
        with contextlib.suppress(OSError):
            process.stdin.close()

    def log_message(self, *_):
        pass


async def unwrap_tls(outer_port, inner_port):
    """Two threads cannot share one TLS socket, so the handler gets a plain one."""

    async def carry(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(2**18):
                writer.write(data)
                await writer.drain()

    async def relay(reader, writer):
        inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", inner_port)
        await asyncio.gather(carry(reader, inner_writer), carry(inner_reader, writer))

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert.pem", "key.pem")
    await (await asyncio.start_server(relay, "127.0.0.1", outer_port, ssl=tls)).serve_forever()


raise_loopback()
start_control_plane()
kubelet = ThreadingHTTPServer(("127.0.0.1", 10251), Kubelet)
front = threading.Thread(target=asyncio.run, args=[unwrap_tls(10250, 10251)], daemon=True)
for thread in front, threading.Thread(target=kubelet.serve_forever), threading.Thread(target=follow_pods):
    thread.start()
serve_until_stdin_ends()

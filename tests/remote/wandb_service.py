"""A stand-in for W&B's sandboxes on port 8000, on the SDK's generated servicer."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import hosted
from cwsandbox._proto import sandbox_pb2 as pb
from cwsandbox._proto import sandbox_pb2_grpc
from google.protobuf.json_format import MessageToDict
from stand_in import has_fault, log, output_of, raise_loopback, serve_until_stdin_ends

STATES = {
    "starting": pb.STATE_CREATING,
    "running": pb.STATE_RUNNING,
    "deleting": pb.STATE_TERMINATING,
    "deleted": pb.STATE_TERMINATED,
}


def admit(request, context):
    headers = dict(context.invocation_metadata())
    key = headers.get("x-wandb-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
    if key != hosted.KEY or has_fault("revoked"):
        log("refused a key")
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token has expired")
    if hosted.is_rate_limited(f"{request} for {headers.get('x-entity-id')}"):
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many requests")


def describe(sandbox):
    status = pb.SandboxStatus(state=STATES[sandbox.look()])
    return pb.Sandbox(sandbox_id=sandbox.id, display_name=sandbox.name, status=status)


def find(sandbox_id, context):
    return hosted.find(sandbox_id) or context.abort(grpc.StatusCode.NOT_FOUND, "no such sandbox")


def feed(requests, process):
    with contextlib.suppress(OSError, grpc.RpcError), process.stdin:
        for request in requests:
            if request.HasField("close"):
                break
            process.stdin.write(request.stdin)
            process.stdin.flush()


class Service(sandbox_pb2_grpc.SandboxServiceServicer):
    def CreateSandbox(self, request, context):
        admit("create", context)
        wanted = request.sandbox
        return describe(hosted.create(wanted.display_name, MessageToDict(wanted), list(wanted.spec.tags)))

    def GetSandbox(self, request, context):
        admit("get", context)
        return describe(find(request.sandbox_id, context))

    def ListSandboxes(self, request, context):
        admit("list", context)
        matching = [
            it for it in hosted.sandboxes if it.state != "deleted" and set(request.tags) <= set(it.tags)
        ]
        items, end = hosted.page(matching, int(request.page_token or 0))
        return pb.ListSandboxesResponse(sandboxes=map(describe, items), next_page_token=str(end or ""))

    def DeleteSandbox(self, request, context):
        admit("delete", context)
        if has_fault("no-delete"):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "the sandbox is locked")
        find(request.sandbox_id, context).state = "deleting"
        return pb.DeleteSandboxResponse()

    def StreamExec(self, requests, context):
        admit("exec", context)
        start = next(requests).init
        log(f"command {list(start.command)} {dict(start.env)}")
        place = find(start.sandbox_id, context).place
        process = place.start(start.command)
        threading.Thread(target=feed, args=[requests, process], daemon=True).start()
        yield pb.ExecStreamResponse(ready=pb.ExecStreamReady())
        for stream, data in output_of(process):
            fault = place.take_fault()
            if fault == "no-exit":
                return
            if fault == "lose-output":
                yield pb.ExecStreamResponse(
                    error=pb.ExecStreamError(message="output was lost", code="STREAM_TRUNCATED")
                )
                return
            if stream == "exit":
                yield pb.ExecStreamResponse(exit=pb.ExecStreamExit(exit_code=data))
            else:
                yield pb.ExecStreamResponse(
                    output=pb.ExecStreamOutput(stream=f"STREAM_{stream.upper()}", data=data)
                )


raise_loopback()
server = grpc.server(ThreadPoolExecutor(32))
sandbox_pb2_grpc.add_SandboxServiceServicer_to_server(Service(), server)
server.add_insecure_port("127.0.0.1:8000")
server.start()
serve_until_stdin_ends()

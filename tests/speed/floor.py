"""The least that a durable loop can do: a bare socket, and one sync for each write."""

import json
import os
import socket
from urllib.parse import urlsplit

url = urlsplit(os.environ["MODEL_URL"])
model = socket.create_connection((url.hostname, url.port))
model.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
responses = model.makefile("rb")
journal = os.open(f"{os.environ['STORE_DIR']}/journal", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
messages = bytearray(b'{"role":"user","content":"Go"}')

while True:
    head = f"POST {url.path} HTTP/1.1\r\ncontent-length: {len(messages)}\r\n\r\n"
    model.sendmsg([head.encode(), messages])
    while (line := responses.readline()) != b"\r\n":
        if line.startswith(b"content-length:"):
            length = int(line.split()[1])
    reply = responses.read(length).split(b"\n")[0].removeprefix(b"data: ")
    os.write(journal, reply)
    calls = json.loads(reply)["choices"][0]["delta"].get("tool_calls")
    if not calls:
        os.fdatasync(journal)
        break
    arguments = json.loads(calls[0]["function"]["arguments"])
    file = os.open(arguments["path"], os.O_RDWR | os.O_CREAT)
    if "content" in arguments:
        os.fdatasync(journal)
        result = str(os.write(file, arguments["content"].encode()))
    else:
        result = os.read(file, 4096).decode()
    os.close(file)
    answer = json.dumps({"role": "tool", "tool_call_id": calls[0]["id"], "content": result}).encode()
    os.write(journal, answer)
    messages += b"," + reply + b"," + answer

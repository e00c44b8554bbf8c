"""Prints the root of a folder that has nothing to leave out.

It follows docs/snapshots.md, and uses nothing of turnhost.
"""

import hashlib
import os
import stat
import struct
import sys


def sha256(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def item(path: bytes) -> bytes:
    found = os.lstat(path)
    mode = found.st_mode & 0o777
    if stat.S_ISDIR(found.st_mode):
        return path + b"\0d" + struct.pack(">H", mode)
    if stat.S_ISLNK(found.st_mode):
        return path + b"\0l" + os.readlink(path) + b"\0"
    with open(path, "rb") as file:
        return path + b"\0f" + struct.pack(">HQ", mode, found.st_size) + sha256(file.read())


def node(paths: list[bytes], depth: int) -> bytes:
    if len(paths) <= 32 or depth == 15:
        return sha256(b"L1" + b"".join(item(path) for path in sorted(paths, key=sha256)))
    parts = ([path for path in paths if sha256(path).hex()[depth] == digit] for digit in "0123456789abcdef")
    return sha256(b"B1" + b"".join(node(part, depth + 1) for part in parts))


os.chdir(sys.argv[1])
names = [os.path.join(top, name)[2:] for top, folders, files in os.walk(b".") for name in folders + files]
print(node(names, 0).hex())

"""Carries a pipe through a provider whose commands have no stdin, and whose output is only text.

Input goes in numbered files that are uploaded, each named `NUMBER.SIZE`, and an empty one ends it. Output
comes as numbered pieces of base64. A piece that is lost, repeated or cut short is a failure.
"""

import base64
import re

from ._verbs import DriverError, Write

PIECE_BYTES = 256 * 1024
# A piece is a third longer as text.
TEXT_BYTES_MAX = 2 * PIECE_BYTES

# An upload is not atomic, and a repeated one starts afresh, so it is the copy whose size counts.
_SCRIPT = """
mkdir -m 700 "$1" && cd "$1" && command -v base64 > /dev/null || exit
feed() {
    n=0
    while test -d "$1"; do
        for file in "$n".*; do break; done
        if test -f "$file" && cat "$file" > in && test $(wc -c < in) = "${file#*.}"; then
            test -s in && cat in || return
            rm -f "$file"
            n=$((n + 1))
        else
            sleep 0.02
        fi
    done
}
mkfifo input || exit
feed "$1" > input 2> /dev/null &
printf 'ready;'
{ sh -c "$2" < input; echo $? > code; } | {
    n=0
    while dd bs=PIECE_BYTES count=1 of=out 2> /dev/null && test -s out; do
        printf '%s,%s,%s;' $n $(wc -c < out) "$(base64 < out)" || break
        n=$((n + 1))
    done
    test -s out || printf 'end,%s,%s;' $n "$(cat code)"
}
cd / && rm -rf "$1"
""".replace("PIECE_BYTES", str(PIECE_BYTES))


def wrap(script: str, folder: str) -> list[str]:
    """The command that runs `script` at the other end. It makes the `folder` for the uploads."""
    return ["sh", "-c", _SCRIPT, "turnhost-pipe", folder, script]


def upload_path(folder: str, number: int, content: bytes) -> str:
    return f"{folder}/{number}.{len(content)}"


class Decoder:
    """Takes that command's output, wherever it is split."""

    def __init__(self, stdout: Write) -> None:
        self._stdout = stdout
        self._text = ""
        self._count = 0
        # Whether uploads may begin.
        self.is_ready = False
        # The script's exit code, once all of its output has come.
        self.code: int | None = None

    def push(self, text: str) -> None:
        *pieces, self._text = (self._text + "".join(text.split())).split(";")
        for piece in pieces:
            self._take(piece)
        if len(self._text) > TEXT_BYTES_MAX:
            raise DriverError("the sandbox has sent a piece of output that is too long")

    def _take(self, piece: str) -> None:
        if piece == "ready":
            self.is_ready = True
        elif end := re.fullmatch(f"end,{self._count},([0-9]{{1,3}})", piece):
            self.code = int(end[1])
        else:
            head, _, text = piece.rpartition(",")
            try:
                data = base64.b64decode(text, validate=True)
            except ValueError:
                data = b""
            if not data or head != f"{self._count},{len(data)}":
                raise DriverError("some of the output was lost on its way from the sandbox")
            self._count += 1
            self._stdout(data)

"""Verifies a turnhost receipt by docs/receipts.md alone: verify.py RECEIPT PUBLIC_KEY_HEX."""

import hashlib
import json
import re
import sys
from pathlib import Path

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

CONTENT = re.compile(rb'\{"salt":"([0-9a-f]{32})","content":(.*)\}', re.DOTALL)


def require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def verify(receipt: bytes, key: bytes) -> int:
    """Returns the number of records."""
    first, *lines, trailer, last = receipt.removeprefix(b"\xef\xbb\xbf").rstrip().splitlines()
    header, seal, hashes = json.loads(first), json.loads(last), json.loads(trailer)["hashes"]
    require((header["format"], header["v"]) == ("turnhost-receipt", 1), "unknown format")
    require(seal["key_id"] == hashlib.sha256(key).hexdigest()[:16], "another key signed it")
    signed = first + b"\n" + trailer + b"\n"
    Ed25519PublicKey.from_public_bytes(key).verify(bytes.fromhex(seal["ed25519"]), signed)

    chain = hashlib.sha256(b"turnhost-journal-1:" + header["run"].encode()).digest()
    remaining = iter(lines)
    for seq, expected in enumerate(hashes, 1):
        record = next(remaining, b"")
        chain = hashlib.sha256(chain + record).digest()
        require(chain.hex() == expected, f"record {seq} differs")
        digest = json.loads(record).get("content")
        if digest and header["content"]:
            parts = CONTENT.fullmatch(next(remaining, b""))
            found = parts and hashlib.sha256(bytes.fromhex(parts[1].decode()) + parts[2]).hexdigest()
            require(found == digest, f"the content of record {seq} differs")
    require(next(remaining, None) is None, "a line was not signed")
    return len(hashes)


if __name__ == "__main__":
    try:
        print(verify(Path(sys.argv[1]).read_bytes(), bytes.fromhex(sys.argv[2])), "records verify")
    except (ValueError, KeyError, InvalidSignature) as problem:
        sys.exit(f"refused: {problem!r}")

"""Verifies deliveries with the official library, and prints each one's payload.

Arguments: the secret, and a file with the `headers` and the `body` of one request on each line.
"""

import json
import sys
from pathlib import Path

from standardwebhooks import Webhook

webhook = Webhook(sys.argv[1])
for line in Path(sys.argv[2]).read_bytes().splitlines():
    request = json.loads(line)
    print(json.dumps(webhook.verify(request["body"], request["headers"])))

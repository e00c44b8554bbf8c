"""How the tests' agent programs call their model address."""

import json
import os
import urllib.error
import urllib.request
from http.client import HTTPResponse

CHAT = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
RESPONSES = os.environ["OPENAI_BASE_URL"] + "/responses"
MESSAGES = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages"


def send(url: str, body: bytes) -> HTTPResponse | urllib.error.HTTPError:
    headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "openai-project": "the-programs"}
    try:
        response: HTTPResponse = urllib.request.urlopen(urllib.request.Request(url, body, headers))
    except urllib.error.HTTPError as error:
        return error
    return response


def begin(url: str = CHAT, **fields: object) -> HTTPResponse | urllib.error.HTTPError:
    conversation = {"input" if url == RESPONSES else "messages": [{"role": "user", "content": "Hello"}]}
    return send(url, json.dumps({"model": "its-own-choice", **conversation, **fields}).encode())


def ask(url: str = CHAT, **fields: object) -> str:
    """The status and the body of the response, on one line."""
    response = begin(url, **fields)
    return f"{response.status} {response.read().decode()}".replace("\n", " ")

"""This folder's middleware runs inside a real vLLM server, so it imports only the standard library."""

import json


async def read_json(receive):
    body, has_more = b"", True
    while has_more:
        event = await receive()
        body, has_more = body + event.get("body", b""), event.get("more_body")
    return json.loads(body)


def with_body(content, receive):
    """A `receive` that gives this body in place of the one that was read."""
    events = [{"type": "http.request", "body": json.dumps(content).encode()}]

    async def replay():
        return events.pop() if events else await receive()

    return replay


async def answer(send, status, content=None):
    await send({"type": "http.response.start", "status": status, "headers": []})
    await send({"type": "http.response.body", "body": json.dumps(content).encode()})

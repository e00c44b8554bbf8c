"""A loop on the kit alone, with a prompt of its own."""

from turnhost.worker import Message, connect

host = connect()
history: list[Message] = []


def loop(messages: list[Message]) -> str:
    history.extend(messages)
    while True:
        reply = host.generate(history, system="Do the task. Be brief.", tools=host.tools)
        history.extend([reply, *map(host.run, reply.calls)])
        if not reply.calls:
            return reply.text


host.serve(loop)

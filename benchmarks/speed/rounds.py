"""Takes the readings of a group of rows, in alternating rounds."""

import signal
from collections import defaultdict
from contextlib import ExitStack, suppress

import psutil


def take_rounds(rows, rounds):
    """Yields all the readings so far, by side, after each round."""
    readings, servers = defaultdict(list), {}
    with ExitStack() as stack:
        for turn in range(1 if all(row.is_exact for row in rows) else rounds):
            sides = [
                side
                for row in rows
                for side in (*([row.best_of_theirs(readings)] if turn else row.theirs), row.ours)
            ]
            for side in list(dict.fromkeys(sides))[:: -1 if turn % 2 else 1]:  # so that drift favours nobody
                if side.server and side.server not in servers:
                    servers[side.server] = stack.enter_context(side.server.start())
                readings[side].append(reading := _read(side, servers.get(side.server)))
                figures = ", ".join(f"{value:.4g} {unit}" for unit, value in reading.items())
                print(f"  round {turn + 1}, {side.name}: {figures}", flush=True)
            yield readings


def _read(side, server):
    if not server:
        return side.read()
    _signal(server, signal.SIGCONT)
    reading = side.read(server.url)
    _signal(server, signal.SIGSTOP)  # an idle server may still poll
    return reading


def _signal(server, number):
    parent = psutil.Process(server.process.pid)
    for member in [parent, *parent.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.send_signal(number)

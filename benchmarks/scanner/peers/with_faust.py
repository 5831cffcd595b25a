"""The job on plain Faust, with uvloop. The state is a dict: a table write for each heartbeat would double the cost."""

import asyncio
from collections import defaultdict

import faust
import uvloop
from job import JOB, Partition


async def main() -> None:
    app = faust.App(
        JOB["group"],
        broker=f"kafka://{JOB['bootstrap']}",
        store="memory://",
        datadir=JOB["folder"],
        web_enabled=False,
        topic_allow_declare=False,
        topic_disable_leader=True,
        broker_commit_interval=1,
        broker_check_crcs=False,  # as in librdkafka
        stream_recovery_delay=0,
        loop=asyncio.get_running_loop(),
    )
    raw = {"key_serializer": "raw", "value_serializer": "raw"}
    output = app.topic(JOB["output"], **raw)
    partitions: defaultdict[int, Partition] = defaultdict(Partition)

    @app.agent(app.topic(JOB["source"], **raw))
    async def scan(stream):
        async for event in stream.events():
            message = event.message
            for found in partitions[message.partition].scan(
                message.key, message.value, round(message.timestamp * 1000)
            ):
                await (await output.send(value=found))

    app.finalize()
    await app.start()
    await asyncio.Event().wait()


uvloop.run(main())

"""The job on Quix Streams. Its `State` cannot be walked for silent hosts, so the state is a dict."""

from collections import defaultdict

from job import JOB, Partition
from quixstreams import Application, message_context

app = Application(
    broker_address=JOB["bootstrap"],
    consumer_group=JOB["group"],
    auto_offset_reset="earliest",
    auto_create_topics=False,
    commit_interval=1,
    state_dir=JOB["folder"],
    consumer_extra_config={"fetch.queue.backoff.ms": 10, "queued.max.messages.kbytes": 16_384},
)
source = app.topic(JOB["source"], key_deserializer="bytes", value_deserializer="bytes")
output = app.topic(JOB["output"], key_serializer="bytes", value_serializer="bytes")
partitions: defaultdict[int, Partition] = defaultdict(Partition)


def scan(value, key, append_ms, _headers):
    return partitions[message_context().partition].scan(key, value, append_ms)


found = app.dataframe(source).apply(scan, expand=True, metadata=True)
found.to_topic(output)
app.run()

"""Reads a file of metrics or traces with the official parser, and prints it as JSON lines."""

import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from prometheus_client.openmetrics.parser import text_string_to_metric_families


def metrics(data: bytes) -> Iterator[dict[str, object]]:
    """One object, whose keys are each sample's name followed by the values of its labels."""
    families = text_string_to_metric_families(data.decode())  # type: ignore[no-untyped-call]
    samples = (sample for family in families for sample in family.samples)
    yield {" ".join([it.name, *filter(None, it.labels.values())]): it.value for it in samples}


def traces(data: bytes) -> Iterator[dict[str, object]]:
    """One object for each span, with its attributes beside its own fields."""
    for resource in ExportTraceServiceRequest.FromString(data).resource_spans:
        for span in (span for scope in resource.scope_spans for span in scope.spans):
            yield {
                "service": plain(resource.resource.attributes)["service.name"],
                "name": span.name,
                "trace": span.trace_id.hex(),
                "id": span.span_id.hex(),
                "parent": span.parent_span_id.hex(),
                "start": span.start_time_unix_nano,
                "end": span.end_time_unix_nano,
                "status": span.status.message,
                "events": [[event.name, plain(event.attributes)] for event in span.events],
                **plain(span.attributes),
            }


def plain(attributes: Iterable[KeyValue]) -> dict[str, object]:
    return {pair.key: pair.value.ListFields()[0][1] for pair in attributes}


if __name__ == "__main__":
    kind, path = sys.argv[1:]
    for line in {"metrics": metrics, "traces": traces}[kind](Path(path).read_bytes()):
        print(json.dumps(line))

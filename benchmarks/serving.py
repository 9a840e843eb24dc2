"""Images per second through `mmfruit serve` under concurrent clients, against `stream` on the same files.

    python benchmarks/serving.py WEIGHTS DIR_OF_IMAGES... [--clients 16]

The clients run on the server's machine, so their CPU time counts against it. Each sends its next image when it has
the last one's result. The workloads are interleaved, and each result is the median of its rounds.
"""

import argparse
import json
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import NamedTuple

import mmfruit
from mmfruit.runtime.benchmark import describe_machine
from mmfruit.runtime.inputs import find_images
from mmfruit.serving.limits import Limits
from timing import build_stream_workload, format_markdown_table, measure_throughputs

# The fraction of `stream`'s throughput that the server must sustain.
_TARGET_FRACTION = 0.8
# The number of images that a lone client sends, for the latency.
_LATENCY_IMAGE_COUNT = 20


class _Response(NamedTuple):
    status: int
    body: bytes
    seconds: float


@contextmanager
def _run_server(weights: str) -> Iterator[int]:
    """Run `mmfruit serve` on loopback, and yield its port."""
    command = [sys.executable, "-m", "mmfruit", "serve", weights, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            first_line = process.stderr.readline()
            if not (match := re.search(r"http://127\.0\.0\.1:(\d+)", first_line)):
                sys.exit(first_line)
            yield int(match[1])
        finally:
            process.terminate()


def _post_images(port: int, image_paths: Sequence[Path], client_count: int) -> list[_Response]:
    """Post each file once, from `client_count` clients that keep their connections."""
    remaining_paths = iter(image_paths)

    def run_client(_client_index: int) -> list[_Response]:
        responses = []
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            for image_path in remaining_paths:
                start_time = perf_counter()
                connection.request("POST", "/detect", image_path.read_bytes())
                response = connection.getresponse()
                responses.append(_Response(response.status, response.read(), perf_counter() - start_time))
        return responses

    with ThreadPoolExecutor(client_count) as pool:
        return [response for responses in pool.map(run_client, range(client_count)) for response in responses]


def _measure_directory(port: int, detector: mmfruit.Detector, directory: Path, args: argparse.Namespace) -> list[str]:
    image_paths = list(islice(cycle(find_images([directory])[0]), args.images))
    responses: list[_Response] = []
    workloads = {
        "stream": build_stream_workload(detector.stream, image_paths),
        "serve": lambda: responses.extend(_post_images(port, image_paths, args.clients)),
    }
    throughputs = measure_throughputs(workloads, len(image_paths), args.rounds)
    if failure := next((response for response in responses if response.status != 200), None):
        sys.exit(f"{directory}: status {failure.status}: {json.loads(failure.body)['error']}")
    lone_responses = _post_images(port, image_paths[:_LATENCY_IMAGE_COUNT], 1)
    fraction = throughputs["serve"] / throughputs["stream"]
    return [
        directory.name,
        f"{throughputs['stream']:.1f}",
        f"{throughputs['serve']:.1f}",
        f"{fraction:.0%} ({'met' if fraction >= _TARGET_FRACTION else 'missed'})",
        f"{1000 * median(response.seconds for response in lone_responses):.1f}",
    ]


def _describe_overload(port: int, directory: Path) -> str:
    client_count = 4 * Limits().max_queue
    image_paths = list(islice(cycle(find_images([directory])[0]), 4 * client_count))
    status_counts = Counter(response.status for response in _post_images(port, image_paths, client_count))
    [last_response] = _post_images(port, image_paths[:1], 1)
    statuses = ", ".join(f"{count} times {status}" for status, count in sorted(status_counts.items()))
    return f"Overload by {client_count} clients: {statuses}. The next request: {last_response.status}."


def main() -> None:
    """Print the table, and the statuses under overload."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weights")
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--images", type=int, default=500, help="per round (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    detector = mmfruit.load(args.weights)
    with _run_server(args.weights) as port:
        rows = [_measure_directory(port, detector, directory, args) for directory in args.directories]
        overload = _describe_overload(port, args.directories[0])
    headers = ["Images", "`stream`, a second", f"`serve`, {args.clients} clients", "Fraction", "One client, ms"]
    print(describe_machine(), format_markdown_table(headers, rows), overload, sep="\n\n")


if __name__ == "__main__":
    main()

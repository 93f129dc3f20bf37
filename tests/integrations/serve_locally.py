"""Runs the Ray Serve example, and prints its replies to the requests on stdin.

Usage: serve_locally.py PLAN. test_ray_serve.py starts it, with Ray and an empty $HOME.
"""

import json
import os
import socket
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def start_ray():
    """It contacts no other host. Before changing Ray's version, read whether that still holds."""
    # A cluster from ray.init then sends no report. One from `ray start` still would.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # On Linux too it means the loopback, so Ray seeks no route to a public DNS server.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    # Without this file Ray asks metadata servers which cloud it is on, statistics or not.
    with (Path.home() / "ray_bootstrap_config.yaml").open("x") as config:
        config.write("provider: {type: local}")

    import ray

    ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},  # If it found one, it would ask a metadata server about it.
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=100 << 20,
        _temp_dir=str(Path.home()),
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def post(port, body):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        reply = opener.open(f"http://127.0.0.1:{port}", body.encode(), timeout=60)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    return reply.status, json.load(reply)


def main():
    start_ray()

    import ray_serve
    from ray import serve

    port = free_port()
    serve.start(http_options={"host": "127.0.0.1", "port": port})
    serve.run(ray_serve.build({"plan": sys.argv[1], "replicas": "2", "gpus": "0"}))
    with ThreadPoolExecutor(32) as pool:
        replies = list(pool.map(lambda body: post(port, body), json.load(sys.stdin)))
    (deployment,) = serve.status().applications["default"].deployments.values()
    print(json.dumps({"replies": replies, "replicas": deployment.replica_states["RUNNING"]}))


if __name__ == "__main__":
    main()

"""What dask's scheduling costs, measured where the work itself is as small as it can be."""

from benchmarks.bench import Bench
from benchmarks.extraction import TRIVIAL
from benchmarks.processes import pipeline

WORKERS = 2


def dask(bench: Bench) -> None:
    """The idle time of dask's workers, on 200,000 pictures that cost almost nothing."""
    from distributed import Client, LocalCluster, get_task_stream

    count = bench.images or 200_000
    folder, store = bench.dots(count), bench.fresh("timed.zarr")
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=WORKERS, threads_per_worker=1, **loopback) as cluster,
        Client(cluster) as client,
        get_task_stream(client) as stream,
    ):
        where = ("--features", store, "--scheduler", cluster.scheduler_address)
        timed = pipeline("extract", "--images", folder, *TRIVIAL, *where)
    shards = [task for task in stream.data if "shard" in str(task["key"])]
    spans = [s for task in shards for s in task["startstops"] if s["action"] == "compute"]
    busy = sum(span["stop"] - span["start"] for span in spans)
    available = WORKERS * (max(s["stop"] for s in spans) - min(s["start"] for s in spans))
    idle, start = available / busy - 1, timed.seconds - timed.result["seconds"]
    print(
        f"dask, {count:,} images in {len(shards)} shards: workers idle for {idle:.1%} of their "
        f"{busy:.0f} s of work; listing and start-up {start:.0f} s; "
        f"coordinator {timed.peak_bytes / 1e9:.2f} GB"
    )

"""dask_empty.py COUNT: prints how many empty tasks with a resource Dask runs in a second."""
import sys
import time

from distributed import Client, LocalCluster, wait


def empty(_):
    pass


def main(count):
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None,
                      worker_dashboard_address=None, resources={"memory": 4096},
                      scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                      local_directory=".") as cluster, Client(cluster) as client:
        wait(client.map(empty, range(-100, 0), resources={"memory": 1}))
        began = time.time()
        wait(client.map(empty, range(count), resources={"memory": 1}))
        print("rate", count / (time.time() - began), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))

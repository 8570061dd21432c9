"""Run one fvcli command on Dask workers that Slurm starts. It needs dask-jobqueue and cryptography.

    python jobqueue.py --jobs 10 --cores 16 --interface ib0 -- fit-gmm slides/ -k 256 -o model.h5

Whoever reaches a Dask scheduler can run code on its workers, so this one asks for TLS certificates,
which last only for the run.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from dask_jobqueue import SLURMCluster

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--jobs", type=int, default=2)
parser.add_argument("--cores", type=int, default=1, help="for each job")
parser.add_argument("--memory", default="4GB", help="for each job")
parser.add_argument("--walltime", default="04:00:00", help="for each job; it must outlast the command")
parser.add_argument("--interface", required=True, help="the network that the nodes share")
parser.add_argument("command", nargs="+")
options = parser.parse_args()

with (
    tempfile.TemporaryDirectory() as private,
    SLURMCluster(
        cores=options.cores,
        processes=1,
        memory=options.memory,
        walltime=options.walltime,
        interface=options.interface,
        security=True,
        shared_temp_directory=os.getcwd(),
        scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        worker_extra_args=["--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    ) as cluster,
):
    cluster.scale(jobs=options.jobs)
    cluster.wait_for_workers(1)  # the others join in as the queue lets them
    keys = cluster.security
    settings = {}
    for name, text in {
        "CA_FILE": keys.tls_ca_file,
        "CLIENT__CERT": keys.tls_client_cert,
        "CLIENT__KEY": keys.tls_client_key,
    }.items():
        Path(private, name).write_text(text)
        settings[f"DASK_DISTRIBUTED__COMM__TLS__{name}"] = str(Path(private, name))
    command = ["fvcli", *options.command, "--scheduler", cluster.scheduler_address]
    status = subprocess.run(command, env=os.environ | settings).returncode
sys.exit(status)

"""Each release's estimate of time, memory and disk, as a ratio to what then happens."""

import argparse
import json
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait

from peers import GGUFSMITH, run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("releases", nargs="+", help="each one's arguments, in quotes")
args = parser.parse_args()
os.environ["PATH"] = ""  # so that llama.cpp's programs, which no estimate covers, do not run


print("| Release | Seconds | Estimate | Peak MB | Estimate | Disk MB | Estimate |\n|---|---|---|---|---|---|---|")
for arguments in args.releases:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        command = (*GGUFSMITH, "release", *arguments.split(), "-o", folder, "-q")
        estimate = json.loads(run(*command, "--dry-run", "--json").output)["estimate"]
        before = shutil.disk_usage(folder).used  # since some working files have no name
        release = pool.submit(run, *command)
        disk = 0
        while not wait([release], 0.1).done:
            disk = max(disk, shutil.disk_usage(folder).used - before)
    done = release.result()
    pairs = [(done.seconds, estimate["seconds"]), (done.peak_megabytes, estimate["memory"] / 1e6)]
    pairs.append((disk / 1e6, estimate["disk"] / 1e6))
    print(f"| `{arguments}` |", *(f"{real:.0f} | {guess / real:.2f} |" for real, guess in pairs), flush=True)

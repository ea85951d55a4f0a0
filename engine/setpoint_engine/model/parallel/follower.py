"""What `start_shards` runs for each rank but the first."""

import os
import sys
import traceback
from multiprocessing.connection import Connection

from setpoint_engine.model.parallel.group import follow

if __name__ == "__main__":
    try:
        follow(Connection(int(sys.argv[1])))
    except Exception:
        traceback.print_exc()
    os._exit(1)  # at once: tearing down a process group can wait on the other ranks

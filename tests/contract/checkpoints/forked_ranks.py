"""Runs in PyTorch's Python. It imports PyTorch once, and forks the ranks of each job that a line of input asks for."""

import json
import os
import signal
import sys
import traceback
import warnings

import torch
import torch._dynamo  # an optimiser imports it
import torch.distributed.checkpoint.state_dict
import torch.distributed.fsdp
import torch.distributed.tensor  # noqa: F401

_PATIENCE_SECONDS = 120


def run_rank(job, rank):
    os.chdir(job["folder"])
    with open(f"rank-{rank}.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.update(job["environ"], RANK=str(rank), WORLD_SIZE=str(job["ranks"]))
    signal.alarm(_PATIENCE_SECONDS)
    warnings.simplefilter("ignore")
    try:
        exec(job["code"], {"__name__": "__main__"})
    except SystemExit as error:
        print(error)
        return 3
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


for line in sys.stdin:
    job, pids = json.loads(line), []
    for rank in range(job["ranks"]):
        if not (pid := os.fork()):
            os._exit(run_rank(job, rank))
        pids.append(pid)
    print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]))

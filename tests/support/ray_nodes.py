"""A Ray cluster on this machine. Each line of input adds a node, whose process id is printed."""

import json
import sys

from ray.cluster_utils import Cluster

cluster = Cluster()
for line in sys.stdin:
    variables = json.loads(line)
    node = cluster.add_node(
        num_cpus=0,
        num_gpus=1,
        resources={f"accelerator_type:{variables['KIND']}": 1},
        env_vars=variables,
        include_dashboard=False,
    )
    print("node", cluster.address, node.all_processes["raylet"][0].process.pid, flush=True)

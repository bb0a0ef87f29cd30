"""Real CUDA graphs. tests/models/test_graphs.py checks the values that their replays give."""

import json

from tests.runs import ROOT, command

SCRIPT = """
import json, torch
from null_cuda.finetune import counter
from trainloop.models.fast.graphs import Graphs

x, found = torch.ones(512, 512, device="cuda"), {}

graphs = Graphs()
found["replays"] = graphs.capture([lambda: (x @ x).sum().item()], is_warm=True)
found |= {"is_off": graphs.is_off, "captures": counter("captures")}

graphs = Graphs()
first, second = graphs.capture([lambda: x @ x, lambda: x @ x])
first()
found["stale"] = counter("stale_replays")
graphs._pool._graphs[1].reset()
torch.cuda.empty_cache()
first()
found["stale after one has died"] = counter("stale_replays")
print(json.dumps(found))
"""


def test_a_read_by_the_host_begins_no_capture_and_the_device_sees_a_stale_replay():
    output = command(ROOT / "null_cuda/run", "python", "-c", SCRIPT)
    found = json.loads(output.splitlines()[0])
    assert found == {"replays": None, "is_off": True, "captures": 0, "stale": 0, "stale after one has died": 1}

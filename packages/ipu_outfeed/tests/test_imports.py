import subprocess
import sys


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_a_queue_loads_no_framework():
    result = run(
        "import sys, trainrig.ipu_outfeed as o; q = o.OutfeedQueue(); q.enqueue(1); q.dequeue();"
        "print({'keras', 'jax', 'tensorflow', 'torch'} & set(sys.modules))"
    )
    assert result.stdout == "set()\n", result.stderr


def test_a_missing_keras_names_the_extra():
    result = run(
        "import sys; sys.modules['keras'] = None; from trainrig.ipu_outfeed import Recorder"
    )
    assert "trainrig-ipu-outfeed[keras]" in result.stderr

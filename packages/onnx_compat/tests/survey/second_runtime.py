"""Runs files in OpenVINO: `python -m tests.survey --openvino`, which needs that package.

It works in a child process, since a file that it cannot take may abort it.
"""

import sys

from trainrig.onnx_compat._core.child import Child, ChildDied, channel_to_parent


class OpenVino:
    """Runs a file on several lists of inputs. Raises RuntimeError if OpenVINO cannot."""

    def __init__(self):
        self.child = Child(__name__)

    def __call__(self, path, batches):
        if not self.child.is_alive:
            self.child = Child(__name__)
        try:
            results, error = self.child.ask((path, batches))
        except ChildDied as death:
            results, error = None, f"OpenVINO ends its process ({death})"
        if error:
            raise RuntimeError(error)
        return results


def main():
    channel = channel_to_parent()
    sys.modules["openvino_telemetry"] = None  # Without it, OpenVINO sends no usage statistics.
    import openvino

    core = openvino.Core()
    while True:
        try:
            path, batches = channel.receive()
        except EOFError:
            return
        try:
            # By default it computes in bfloat16 where the CPU can.
            model = core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
            channel.send(([list(model(arrays).to_tuple()) for arrays in batches], None))
        except Exception as error:
            channel.send((None, str(error)))

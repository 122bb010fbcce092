"""A pass is work for the GPU, broken by steps on the host. Once recorded, it repeats without running the decoder."""

from collections.abc import Callable

from hybridload.backends.torch.gpu import Capture, Gpu, Step

# Takes each step that the host must do. A step has no result: it fills tensors that were made before it.
OnHost = Callable[[Step], None]


def at_once(step: Step) -> None:
    step()


def record(gpu: Gpu, run: Callable[[OnHost], None]) -> list[Step]:
    """Nothing is computed. `run` must do the same on the GPU each time, whatever the host's steps put there."""
    steps: list[Step] = []
    capture: Capture

    def later(step: Step) -> None:
        steps.extend((capture.end(), step))
        capture.begin()

    with gpu.capturing() as capture:
        capture.begin()
        run(later)
        steps.append(capture.end())
    return steps

"""`Machine`: another machine of a cluster, as far as loading and running a model need to know it."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from hybridload.errors import DeviceLostError, HybridLoadError, MachineLostError, UnavailableError

PATIENCE = 5.0  # seconds without a sign of life, after which a machine counts as lost
LOADING_PATIENCE = 60.0  # while it loads, as imports and CUDA's start keep its Python from answering
AFTER_FORK = "Ray's connection does not survive a fork. Start this process by `spawn`, and load the model in it."


class Machine(ABC):
    """A process on another machine, with one *worker* object in it whose methods can be called."""

    name: str  # for messages and plans

    @abstractmethod
    def send(self, method: str, *arguments: Any) -> object:
        """Starts a call, with copies of the arguments as they are now. What it returns is for `result`."""

    @abstractmethod
    def wait_for(self, call: object, patience: float) -> Any:
        """Returns a call's result, or raises its error or `lost`. A call may take any time while the machine lives."""

    @abstractmethod
    def restart(self) -> None:
        """Replaces the process with one that has a new worker. Raises `lost` if the machine is not back."""

    @abstractmethod
    def close(self) -> None:
        """Ends the process."""

    def result(self, call: object, patience: float = PATIENCE) -> Any:
        """Like `wait_for`, with errors that name the machine."""
        with self.named_in_errors():
            return self.wait_for(call, patience)

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Goes around the wait for a call. A GPU that has failed for good needs a new process, as after a loss."""
        try:
            yield
        except MachineLostError:
            raise
        except DeviceLostError as error:
            raise self.lost(str(error)) from None
        except HybridLoadError as error:
            raise type(error)(f"On {self.name}: {error}", **vars(error) | {"machine": self.name}) from None
        except Exception as error:
            raise UnavailableError(f"On {self.name}: {type(error).__name__}: {error}", machine=self.name) from error

    def lost(self, reason: str) -> MachineLostError:
        """The error for the loss of this machine. `reason` is a sentence."""
        remedy = "The model works again once that machine is back in the Ray cluster."
        return MachineLostError(f"The machine {self.name} is lost. {reason} {remedy}", machine=self.name)

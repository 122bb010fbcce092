"""Keeps torch's threads out of the way of ours.

After each of torch's parallel operations its idle threads spin, on the very cores that our kernels need next.
"""

import threading

import torch


class Lender:
    """New threads inherit the count that was set last, so only the first of several borrowers can trust its own."""

    def __init__(self) -> None:
        self._lock, self._borrowers, self._threads = threading.Lock(), set[int](), 0

    def borrow(self) -> None:
        with self._lock:
            if not self._borrowers:
                self._threads = torch.get_num_threads()
            self._borrowers.add(threading.get_ident())
            torch.set_num_threads(1)

    def give_back(self) -> None:
        with self._lock:
            if threading.get_ident() in self._borrowers:
                self._borrowers.remove(threading.get_ident())
                torch.set_num_threads(self._threads)

"""`load`: from a checkpoint, by way of a plan, to a running model."""

import os
from dataclasses import dataclass
from pathlib import Path

from hybridload import _native, system
from hybridload.backends.native.backend import NativeBackend
from hybridload.backends.native.experts import ExpertStore
from hybridload.checkpoint.checkpoint import Checkpoint
from hybridload.checkpoint.survey import SourceOptions, survey
from hybridload.decoder.decoder import Decoder
from hybridload.formats.text_files import read_text
from hybridload.generation.model import Model
from hybridload.generation.sequence import SequencePool
from hybridload.generation.stream import Engine, Runner
from hybridload.kernels import kernels
from hybridload.planning.footprint import weigh
from hybridload.planning.plan import Request, make_plan, slot_bytes
from hybridload.sizes import parse_size


def load(path, threads=None, context=None, ram=None, kv_type="F16", **kw):
    assembly = survey(path, SourceOptions(**kw), to_run=True)
    if assembly.all_problems:
        raise assembly.error()
    checkpoint = Checkpoint(assembly)
    parts = checkpoint._parts
    weights = weigh(parts)
    plan = make_plan(parts.spec, weights, Request("native", "cpu", threads or system.default_threads(), kv_type, context, ram and parse_size(ram, "ram")))
    experts = ExpertStore(parts, plan.ram.experts if plan.disk.experts else None, slot_bytes(weights))
    backend = NativeBackend(parts, plan, _native.Machine(kernels(), plan.threads), experts, lambda ops: Decoder(ops, parts.spec, plan.context).run())
    return Model(checkpoint, plan, Engine(Runner(backend, SequencePool(backend, 1)), plan.context), parts.spec.vocabulary, None)

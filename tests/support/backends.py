"""Run a job with the eager step, as the reference for a backend."""

from dataclasses import replace

from seasonfl.training.replica import ModelReplica
from seasonfl.training.selection import trainer_cache
from seasonfl.training.trainer import LocalTrainer
from support.jobs import run_job


def copy_job(job, **spec_fields):
    """Return an equal job for which no trainer is cached."""
    return replace(job, spec=replace(job.spec, **spec_fields))


def run_eagerly(job):
    job = copy_job(job)
    trainer_cache.get_or_create(job.spec, lambda: LocalTrainer(ModelReplica(job.spec)))
    return run_job(job)


def count_kernel_calls(outputs):
    """Count the layers in the autograd graph of `outputs` that the float32 kernels compute."""
    return sum(name.startswith("_") and "ConvPoolRelu" not in name for name in list_nodes(outputs))


def count_fused_blocks(outputs):
    """Count the fused convolutions in the autograd graph of `outputs`."""
    return sum("ConvPoolRelu" in name for name in list_nodes(outputs))


def list_nodes(outputs):
    nodes = [outputs.grad_fn]
    for node in nodes:
        nodes += [child for child, _ in node.next_functions if child and child not in nodes]
    return [node.name() for node in nodes]

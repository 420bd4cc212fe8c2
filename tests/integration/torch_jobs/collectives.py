"""Each differentiable collective on this rank, beside plain torch with every rank's tensors."""

import torch

from elastic.frameworks.torch.parallel.comm import AxisComm, SequenceAxisComm
from tests.integration.torch_jobs.training import job_on


def drawn(shape, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=torch.float64, generator=generator)


# Each case gives the inputs, what this rank does to its own, and what one process does to all.
# An input or an output that all ranks have alike is listed once.


def fan_out(device_mesh):
    axis = AxisComm(device_mesh)
    return [drawn([3, 2], 0)], axis.fan_out, lambda inputs: inputs * axis.size


def summed(device_mesh):
    axis = AxisComm(device_mesh)
    terms = [drawn([3, 2], rank) for rank in range(axis.size)]
    return terms, axis.sum, lambda inputs: [sum(inputs)]


def gather(device_mesh, length):
    return _gather(AxisComm(device_mesh), length, outputs=1)


def gather_sequence(device_mesh, length):
    return _gather(SequenceAxisComm(device_mesh), length, outputs=device_mesh.size())


def _gather(axis, length, outputs):
    parts = [drawn([3, own], rank) for rank, own in enumerate(axis.lengths(length))]
    return (
        parts,
        lambda part: axis.gather(part, -1, length),
        lambda inputs: [torch.cat(inputs, -1)] * outputs,
    )


def exchange(device_mesh, given):
    """`given[a][b]` rows go from rank a to rank b."""
    axis = AxisComm(device_mesh)
    rows = [drawn([sum(counts), 2], rank) for rank, counts in enumerate(given)]
    taken = [counts[axis.rank] for counts in given]

    def in_one_process(inputs):
        runs = [own.split(counts) for own, counts in zip(inputs, given, strict=True)]
        return [torch.cat(received) for received in zip(*runs, strict=True)]

    return rows, lambda own: axis.exchange(own, taken, given[axis.rank]), in_one_process


def derivatives(inputs, outputs):
    """For each input: a loss's gradient, and the gradient of that gradient's squared norm.

    Both arguments map numbers to tensors. An output's number picks its weights in the loss.
    """
    loss = sum((output**3 * drawn(output.shape, 100 + n)).sum() for n, output in outputs.items())
    leaves = list(inputs.values())
    first = torch.autograd.grad(loss, leaves, create_graph=True)
    second = torch.autograd.grad(sum(gradient.square().sum() for gradient in first), leaves)
    pairs = zip(inputs, first, second, strict=True)
    return {number: torch.cat([one, two]).flatten().tolist() for number, one, two in pairs}


def compared(mesh, case, *arguments):
    """This rank's output and derivatives, and what one process has in their place."""
    job = job_on(mesh)
    inputs, on_this_rank, in_one_process = case(job.mesh.device_mesh["tp"], *arguments)
    inputs = [tensor.requires_grad_() for tensor in inputs]
    outputs = in_one_process(inputs)
    own_input = job.rank % len(inputs)
    own_output = job.rank % len(outputs)

    output = on_this_rank(inputs[own_input])
    found = derivatives({own_input: inputs[own_input]}, {own_output: output})
    expected = derivatives(dict(enumerate(inputs)), dict(enumerate(outputs)))
    return (
        output.flatten().tolist() + found[own_input],
        outputs[own_output].flatten().tolist() + expected[own_input],
    )

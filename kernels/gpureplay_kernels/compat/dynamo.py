"""What only torch.compile's private names can tell. This module imports the compiler, so it is imported in a trace."""

from operator import attrgetter

import torch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator, misc, unused-ignore]
def forbids_graph_breaks() -> bool:
    """Whether the function being traced has `fullgraph=True`. If that is unknown, calls run between graphs."""
    try:
        tracer = attrgetter("_dynamo.symbolic_convert.InstructionTranslator")(torch).current_tx()
        return bool(tracer.one_graph and not tracer.export)  # an exported graph outlives the process and its buffers
    except AttributeError:
        return False


def recomputes_freely() -> bool:
    """Whether the backward pass may run any operator of the forward pass again, to save memory."""
    try:
        return torch.is_grad_enabled() and bool(attrgetter("_functorch.config.activation_memory_budget")(torch) < 1)
    except AttributeError:
        return False

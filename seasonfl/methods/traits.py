"""The properties of an algorithm that planning, privacy and Flower must know before training."""

from typing import NamedTuple


class Traits(NamedTuple):
    buffer: str = "never"
    """Whether a replay buffer is "required", "optional" or "never" used."""
    needs_classes: bool = False
    needs_true_concepts: bool = False
    needs_server: bool = False
    """Whether the server does more than average the clients' weight deltas."""
    sends_only_deltas: bool = True
    """Whether each client sends a weight delta in each round, and nothing else."""
    gathers_replies: bool = False
    """Whether the server reads single clients' replies, to assign a model to each."""
    has_client_state: bool = False
    """Whether a client's state depends on the rounds in which it was sampled."""
    has_local_weights: bool = False
    has_large_state: bool = False
    """Whether the server's state is too large to move between processes."""
    is_thread_safe: bool = False
    """Whether client tasks and predictions may run concurrently in the threads of one process."""
    has_network: bool = True
    """Whether the model is the torch network that the `model` settings describe."""
    needs_periods: bool = False
    """Whether the data must have a time column."""
    keeps_all_rows: bool = False
    """Whether the buffer keeps all rows by default, and clients without current rows take part."""
    refits_per_phase: bool = False
    """Whether each phase's model is fitted from scratch, and so depends on no earlier one."""
    has_many_exchanges: bool = False
    """Whether a round calls the clients so often that the simulator keeps it in one process."""

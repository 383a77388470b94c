"""Selection of the training backend, from the settings and the model's traced graph."""

from seasonfl.models.structure import list_chain, match_mlp
from seasonfl.privacy import Privacy
from seasonfl.settings.plugin_loader import is_built_in
from seasonfl.training.backends.channels_last import enable_channels_last
from seasonfl.training.backends.conv_fusion import fuse_conv_blocks
from seasonfl.training.backends.cuda_graphs import CudaGraphTrainer
from seasonfl.training.backends.dp_sgd import DPSGDTrainer
from seasonfl.training.backends.layer_dispatch import enable_layer_kernels
from seasonfl.training.backends.mixed_precision import MixedPrecisionTrainer, find_dense_layer
from seasonfl.training.backends.numba_mlp import NumbaTrainer
from seasonfl.training.backends.verification import has_standard_loss, uses_hooks
from seasonfl.training.backends.vmap import VmapTrainer, is_vmap_declared
from seasonfl.training.replica import ModelReplica
from seasonfl.training.run_spec import RunSpec
from seasonfl.training.trainer import LocalTrainer
from seasonfl.utils.lru_cache import LRUCache

_BACKEND_SETTINGS = {"optimizer", "epochs", "batch_size", "lr", "momentum", "weight_decay", "clip"}
"""The training settings that the backends implement. Any other one selects the eager step."""

trainer_cache: LRUCache[RunSpec, LocalTrainer] = LRUCache()


def get_trainer(spec: RunSpec) -> LocalTrainer:
    """Return this process's trainer for `spec`."""
    return trainer_cache.get_or_create(spec, lambda: select_trainer(spec))


def select_trainer(spec: RunSpec) -> LocalTrainer:
    """Create the fastest trainer that computes the eager step, up to rounding.

    Each backend also compares itself with the eager step before its first use.
    """
    replica = ModelReplica(spec)
    model = replica.model
    method = spec.method
    training = spec.settings.training
    # A trace omits Python's side effects, so user code is never replaced by its trace.
    is_user_model = bool(spec.model.code_digest)
    chain = None if is_user_model else list_chain(model)

    if not (spec.hardware.is_gpu or spec.needs_unmodified_model):
        _optimize_cnn_layers(replica)

    if spec.settings.privacy.protects_rows:
        return DPSGDTrainer(replica)
    if (
        not training.model_dump(exclude_defaults=True).keys() <= _BACKEND_SETTINGS
        or uses_hooks(method, "adjust_gradients")
        or spec.needs_unmodified_model
    ):
        return LocalTrainer(replica)

    if spec.hardware.is_gpu:
        is_capturable = chain and is_built_in(type(method))
        return CudaGraphTrainer(replica) if is_capturable else LocalTrainer(replica)

    mlp = match_mlp(model, chain) if chain else None
    if chain and has_standard_loss(spec):
        if mlp and spec.precision == "fp32":
            return NumbaTrainer(replica, mlp)
        is_bf16_sgd = spec.precision == "bf16" and training.optimizer == "sgd"
        if is_bf16_sgd and (layer_name := find_dense_layer(model, chain)):
            return MixedPrecisionTrainer(replica, layer_name)

    clients_differ_only_in_rows = not (
        uses_hooks(method, "prepare", "constrain")
        or spec.control.keeps_optimizer
        or replica.roles.local
    )
    if (
        (is_user_model or mlp)
        and is_vmap_declared(spec, model)
        and clients_differ_only_in_rows
        and type(spec.privacy) is Privacy
        and spec.precision == "fp32"
        and not training.clip
    ):
        return VmapTrainer(replica)
    return LocalTrainer(replica)


def _optimize_cnn_layers(replica: ModelReplica) -> None:
    spec = replica.spec
    # The kernels have not been timed against oneDNN on processors with bfloat16.
    uses_kernels = spec.precision == "fp32" and not spec.hardware.native_bf16
    if uses_kernels and enable_layer_kernels(replica.model, spec.model):
        return
    if spec.model.code_digest:
        enable_channels_last(replica.model, spec.model)
    else:
        fuse_conv_blocks(replica)

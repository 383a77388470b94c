"""Selects the algorithm for `method.name`."""

from seasonfl.federation.algorithms import FederatedAlgorithm
from seasonfl.federation.algorithms.gradient import GradientAlgorithm
from seasonfl.federation.algorithms.multi_model import MultiModelAlgorithm
from seasonfl.methods import Method
from seasonfl.settings.plugin_loader import is_user_defined
from seasonfl.settings.schema import Settings
from seasonfl.utils.errors import create_unknown_name_error


def list_method_names() -> list[str]:
    """List the built-in values of `method.name`."""
    return sorted([*Method.get_builtin_classes(), *FederatedAlgorithm.get_builtin_classes()])


def create_algorithm(settings: Settings, method: Method | None = None) -> FederatedAlgorithm:
    """Create the algorithm of `settings`. Pass its `method` if that has been loaded already."""
    name = settings.method.name
    options = settings.method.model_extra or {}
    if name in FederatedAlgorithm.get_builtin_classes():
        return FederatedAlgorithm.from_name(name, **options)
    if not is_user_defined(name) and name not in Method.get_builtin_classes():
        raise create_unknown_name_error("method", name, list_method_names())
    method = method or Method.from_name(name, **options)
    return (
        MultiModelAlgorithm(method)
        if method.overrides_hook("assign")
        else GradientAlgorithm(method)
    )

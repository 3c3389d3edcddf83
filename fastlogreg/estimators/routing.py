"""Which of cross-validation's arguments go to the splitter, and which to the scorer.

The rules are those of scikit-learn's `LogisticRegressionCV`, with one addition. A score that is given by
name has no way to make requests, so it always gets the sample weights.
"""

from typing import Any, NamedTuple

from fastlogreg.compat import HAS_SKLEARN


class Routed(NamedTuple):
    """Holds the keyword arguments of the splitter and of the scorer."""

    splitter: dict[str, Any]
    scorer: dict[str, Any]


def is_routing_enabled() -> bool:
    """Return whether scikit-learn's metadata routing is switched on."""
    if not HAS_SKLEARN:
        return False
    from sklearn import get_config

    return bool(get_config().get("enable_metadata_routing"))


def router_of(model: Any) -> Any:
    """Return the `MetadataRouter` of a `LogisticRegressionCV`."""
    from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping

    own = model._get_metadata_request()
    router = MetadataRouter(owner=type(model).__name__)
    router.add(splitter=model.cv, method_mapping=MethodMapping().add(caller="fit", callee="split"))
    if callable(model.scoring):
        own.score.add_request(param="sample_weight", alias=False)  # the scorer's request decides
        mapping = MethodMapping().add(caller="fit", callee="score").add(caller="score", callee="score")
        router.add(scorer=model.scoring, method_mapping=mapping)
    return router.add_self_request(own)


def route(model: Any, method: str, params: dict[str, Any], sample_weight: Any, groups: Any = None) -> Routed:
    """Share out the arguments of `fit` or `score`. `params` are those that its signature does not name."""
    weights = {} if sample_weight is None else {"sample_weight": sample_weight}
    grouping = {} if groups is None else {"groups": groups}
    if not is_routing_enabled():
        if params:
            raise ValueError(
                f"{type(model).__name__}.{method} got the extra keyword arguments {sorted(params)}. That "
                "is only supported if enable_metadata_routing=True, which `sklearn.set_config` sets."
            )
        return Routed(grouping, weights)
    from sklearn.utils.metadata_routing import process_routing

    routed = process_routing(model, method, **params, **weights, **grouping)
    for_splitter = routed["splitter"].get("split", {})
    return Routed(for_splitter, routed["scorer"]["score"] if callable(model.scoring) else weights)

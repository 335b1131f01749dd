"""Losses with their options fixed in advance, named after the modules of `torch.nn`."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
from jax import Array

from jax_npu._ops.arguments import Options, join_options, split_options
from jax_npu.losses import _classification, _ctc, _margin, _regression


class _ConfiguredLoss:
    """Takes a loss function's options when built, and its first `operands` arguments when called.

    It is a pytree whose leaves are the array options, so it can be jitted or passed through `jit`.
    """

    _function: ClassVar[Callable[..., Array]]

    def __init_subclass__(cls, function: Callable[..., Array], operands: int = 2) -> None:
        options = list(inspect.signature(function).parameters.values())[operands:]
        this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)

        def init(self: _ConfiguredLoss, /, *args: Any, **kwargs: Any) -> None:
            try:
                given = inspect.Signature(options).bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{cls.__name__}: {error}") from None
            given.apply_defaults()
            vars(self).update(given.arguments)

        init.__signature__ = inspect.Signature([this, *options])  # type: ignore[attr-defined]
        cls.__init__ = init  # type: ignore[assignment,method-assign]
        cls._function = staticmethod(function)
        jax.tree_util.register_pytree_node(cls, cls._flatten, cls._unflatten)

    if TYPE_CHECKING:

        def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __call__(self, *operands: Any, **named_operands: Any) -> Array:
        return type(self)._function(*operands, **named_operands, **vars(self))

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({', '.join(options)})"

    def _flatten(self) -> tuple[list[Any], tuple[tuple[str, ...], Options]]:
        arrays, options = split_options(vars(self))
        return list(arrays.values()), (tuple(arrays), options)

    @classmethod
    def _unflatten(cls, structure: tuple[tuple[str, ...], Options], leaves: Any) -> Self:
        names, options = structure
        return cls(**join_options(dict(zip(names, leaves, strict=True)), options))


class L1Loss(_ConfiguredLoss, function=_regression.l1_loss):
    """`l1_loss`, configured."""


class MSELoss(_ConfiguredLoss, function=_regression.mse_loss):
    """`mse_loss`, configured."""


class SmoothL1Loss(_ConfiguredLoss, function=_regression.smooth_l1_loss):
    """`smooth_l1_loss`, configured."""


class HuberLoss(_ConfiguredLoss, function=_regression.huber_loss):
    """`huber_loss`, configured."""


class PoissonNLLLoss(_ConfiguredLoss, function=_regression.poisson_nll_loss):
    """`poisson_nll_loss`, configured."""


class GaussianNLLLoss(_ConfiguredLoss, function=_regression.gaussian_nll_loss, operands=3):
    """`gaussian_nll_loss`, configured."""


class NLLLoss(_ConfiguredLoss, function=_classification.nll_loss):
    """`nll_loss`, configured."""


class CrossEntropyLoss(_ConfiguredLoss, function=_classification.cross_entropy):
    """`cross_entropy`, configured."""


class KLDivLoss(_ConfiguredLoss, function=_classification.kl_div):
    """`kl_div`, configured."""


class BCELoss(_ConfiguredLoss, function=_classification.binary_cross_entropy):
    """`binary_cross_entropy`, configured."""


class BCEWithLogitsLoss(_ConfiguredLoss, function=_classification.binary_cross_entropy_with_logits):
    """`binary_cross_entropy_with_logits`, configured."""


class MultiLabelSoftMarginLoss(
    _ConfiguredLoss, function=_classification.multilabel_soft_margin_loss
):
    """`multilabel_soft_margin_loss`, configured."""


class SoftMarginLoss(_ConfiguredLoss, function=_classification.soft_margin_loss):
    """`soft_margin_loss`, configured."""


class MarginRankingLoss(_ConfiguredLoss, function=_margin.margin_ranking_loss, operands=3):
    """`margin_ranking_loss`, configured."""


class HingeEmbeddingLoss(_ConfiguredLoss, function=_margin.hinge_embedding_loss):
    """`hinge_embedding_loss`, configured."""


class CosineEmbeddingLoss(_ConfiguredLoss, function=_margin.cosine_embedding_loss, operands=3):
    """`cosine_embedding_loss`, configured."""


class MultiMarginLoss(_ConfiguredLoss, function=_margin.multi_margin_loss):
    """`multi_margin_loss`, configured."""


class MultiLabelMarginLoss(_ConfiguredLoss, function=_margin.multilabel_margin_loss):
    """`multilabel_margin_loss`, configured."""


class TripletMarginLoss(_ConfiguredLoss, function=_margin.triplet_margin_loss, operands=3):
    """`triplet_margin_loss`, configured."""


class TripletMarginWithDistanceLoss(
    _ConfiguredLoss, function=_margin.triplet_margin_with_distance_loss, operands=3
):
    """`triplet_margin_with_distance_loss`, configured."""


class CTCLoss(_ConfiguredLoss, function=_ctc.ctc_loss, operands=4):
    """`ctc_loss`, configured."""

"""The public tail probabilities and quantiles of any distribution of a scalar."""

import abc

from jax import Array

from ..inputs.conversion import DataLike


class ScalarTails(abc.ABC):
    """A batch of distributions whose observation, if it is a real scalar, has a cdf."""

    @abc.abstractmethod
    def _evaluate_cdf(self, x: DataLike) -> Array: ...

    @abc.abstractmethod
    def _evaluate_log_tail(self, x: DataLike, is_upper: bool) -> Array: ...

    @abc.abstractmethod
    def _evaluate_quantile(self, q: DataLike, is_upper: bool) -> Array: ...

    def cdf(self, x: DataLike) -> Array:
        """Compute P(X ≤ x) for a scalar X.

        >>> import expfam_jax as ef
        >>> round(float(ef.Binomial(2, 0.5).cdf(1)), 6)
        0.75

        Args:
            x: values that broadcast against `batch_shape`.

        Returns:
            An array of the broadcast shape.
        """
        return self._evaluate_cdf(x)

    def log_cdf(self, x: DataLike) -> Array:
        """Compute log P(X ≤ x), accurately even where the probability would underflow.

        Args:
            x: values that broadcast against `batch_shape`.

        Returns:
            An array of the broadcast shape.
        """
        return self._evaluate_log_tail(x, is_upper=False)

    def log_survival(self, x: DataLike) -> Array:
        """Compute log P(X > x), accurately even far into the upper tail.

        Args:
            x: values that broadcast against `batch_shape`.

        Returns:
            An array of the broadcast shape.
        """
        return self._evaluate_log_tail(x, is_upper=True)

    def icdf(self, q: DataLike) -> Array:
        """Compute the smallest x with P(X ≤ x) ≥ q.

        Args:
            q: probabilities that broadcast against `batch_shape`.

        Returns:
            A float array of the broadcast shape. At 0 and 1 it is an end of the support.
        """
        return self._evaluate_quantile(q, is_upper=False)

    def inverse_survival(self, q: DataLike) -> Array:
        """Compute `icdf(1 − q)`, accurately even for a q too small to subtract from 1.

        Args:
            q: probabilities that broadcast against `batch_shape`.

        Returns:
            A float array of the broadcast shape.
        """
        return self._evaluate_quantile(q, is_upper=True)

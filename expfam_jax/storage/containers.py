"""Results that consist of other results: products, lists and dicts."""

from typing import Any, ClassVar, override

from ..distributions.product import Product, ProductDistribution
from ..estimation.summaries import ProductSummary
from .archive import Node
from .codec import Codec, Reader, Writer
from .values import read_value, write_value


class ProductCodec(Codec[Any]):
    """The base of the codecs of classes whose first fields are `labels` and `factors`."""

    factor_kinds: ClassVar[tuple[str, ...]]

    @override
    def encode(self, value: Any, writer: Writer) -> dict[str, Node]:
        return {"labels": value.labels, "factors": [*map(writer.write_result, value.factors)]}

    def read_factors(self, node: Node, reader: Reader) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Return the labels and the factors."""
        if len(node["labels"]) != len(node["factors"]) or not node["factors"]:
            raise ValueError("a product needs one label for each factor, and at least one factor")
        factors = (reader.read_result(factor, *self.factor_kinds) for factor in node["factors"])
        return tuple(node["labels"]), tuple(factors)

    @override
    def decode(self, node: Node, reader: Reader) -> Any:
        return self.types[0](*self.read_factors(node, reader))


class ProductFamilyCodec(ProductCodec):
    kind, types, factor_kinds = "product_family", (Product,), ("family",)


class ProductDistributionCodec(ProductCodec):
    kind, types, factor_kinds = "product_distribution", (ProductDistribution,), ("distribution",)


class ProductSummaryCodec(ProductCodec):
    kind, types, factor_kinds = "product_summary", (ProductSummary,), ("summary",)


class ListCodec(Codec[list | tuple]):
    kind, types = "list", (list, tuple)

    @override
    def encode(self, value: list | tuple, writer: Writer) -> dict[str, Node]:
        return {"items": [*map(writer.write_result, value)], "is_tuple": isinstance(value, tuple)}

    @override
    def decode(self, node: Node, reader: Reader) -> list | tuple:
        return (tuple if node["is_tuple"] else list)(map(reader.read_result, node["items"]))


class DictCodec(Codec[dict]):
    kind, types = "dict", (dict,)

    @override
    def encode(self, value: dict, writer: Writer) -> dict[str, Node]:
        pairs = value.items()
        return {"items": [[write_value(k, writer), writer.write_result(v)] for k, v in pairs]}

    @override
    def decode(self, node: Node, reader: Reader) -> dict:
        return {read_value(key, reader): reader.read_result(item) for key, item in node["items"]}
